"""Draft models with another tokenizer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec.decoders import SpeculativeDecoder
from dotspec.drafters.bridge import Bridge
from dotspec.drafters.foreign import ForeignDrafter
from dotspec.sampler import Sampler
from dotspec.tokenizer import Tokenizer
from tests.decoders.steering import Scripted, assert_counters_add_up, finish, outcome, steer
from tests.fixtures.synthetic_tokenizer import tokenizer_metadata
from tests.fixtures.vocabularies import byte_level, sentencepiece

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<answer>"
VOCABULARIES = {
    # Digits in threes, punctuation with its line breaks, and tokens that end inside a character.
    "coarse": byte_level(
        ["196", "12", ".\n\n", ":\n", "   ", " photosynthesis", " the", "東京", " é"], pre="llama-bpe"
    ),
    "fine": byte_level([" photo", "synth", "esis", " the", "\n\n", "\n   ", "京", "🦊"], pre="smollm"),
    "spaces": sentencepiece({"▁t": -1, "he": -2, "▁the": -3, "東": -4, "ph": -5}),
}
TEXT = "In 1960 the photosynthesis.\n\nOf 東京 é:\n    x 12🦊 the end"


def knobs(vocabulary, **more):
    """Each vocabulary is smaller than the model's rows, so there is padding on both sides."""
    keys = dict.fromkeys(tokenizer_metadata()) | VOCABULARIES[vocabulary] | {"tokenizer.chat_template": TEMPLATE}
    keys = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()}
    return {"metadata": keys, "padding": 70, "layers": 2, **more}


def pair(zoo, target, own, name="llama", drafter="llama", **settings):
    return zoo.engine(name, knobs(target), draft=zoo.path(drafter, **knobs(own)), **settings)


PAIRS = [("coarse", "fine"), ("fine", "coarse"), ("coarse", "spaces"), ("spaces", "fine")]
FAMILIES = [("llama", "llama"), ("hybrid", "llama"), ("llama", "hybrid")]


@pytest.mark.parametrize(("target", "own"), PAIRS)
@settings(max_examples=10)
@given(
    st.sampled_from(FAMILIES),
    st.lists(st.text(TEXT, min_size=1, max_size=30), min_size=1, max_size=3),
    st.sampled_from([1, 3, 8, "auto"]),
    st.fixed_dictionaries(
        {"seed": st.integers(0, 9), "temperature": st.sampled_from([0, 1.0])},
        optional={"regex": st.just("[東京é0-9\n 🦊]{20}"), "presence_penalty": st.just(1.0), "top_k": st.just(5)},
    ),
)
def test_every_pair_gives_the_plain_replies(zoo, target, own, families, texts, depth, options):
    engine, options = pair(zoo, target, own, *families, mtp=False), options | {"max_tokens": 24, "logprobs": 1}
    prompts = [text if i % 2 else [{"role": "user", "content": text}] for i, text in enumerate(texts)]
    replies = engine.generate_batch(prompts, draft_tokens=depth, drafter="model", **options)
    assert list(map(outcome, replies)) == list(map(outcome, engine.generate_batch(prompts, draft_tokens=0, **options)))
    for reply in (reply for reply in replies if len(reply.tokens) > 2):
        assert_counters_add_up(reply)
        assert reply.stats.mode == "model"


@pytest.mark.parametrize("own", VOCABULARIES)
@given(st.binary(max_size=12) | st.builds(lambda a, b: TEXT.encode()[a:b], st.integers(0, 60), st.integers(0, 60)))
def test_any_bytes_are_spelled_whole(own, data):
    bridge = Bridge(Tokenizer(VOCABULARIES[own]), Tokenizer(VOCABULARIES["coarse"]))
    assert b"".join(map(bridge.own.piece, bridge.spell(data))) == data


def know(drafter, monkeypatch, text):
    """Make the draft model sure of `text`, as its own tokenizer splits it, and clueless after any other spelling."""
    natural, step = drafter.model.tokenizer.encode_ordinary(text), drafter.step

    def knowing(states, texts, lists):
        step(states, texts, lists)
        known = [natural[len(own) :][:1] if own == natural[: len(own)] else [] for own, _ in texts]
        return [(None, 30 * np.isin(np.arange(drafter.model.vocab_size), next_).astype("f")) for next_ in known]

    monkeypatch.setattr(drafter, "step", knowing)


@pytest.mark.parametrize("drafter", ["llama", "hybrid"])
def test_a_drafter_that_knows_the_text_guesses_the_targets_own_split(zoo, monkeypatch, drafter):
    """This needs joins (digits, a long word, characters), natural line breaks, and half of a break with its indent."""
    engine, text = pair(zoo, "coarse", "fine", drafter=drafter), TEXT.replace("🦊", "")
    decoder, tokens = SpeculativeDecoder(engine.model, engine.draft_model), engine.tokenizer.encode_ordinary(text)
    assert {b"196", b".\n\n", b" photosynthesis", "東京".encode(), b"   "} <= set(map(engine.tokenizer.piece, tokens))
    know(decoder.drafter, monkeypatch, text)
    monkeypatch.setattr("dotspec.drafters.foreign.MOST_STEPS", 6)
    monkeypatch.setattr(Sampler, "pick", lambda self, logits, so_far, allowed: tokens[len(so_far)])
    reply = finish(decoder, tokens[:1], draft_tokens=4, max_tokens=len(tokens) - 1)
    assert reply.text == text[1:] and reply.stats.accepted == reply.stats.drafted > len(tokens) / 2


