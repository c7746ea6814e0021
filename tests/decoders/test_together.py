"""Several sources in one draft, and the trace that shows them."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec.decoders import MtpSpeculativeDecoder, SpeculativeDecoder
from dotspec.decoders.by_hand import ManualSequence
from dotspec.drafters.base import Drafter
from dotspec.options import Options
from tests.decoders.steering import assert_counters_add_up, drafter_fingerprint, fingerprint, outcome
from tests.decoders.zoo import WITH_HEADS, some_tokens

FEW = {"favourites": 3}
PATTERN = r"([a-c]{3,6}, then we said: )+done"


@pytest.mark.parametrize("main", ["mtp", "model", "lookup"])
@settings(max_examples=25)
@given(
    st.sampled_from(["auto", 1, 3, 8]),
    st.sampled_from([0, 1.0]),
    st.sampled_from([None, PATTERN]),
    st.sampled_from(["none", "right", "spoilt", "wrong"]),
    st.integers(0, 9),
)
def test_every_mix_of_sources_gives_the_plain_replies(zoo, main, depth, temperature, regex, predicted, seed):
    engine = zoo.engine(
        "hybrid", FEW, mtp=main == "mtp", draft=zoo.path("hybrid-1", **FEW) if main == "model" else None
    )
    prompts = [some_tokens(7, seed) * 3, some_tokens(60, seed), [97]]
    options = {"temperature": temperature, "seed": seed, "regex": regex, "max_tokens": 40, "logprobs": 1}
    plain = [engine.generate(prompt, draft_tokens=0, **options) for prompt in prompts]
    text = plain[1].text
    prediction = {"none": None, "right": text, "spoilt": f"{text[:15]}?!{text[19:]}", "wrong": "xyz" * 9}[predicted]
    replies = engine.generate_batch(prompts, draft_tokens=depth, prediction=prediction, **options)
    for reply, expected in zip(replies, plain, strict=True):
        assert outcome(reply) == outcome(expected) and reply.stats.mode == main
        assert_counters_add_up(reply)


def test_each_source_gets_its_turn_and_a_named_drafter_works_alone(zoo):
    engine, options = zoo.engine("hybrid", FEW), {"draft_tokens": 4, "max_tokens": 120, "ignore_eos": True}
    options["regex"] = r"([a-c]{6}: forced text; ){9}"
    together = engine.generate("abc", trace=True, **options)
    counts = together.stats.accepted_by_source
    assert counts["grammar"] > 50 and counts["mtp"] > 0
    assert any(len({guess.source for guess in round.guesses}) > 1 for round in together.rounds)
    alone = engine.generate("abc", drafter="mtp", prediction=together.text, **options).stats
    assert alone.accepted_by_source["mtp"] == alone.accepted > 0


@pytest.mark.parametrize("depth", [4, "auto"])
def test_a_good_prediction_saves_passes_where_the_head_is_useless(zoo, depth):
    options = {"regex": "[0-9]{60}", "temperature": 3, "seed": 1, "draft_tokens": depth}
    with zoo.load("hybrid") as engine:
        text = engine.generate(some_tokens(30), **options | {"draft_tokens": 0}).text
        reply = engine.generate(some_tokens(30), prediction=f"{text[:30]}#{text[31:]}", **options)
    assert reply.text == text and reply.stats.accepted_by_source["lookup"] > 30


class Butting(Drafter):
    """A free drafter that is sure of itself at some positions, and there right or wrong by turns."""

    source, free = "lookup", True

    def __init__(self, text, positions):
        self.text, self.positions = text, positions

    def create_state(self, prompt, options):
        return None

    def guess(self, states, cursors):
        at = len(cursors[0].text)
        return [
            cursors[0].offer(self.text[at] + (zlib.adler32(b"%d" % at**3) % 5 == 0), 1) if self.positions(at) else None
        ]


def started(decoder, prompt, other):
    sequence = ManualSequence(decoder, prompt, Options(ignore_eos=True), [other, decoder.drafter])
    decoder.prefill({sequence: len(prompt)})
    decoder.begin_replies([sequence])
    return sequence


@pytest.mark.parametrize(("name", "drafter"), [*((name, None) for name in WITH_HEADS), ("hybrid", "hybrid-1")])
@pytest.mark.parametrize("sits_out", [lambda at: at < 75, lambda at: at % 7 < 3], ids=["for rounds", "within rounds"])
def test_a_drafter_that_sat_out_drafts_what_it_would_have(zoo, name, drafter, sits_out):
    engine, prompt = zoo.engine(name, FEW), some_tokens(40)
    model = engine.model
    decoder = SpeculativeDecoder(model, zoo.engine(drafter, FEW).model) if drafter else MtpSpeculativeDecoder(model)
    text = prompt + engine.generate(prompt, draft_tokens=0, max_tokens=70, ignore_eos=True).tokens
    sequence = started(decoder, prompt, Butting(text, sits_out))
    while len(sequence.tokens) < 85:
        decoder.draft_and_verify(sequence, 5)
    assert sequence.tokens == text[: len(sequence.tokens)] and sequence.stats.accepted_by_source["lookup"] > 3
    innocent = decoder.start(sequence.tokens[:-1], ignore_eos=True)
    sequence.drafter_states = {decoder.drafter: sequence.drafter_state}
    mine, theirs = (draft.proposed.chosen for draft in decoder.draft([sequence, innocent], [5, 5]))
    assert mine == theirs and len(mine) == 5  # tokens and confidences, to the bit
    for each in (sequence, innocent):
        decoder.draft_and_verify(each, 0)
    assert drafter_fingerprint(decoder, sequence) == drafter_fingerprint(decoder, innocent)
    assert fingerprint(model, sequence.state) == fingerprint(model, innocent.state)


@pytest.mark.parametrize(("name", "drafter"), [("hybrid-3", None), ("window", None), ("hybrid", "hybrid-1")])
def test_a_drafter_goes_on_from_anothers_guesses_as_from_its_own(zoo, name, drafter):
    model, prompt = zoo.engine(name).model, some_tokens(20)
    decoder = SpeculativeDecoder(model, zoo.engine(drafter).model) if drafter else MtpSpeculativeDecoder(model)
    (alone,) = decoder.draft([decoder.start(prompt)], [5])
    other = Butting(None, None)
    other.guess = lambda states, cursors: [
        cursors[0].offer(alone[cursors[0].depth], 1) if cursors[0].depth < 3 else None
    ]
    (mixed,) = decoder.draft([started(decoder, prompt, other)], [5])
    assert [each.drafter is other for each in mixed.proposed.chosen] == [True] * 3 + [False] * 2
    assert mixed.proposed.chosen[3:] == alone.proposed.chosen[3:]


def test_the_trace_tells_every_round(zoo):
    engine, options = zoo.engine("hybrid", FEW), {"draft_tokens": 3, "max_tokens": 30, "drafter": "mtp"}
    reply, chunks = engine.generate([97], trace=True, **options), list(engine.stream([97], trace=True, **options))
    assert engine.generate([97], **options).rounds is None and chunks[0].round is None
    assert [(c.round.guesses, c.round.tokens) for c in chunks[1:]] == [(r.guesses, r.tokens) for r in reply.rounds]
    assert [sum(guess.accepted for guess in r.guesses) for r in reply.rounds] == reply.stats.accepted_per_round
    assert sum(round.seconds for round in reply.rounds) == pytest.approx(reply.stats.decode_seconds)
    text = [97, reply.tokens[0]]
    for round in reply.rounds:
        logits = engine.logits(text + [guess.token for guess in round.guesses])[len(text) - 1 :].astype(float)
        for guess, row in zip(round.guesses, np.exp(logits), strict=False):
            assert guess.target_probability == pytest.approx(row[guess.token] / row.sum(), rel=1e-3)
            assert guess.source == "mtp" and 0 < guess.draft_probability <= 1
        reached = [all(earlier.accepted for earlier in round.guesses[:i]) for i in range(len(round.guesses))]
        assert [guess.reached for guess in round.guesses] == reached
        text += round.tokens
    assert text[1:] == reply.tokens and reply.rounds[0].stopped == "reached the depth limit"
