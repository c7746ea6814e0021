import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotspec import ModelError, RequestError
from dotspec import sampler as sampling
from dotspec.options import Options
from dotspec.sampler import Noise, Sampler, token_logprob, top_indices

LARGE = 248_320
PROMPT = 5  # tokens of each text


def sampler(text=(), **options):
    made = Sampler(Options.parse(options, LARGE))
    for token in text[PROMPT:]:
        made.count(token)
    return made


def logits_of(size, seed=0, spread=2.0):
    return np.float32(spread) * np.random.default_rng(seed).standard_normal(size, np.float32)


def filtered(logits, text=(), allowed=None, **given):
    """The documented steps in their order, by sorting. Returns the tokens left, best first, and their scores."""
    options, scores = Options(**given), logits.astype(float)
    for token, bias in options.logit_bias.items():
        scores[token] += bias
    recent = {-1: list(text), 0: []}.get(options.repeat_last_n, list(text)[-options.repeat_last_n :])
    for token in set(recent):
        scores[token] *= 1 / options.repeat_penalty if scores[token] > 0 else options.repeat_penalty
    reply = list(text)[PROMPT:]
    for token in set(reply):
        scores[token] -= options.presence_penalty + reply.count(token) * options.frequency_penalty
    if allowed is not None:
        scores[~allowed] = -math.inf
    tokens = np.argsort(-scores, kind="stable")[: options.top_k or None]
    weights = np.exp(scores[tokens] - scores.max())
    kept = weights >= options.min_p
    if options.top_p < 1:
        kept[1:] &= weights.cumsum()[:-1] < options.top_p * weights.sum()
    return tokens[kept], scores[tokens[kept]]


def unpruned_pick(logits, text=(), allowed=None, **options):
    tokens, scores = filtered(logits, text, allowed, **options)
    if not options["temperature"]:
        return tokens[0]
    uniform = (Noise(options["seed"], len(text)).bits(np.array(tokens)) + 0.5) / 2**32
    return tokens[np.argmax(scores / options["temperature"] - np.log(-np.log(1 - uniform)))]


options = st.fixed_dictionaries(
    {"seed": st.integers(), "temperature": st.sampled_from([1.0, 0, 1e-4, 0.4, 3.0, 1e3])},
    optional={
        "top_k": st.sampled_from([1, 2, 7, 300, 10**9]),
        "top_p": st.sampled_from([0.0, 0.31, 0.77, 0.97]),
        "min_p": st.sampled_from([0.01, 0.3, 1.0]),
        "repeat_penalty": st.sampled_from([0.5, 2.0]),
        "repeat_last_n": st.sampled_from([-1, 0, 3]),
        "presence_penalty": st.sampled_from([-2.0, 1.5]),
        "frequency_penalty": st.sampled_from([-0.25, 0.5]),
        "logit_bias": st.dictionaries(st.integers(1, 11), st.sampled_from([-math.inf, -3.0, 2.0, 6.0])),
    },
)


@settings(max_examples=300)
@given(options, st.sampled_from([12, 301, 5000]), st.booleans(), st.booleans(), st.integers(0, 1000))
def test_every_option_acts_as_in_a_reference_that_sorts(options, size, ties, constrained, seed):
    rng, logits = np.random.default_rng(seed), logits_of(size, seed)
    logits = np.round(logits) if ties else logits
    allowed = (rng.random(size) < 0.5) | (np.arange(size) == 0) if constrained else None
    text, before = rng.choice(np.argsort(-logits)[:40], 100).tolist(), logits.copy()
    for length in (1, 9, 64, 65, 100):
        expected = unpruned_pick(logits, text[:length], allowed, **options)
        assert sampler(text[:length], **options).pick(logits, text[:length], allowed) == expected
    assert np.array_equal(logits, before)


@pytest.mark.parametrize(("age", "expected"), [(64, 1), (65, 0)])
def test_the_repeat_penalty_looks_at_the_last_64_tokens(age, expected):
    assert sampler(repeat_penalty=5).pick(np.float32([2, 1, 0]), [0] + [2] * (age - 1), None) == expected


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize(("place", "expected"), [(PROMPT - 1, 0), (PROMPT, 1)])
def test_the_other_penalties_look_at_the_whole_reply_and_none_of_the_prompt(name, place, expected):
    text = [2] * place + [0] + [2] * 500
    assert sampler(text, **{name: 1.5}).pick(np.float32([2, 1, 0]), text, None) == expected


@settings(max_examples=100)
@given(options, st.integers(0, 1000))
def test_a_short_list_picks_what_the_whole_vocabulary_would_among_its_tokens(options, seed):
    rng, logits = np.random.default_rng(seed), logits_of(60, seed)
    listed, text = (rng.random(60) < 0.5) | (np.arange(60) == 0), rng.integers(0, 60, 30).tolist()
    ids = np.flatnonzero(listed)
    picker, behind = sampler(text, **options), sampler(text[:-3], **options)  # the last three tokens are its guesses
    scores, temperature = behind.adjust(logits[ids], ids, text, None, 3), options["temperature"]
    index = picker.draw(scores, ids, scores.argmax(), len(text), temperature) if temperature else scores.argmax()
    assert ids[index] == picker.pick(logits, text, listed)


