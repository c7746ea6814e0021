"""Speculation gives the reply of plain decoding, whoever drafts and however well."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decoders.steering import (
    SKILLS,
    Scripted,
    SteeredHead,
    SteeredModel,
    assert_counters_add_up,
    finish,
    outcome,
)
from tests.decoders.zoo import MODELS, WITH_HEADS, some_tokens
from tests.fixtures.synthetic_gguf import QUANTS, VOCAB_SIZE

# Replies start just short of a window's edge (8, 70) or of a page's (64, 128), and cross it.
prompts = st.builds(some_tokens, st.sampled_from([1, 2, 5, 50, 61, 63, 64, 120]), st.integers(0, 99))
depths = st.integers(0, 8)
skills = st.sampled_from(list(SKILLS))
# A token's log-probability changes with the last bit of any logit, so it shows a fault that leaves the pick alone.
GREEDY = {"max_tokens": 24, "ignore_eos": True, "logprobs": 1}

sampling = st.fixed_dictionaries(
    {"seed": st.integers(-(2**70), 2**70), "temperature": st.sampled_from([1.0, 0.3, 0, 2.0]), "logprobs": depths},
    optional={
        "top_k": st.sampled_from([1, 3, 40]),
        "top_p": st.sampled_from([0.0, 0.5, 0.95]),
        "min_p": st.sampled_from([0.02, 0.5]),
        "repeat_penalty": st.sampled_from([0.8, 1.5]),
        "presence_penalty": st.sampled_from([-0.5, 1.0]),
        "frequency_penalty": st.sampled_from([-0.1, 0.4]),
        "logit_bias": st.dictionaries(st.integers(95, 104) | st.integers(290, 300), st.floats(-8, 4), max_size=3),
        "stop": st.lists(st.text("abc", min_size=2, max_size=4), max_size=2),
        "ignore_eos": st.booleans(),
    },
)


def check_steered(engine, decoder, prompt, depth, skill, passes_per_round=1):
    plain = engine.generate(prompt, draft_tokens=0, **GREEDY)
    decoder.script = Scripted(prompt + plain.tokens, SKILLS[skill])
    reply = finish(decoder, prompt, draft_tokens=depth, **GREEDY)
    assert outcome(reply) == outcome(plain)
    assert_counters_add_up(reply, passes_per_round if depth else 1)
    assert reply.stats.drafted_per_round[0] == depth
    if skill != "half":
        assert reply.stats.accepted == (reply.stats.drafted if skill == "right" else 0)


@pytest.mark.parametrize("name", WITH_HEADS)
@settings(max_examples=20)
@given(prompts, depths, skills, st.sampled_from(["fused", "separate"]))
def test_a_head_changes_nothing(zoo, name, prompt, depth, skill, catchup):
    engine = zoo.engine(name)
    check_steered(engine, SteeredHead(engine.model, catchup), prompt, depth, skill, 1 + (catchup == "separate"))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=12)
@given(st.sampled_from(list(MODELS)), prompts, depths, skills)
def test_a_draft_model_of_any_family_changes_nothing(zoo, name, drafter, prompt, depth, skill):
    engine = zoo.engine(name)
    check_steered(engine, SteeredModel(engine.model, zoo.engine(drafter).model), prompt, depth, skill)


@settings(max_examples=60)
@given(st.sampled_from(list(MODELS)), prompts, depths, skills)
def test_a_callers_drafter_changes_nothing(zoo, name, prompt, depth, skill):
    engine = zoo.engine(name)
    plain = engine.generate(prompt, draft_tokens=0, **GREEDY)
    reply = engine.generate(
        prompt, draft_tokens=depth, drafter=Scripted(prompt + plain.tokens, SKILLS[skill]), **GREEDY
    )
    assert outcome(reply) == outcome(plain)
    assert_counters_add_up(reply)
    assert reply.stats.mode == ("custom" if depth else "plain")
    if skill != "half":
        assert reply.stats.accepted == (reply.stats.drafted if skill == "right" else 0)


@pytest.mark.parametrize("quant", QUANTS[:17])  # the types after these are all packed as Q8_0, like the last one
def test_in_every_weight_type(zoo, quant):
    engine = zoo.engine("hybrid", {"quant": quant, "layers": 2})
    for depth in (1, 4, 8):
        check_steered(engine, SteeredHead(engine.model), some_tokens(55, depth), depth, "half")


@pytest.mark.parametrize("name", ["hybrid-3", "hybrid-moe", "latent", "window"])
def test_on_the_numpy_backend(zoo, name):
    engine = zoo.engine(name, backend="numpy")
    check_steered(engine, SteeredHead(engine.model), some_tokens(4), 3, "half")


@pytest.mark.parametrize("name", WITH_HEADS)
def test_over_hundreds_of_tokens_with_the_heads_own_drafts(zoo, name):
    engine, options = zoo.engine(name, {"favourites": 3}), GREEDY | {"max_tokens": 300, "temperature": 1.5, "seed": 1}
    reply = engine.generate("abc", draft_tokens=3, **options)
    assert outcome(reply) == outcome(engine.generate("abc", draft_tokens=0, **options))
    assert reply.stats.mode == "mtp" and 0 < reply.stats.accepted < reply.stats.drafted


@pytest.mark.parametrize("drafter", ["mtp", "model", "lookup", *SKILLS])
@settings(max_examples=30)
@given(prompts, depths | st.just("auto"), sampling)
def test_under_any_options(zoo, drafter, prompt, depth, options):
    engine = zoo.engine("hybrid", {"favourites": 3}, draft=zoo.path("hybrid-1", favourites=3))
    plain = engine.generate(prompt, draft_tokens=0, max_tokens=24, **options)
    drafter = Scripted(prompt + plain.tokens, SKILLS[drafter]) if drafter in SKILLS else drafter
    reply = engine.generate(prompt, draft_tokens=depth, drafter=drafter, max_tokens=24, **options)
    assert outcome(reply) == outcome(plain)
    assert [entry.token for entry in reply.logprobs] == reply.tokens
    if len(reply.tokens) > 1:
        assert_counters_add_up(reply)


@pytest.mark.parametrize("name", ["hybrid", "window", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repeat_penalty": 3.0, "frequency_penalty": 0.7, "logit_bias": {97: 5}},
        {"temperature": 1, "top_k": 1},
        {"regex": "[0-9]{60}"},
    ],
    ids=["greedy", "penalties", "filter", "constraint"],
)
def test_a_model_that_drafts_for_itself_is_never_wrong(zoo, name, options):
    """So the drafter is fed the right tokens at the right positions, and picks by the target's rules."""
    engine = zoo.engine(name, draft=zoo.path(name))
    stats = engine.generate(some_tokens(40), draft_tokens=4, max_tokens=41, **options).stats
    assert stats.mode == "model" and stats.accepted_per_round == [4] * 8


