"""Heads and assistants draft what the NumPy reference drafts.

A miswired drafter never changes the output, only the acceptance, so the tests of exactness cannot see it. These can.
"""

from itertools import product

import numpy as np
import pytest

import dotspec
from tests.fixtures import reference
from tests.fixtures.comparing import DRAFTERS, FLOAT_LIMIT, assert_greedy_under, clear_prompt, error, write_pair
from tests.fixtures.synthetic_gguf import write_assistant, write_model

NEXTN_FAMILIES = ("qwen35", "qwen35moe", "deepseek2")
OPTIONAL = ("output", "shared_head_norm", "embed_tokens", "shared_head_head")
PROMPT = list(b"Once")  # shorter than gemma4's window, which the rounds then cross
DEPTH = 4


def open_pair(folder, drafter, backend="numba", **knobs):
    """An engine, and its reference's draft logits as a function of the tokens so far and the drafts to follow."""
    path, draft = write_pair(folder, **DRAFTERS[drafter] | knobs | {"experts_used": 8})  # all 8: no routing ties
    weights, draft_weights = reference.read(path), draft and reference.read(draft)

    def expected(tokens, follow=None):
        return reference.draft_logits(weights, tokens, DEPTH, draft_weights, follow)

    return dotspec.load(path, draft=draft, backend=backend), expected


def run_rounds(engine, expected, rounds, draft_vocab="full"):
    """Check the drafts of each round, and return how many of them each round accepted."""
    decoder = dotspec.decoders.MtpSpeculativeDecoder(engine.model)
    seq, accepted = decoder.start(PROMPT, draft_vocab=draft_vocab, ignore_eos=True), []
    for _ in range(rounds):
        drafts = list(decoder.draft([seq], [DEPTH])[0])
        assert len(drafts) == DEPTH
        assert_greedy_under(drafts, expected(list(seq.tokens), drafts))
        accepted.append(decoder.draft_and_verify(seq, DEPTH).accepted)
    return accepted


def assert_head_logits_match(path, backend):
    weights = reference.read(path)
    tokens = clear_prompt(weights, 12)
    with dotspec.load(path, backend=backend) as engine:
        model, hidden = engine.model, engine.hidden(tokens[:-1])
        state = model.create_mtp_state()
        pieces = [model.forward_mtp(state, tokens[1:][rows], hidden[rows]) for rows in (slice(8), slice(8, None))]
    assert error(np.vstack(pieces), reference.head_logits(weights, tokens)) < FLOAT_LIMIT


@pytest.mark.parametrize("present", list(product([False, True], repeat=len(OPTIONAL))), ids=str)
def test_head_logits_with_each_optional_tensor(tmp_path, present):
    path = write_model(tmp_path / "m.gguf", layers=2, **dict(zip(OPTIONAL, present, strict=True)))
    assert_head_logits_match(path, "numba")


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("family", NEXTN_FAMILIES)
def test_head_logits_of_each_family(tmp_path, family, backend):
    assert_head_logits_match(write_model(tmp_path / "m.gguf", family), backend)


@pytest.mark.parametrize("family", NEXTN_FAMILIES)
@pytest.mark.parametrize(
    "keys", [{"head_key": False}, {"count_heads": False}, {"head_key": False, "count_heads": False}], ids=str
)
def test_a_head_is_found_when_the_keys_miscount_it(tmp_path, family, keys):
    assert_head_logits_match(write_model(tmp_path / "m.gguf", family, layers=2, **keys), "numba")


@pytest.mark.parametrize(
    ("drafter", "backend"),
    [*product(DRAFTERS, ["numba"]), *product(["qwen35-two-heads", "deepseek2", "gemma4-centroids"], ["numpy"])],
)
def test_chained_drafts_match_the_reference(tmp_path, drafter, backend):
    """Over the whole vocabulary a random head is nearly always rejected, and any slip changes its drafts."""
    engine, expected = open_pair(tmp_path, drafter, backend)
    with engine:
        assert 0 in run_rounds(engine, expected, 8, "auto" if "centroids" in drafter else "full")


def test_the_full_draft_vocabulary_bypasses_the_centroids(tmp_path):
    engine, _ = open_pair(tmp_path, "gemma4-fork-centroids")
    target, without_centroids = (
        reference.read(tmp_path / "target.gguf"),
        reference.read(write_assistant(tmp_path / "a.gguf", dialect="gemma4_assistant")),
    )
    with engine:
        run_rounds(
            engine, lambda tokens, follow: reference.draft_logits(target, tokens, DEPTH, without_centroids, follow), 4
        )


@pytest.mark.parametrize("drafter", ["qwen35", "qwen35-two-heads", "qwen35-side-file", "deepseek2", "gemma4-E2B"])
def test_drafts_still_match_after_partial_acceptance(tmp_path, drafter):
    engine, expected = open_pair(tmp_path, drafter, favourites=3)
    with engine:
        accepted = run_rounds(engine, expected, 20)
    assert 0 in accepted and any(0 < count < DEPTH for count in accepted)


@pytest.mark.parametrize("drafter", ["qwen35", "qwen35-two-heads", "qwen35moe", "deepseek2", "gemma4-12B"])
def test_generate_accepts_what_the_reference_would(tmp_path, drafter):
    engine, expected = open_pair(tmp_path, drafter, favourites=3)
    with engine:
        options = {"drafter": "mtp", "draft_tokens": DEPTH, "draft_vocab": "full"}
        reply = engine.generate(PROMPT, ignore_eos=True, max_tokens=32, **options)
    tokens, known, accepted = PROMPT + reply.tokens, len(PROMPT) + 1, []
    while known + DEPTH < len(tokens):
        agree = expected(tokens[:known]).argmax(axis=1) == tokens[known : known + DEPTH]
        accepted.append(int(agree.cumprod().sum()))
        known += accepted[-1] + 1
    assert sum(accepted) > 0
    assert list(reply.stats.accepted_per_round[: len(accepted)]) == accepted


@pytest.mark.parametrize("family", NEXTN_FAMILIES)
def test_the_trunk_is_the_same_whatever_the_file_says_of_heads(tmp_path, family):
    def plain(**knobs):
        with dotspec.load(
            write_model(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", family, layers=2, **knobs)
        ) as engine:
            tokens = engine.generate(PROMPT, draft_tokens=0, ignore_eos=True, max_tokens=8).tokens
            return tokens, engine.logits(PROMPT + tokens).tobytes()

    without = plain(heads=0)
    for knobs in {"heads": 1}, {"heads": 2}, {"head_key": False}, {"count_heads": False}, {"head_tensors": False}:
        assert plain(**knobs) == without, knobs


@pytest.mark.parametrize("counted", [True, False])
def test_a_head_declared_without_its_tensors_is_reported(tmp_path, counted):
    path = write_model(tmp_path / "m.gguf", head_tensors=False, count_heads=counted)
    with dotspec.load(path) as engine:
        assert not engine.model.supports_mtp
        assert error(engine.logits(PROMPT), reference.logits(path, PROMPT)) < FLOAT_LIMIT
        stats = engine.generate(PROMPT, draft_tokens=2, max_tokens=4).stats
    assert stats.mode != "mtp" and "tensors" in stats.reason
    with pytest.raises(dotspec.DotspecError, match="tensors"):
        dotspec.load(path, mtp=True)