def test_pruning_keeps_a_winner_from_the_far_tail():
    logits = logits_of(LARGE, spread=0.3) - 12  # together as likely as the one favourite
    logits[5] = 0
    picks = [sampler(temperature=1, seed=seed).pick(logits, [], None) for seed in range(30)]
    assert picks == [unpruned_pick(logits, temperature=1, seed=seed) for seed in range(30)]
    assert 5 < picks.count(5) < 25


@pytest.mark.parametrize("gap", [0.5, 3, 5])
def test_pruning_keeps_the_winner_of_a_crowd_near_the_best(gap):
    logits = logits_of(20_000, spread=0.1) - gap
    logits[:2000] = logits_of(2000, spread=0.1)
    picks = [sampler(temperature=1, seed=seed).pick(logits, [], None) for seed in range(40)]
    assert picks == [unpruned_pick(logits, temperature=1, seed=seed) for seed in range(40)]


def misfit(picks, logits, **options):
    """Pearson's chi-square against the filtered softmax, as a normal deviate (Wilson and Hilferty)."""
    tokens, scores = filtered(logits, **options)
    weights = np.exp((scores - scores[0]) / options["temperature"])
    chances, counts = weights / weights.sum(), np.bincount(picks, minlength=len(logits))[tokens]
    if counts.sum() < len(picks):
        return math.inf
    _, bins = np.unique(((chances.cumsum() - chances) * 20).astype(int), return_inverse=True)
    observed, expected = np.bincount(bins, counts), np.bincount(bins, chances) * len(picks)
    freedom, statistic = len(observed) - 1, ((observed - expected) ** 2 / expected).sum()
    return ((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


def samples(logits, count, across, **options):
    if across == "seeds":
        return [sampler(seed=seed, **options).pick(logits, [0], None) for seed in range(count)]
    picker = sampler(seed=7, **options)
    return [picker.pick(logits, range(position), None) for position in range(count)]


@pytest.mark.parametrize("across", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("size", "count", "options"),
    [
        (30, 4000, {"temperature": 1}),
        (30, 4000, {"temperature": 0.6, "top_k": 6}),
        (30, 4000, {"temperature": 2, "top_p": 0.9, "min_p": 0.03}),
        (LARGE, 600, {"temperature": 0.7}),
        (LARGE, 300, {"temperature": 1, "top_p": 0.8}),
    ],
    ids=str,
)
def test_samples_follow_the_filtered_softmax(size, count, options, across):
    logits = logits_of(size, spread=1 if size == 30 else 2)
    assert misfit(samples(logits, count, across, **options), logits, **options) < 3.3


@pytest.mark.parametrize("skew", [{"temperature": 0.85}, {"top_p": 0.9}, {"logit_bias": {0: 0.4}}], ids=str)
def test_the_statistic_catches_a_skewed_sampler(skew):
    logits = logits_of(30, spread=1)
    assert misfit(samples(logits, 4000, "seeds", **{"temperature": 1} | skew), logits, temperature=1) > 3.3


def test_the_statistic_catches_noise_of_the_wrong_shape(monkeypatch):
    monkeypatch.setattr(sampling, "_exponential", lambda bits: np.sqrt((bits + 0.5) / 2**32))
    logits = logits_of(30, spread=1)
    assert misfit(samples(logits, 1000, "seeds", temperature=1), logits, temperature=1) > 3.3


def test_neighbouring_positions_are_independent():
    picks = np.array(samples(np.zeros(4, np.float32), 4000, "positions", temperature=1))
    assert misfit(4 * picks[::2] + picks[1::2], np.zeros(16), temperature=1) < 3.3


def test_no_seed_means_a_new_one_each_time():
    assert len({sampler(temperature=1).pick(np.zeros(LARGE, np.float32), [], None) for _ in range(5)}) > 1


def test_lists_of_many_lengths_leave_no_memory_behind():
    picker, scores, ids = sampler(temperature=1), logits_of(9000), np.arange(9000)
    tracemalloc.start()
    for length in range(8200, 8400):  # a short list grows like this
        picker.draw(scores[:length], ids[:length], scores[:length].argmax(), 0, 1)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 10 * scores.nbytes


@pytest.mark.parametrize("size", [1, 9, 1023, 5000])
@pytest.mark.parametrize("count", [1, 2, 255, 300, 6000])
def test_top_indices_equal_a_stable_sort(size, count):
    for scores in (logits_of(size), np.round(logits_of(size)), np.arange(size, dtype=np.float32)):
        assert np.array_equal(top_indices(scores, count), np.argsort(-scores, kind="stable")[:count])


def test_log_probabilities():
    entry = token_logprob(np.log(np.float32([0.1, 0.6, 0.3])) + 200, 0, 2)
    assert entry.logprob == pytest.approx(math.log(0.1), abs=1e-4)
    assert [(token, round(math.exp(value), 3)) for token, value in entry.top] == [(1, 0.6), (2, 0.3)]


def test_a_suppressed_token_is_never_picked():
    assert Sampler(Options(logit_bias={0: 50}), suppressed=[0]).pick(np.float32([9, 1]), [], None) == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_nothing_to_pick_is_an_error_that_names_the_cause(temperature):
    with pytest.raises(RequestError, match="no token"):
        sampler(temperature=temperature, logit_bias={0: -math.inf}).pick(np.float32([1, 2]), [], np.array([1, 0], bool))
    for damage in (math.nan, math.inf):
        with pytest.raises(ModelError, match="damaged"):
            sampler(temperature=temperature).pick(np.float32([1, damage]), [], None)