@pytest.mark.parametrize("drafter", ["llama", "hybrid"])
@pytest.mark.parametrize(("target", "own"), PAIRS[:3])
def test_after_right_and_wrong_drafts_it_drafts_as_if_it_had_seen_none(zoo, monkeypatch, target, own, drafter):
    engine = pair(zoo, target, own, drafter=drafter)
    used, fresh = (SpeculativeDecoder(engine.model, engine.draft_model) for _ in range(2))
    tokens, guess = engine.tokenizer.encode_ordinary(TEXT * 2), used.drafter.guess
    monkeypatch.setattr(Sampler, "pick", lambda self, logits, so_far, allowed: tokens[len(so_far)])
    sequence = used.start(tokens[:3])
    while len(sequence.tokens) < len(tokens) / 2:
        steer(used.drafter, lambda: Scripted(tokens, lambda position: position % 4))
        used.draft_and_verify(sequence, 5)
        used.drafter.guess = guess
        (mine,), (theirs,) = used.draft([sequence], [2]), fresh.draft([fresh.start(sequence.committed)], [2])
        assert [(c.token, c.confidence) for c in mine.proposed.chosen] == [
            (c.token, c.confidence) for c in theirs.proposed.chosen
        ]
    assert 0 < sequence.stats.accepted < sequence.stats.drafted


def test_it_sees_a_chat_in_its_own_template_and_shares_the_noise(zoo, monkeypatch):
    own = knobs("fine")
    own["metadata"]["tokenizer.chat_template"] = "Question: {{ messages[0].content }}\nAnswer:"
    engine, seen, step = zoo.engine("llama", knobs("coarse"), draft=zoo.path("llama", **own)), [], ForeignDrafter.step
    monkeypatch.setattr(ForeignDrafter, "step", lambda *given: seen.extend(given[2]) or step(*given))
    options = {"regex": "[a-j]{60}", "temperature": 1e4, "seed": 1, "draft_tokens": 2, "drafter": "model"}
    reply = engine.chat("Why the photo?", **options)
    assert seen[0].tokens == engine.draft_model.tokenizer.encode(f"Question: Why the photo?\nAnswer:{reply.text[0]}")
    assert reply.stats.accepted > 0.9 * reply.stats.drafted > 0  # so hot that only the mask and the noise decide


@pytest.mark.parametrize(("name", "drafter"), FAMILIES)
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_next_turn_reuses_the_drafters_cache_too(zoo, monkeypatch, tmp_path, name, drafter, on_disk):
    settings = {"cache_dir": tmp_path, "cache_bytes": 0} if on_disk else {}
    messages, options = [{"role": "user", "content": TEXT * 5}], {"max_tokens": 9, "draft_tokens": 3, "trace": True}
    with zoo.load(name, knobs("coarse"), draft=zoo.path(drafter, **knobs("fine")), **settings) as engine:
        messages += [engine.chat(messages, regex="[a-z]+", **options).message, {"role": "user", "content": "Why?"}]
        rows, forward = [], engine.draft_model.forward
        monkeypatch.setattr(engine.draft_model, "forward", lambda feeds: rows.extend(feeds[0].tokens) or forward(feeds))
        warm, cold = (each.chat(messages, **options) for each in (engine, pair(zoo, "coarse", "fine", name, drafter)))
    assert outcome(warm) == outcome(cold) and [r.guesses for r in warm.rounds] == [r.guesses for r in cold.rounds]
    assert warm.stats.cached_tokens > 140 and len(rows) < len(engine.tokenizer.encode(TEXT * 5))


def test_the_short_list_holds_own_tokens_that_the_text_has_used(zoo):
    large = knobs("fine", padding=9000)
    keys = large["metadata"]
    filler = [f"filler{i}" for i in range(8500)]  # so that "far" lies past the first bands
    keys["tokenizer.ggml.tokens"] = [*keys["tokenizer.ggml.tokens"], *filler, "196"]
    keys["tokenizer.ggml.token_type"] = keys["tokenizer.ggml.token_type"] + [1] * 8501
    engine = zoo.engine("llama", knobs("coarse"), draft=zoo.path("llama", **large))
    decoder, far = SpeculativeDecoder(engine.model, engine.draft_model), len(keys["tokenizer.ggml.tokens"]) - 1
    without, using = (decoder.start(engine.tokenizer.encode(text), regex="[a-z]+") for text in ("a b", "a 196 b"))
    assert using.short_list.is_short and far in using.short_list and far not in without.short_list
    assert decoder.draft_and_verify(using, 3).drafted == 3