def test_a_drafter_shares_the_targets_noise(zoo):
    """So hot that the noise alone decides: a drafter with noise of its own would be right once in 300 times."""
    options = {"temperature": 1e4, "seed": 5, "ignore_eos": True, "max_tokens": 60, "draft_tokens": 3}
    stats = zoo.engine("hybrid").generate("a", **options).stats
    assert stats.accepted > 0.9 * stats.drafted > 0


@pytest.mark.parametrize("padding", [(40, 0), (0, 40), (9000, 0), (0, 9000), (9000, 9500), (9500, 9000)], ids=str)
@pytest.mark.parametrize("draft_vocab", ["auto", "full"])
def test_vocabularies_that_differ_in_padding(zoo, padding, draft_vocab):
    engine = zoo.engine("llama", {"padding": padding[0]}, draft=zoo.path("llama", padding=padding[1]))
    last = VOCAB_SIZE + padding[0] - 1
    for more in ({}, {"logit_bias": {last: 8}, "repeat_penalty": 1.2}, {"regex": "[a-z]{30}"}):
        options = GREEDY | {"temperature": 1, "seed": 0, "draft_vocab": draft_vocab} | more
        reply = engine.generate([97, last], draft_tokens=3, **options)
        assert outcome(reply) == outcome(engine.generate([97, last], draft_tokens=0, **options))
        assert reply.stats.drafted > 0
