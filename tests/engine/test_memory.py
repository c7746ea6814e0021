"""The budget for sequences, and what happens when the machine runs out all the same."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from dotspec import DotspecError
from dotspec.engine.waiting import WINDOW
from dotspec.errors import OutOfMemoryError
from dotspec.kernels.tape import Recorded, aligned_zeros
from dotspec.kv_cache import Pages, State
from tests.decoders.steering import outcome
from tests.decoders.zoo import some_tokens
from tests.kernels.running import compiled
from tests.kernels.waiting import eventually, wait_until_idle

OPTIONS = {"ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 0, "draft_tokens": 2}


@pytest.fixture
def states(monkeypatch):
    """Every state that is alive."""
    alive, clear = weakref.WeakSet(), State.clear
    monkeypatch.setattr(State, "clear", lambda state: alive.add(state) or clear(state))
    return alive


def held(states):
    return sum(array.nbytes for state in list(states) if state.length for array in state.arrays())


def room_for(engine, length):
    """The bytes of one sequence, its head's cache included."""
    layouts = [engine.model.layout, *(cache.layout for cache in engine.model.create_mtp_state().caches)]
    return sum(layout.bytes_for(length, 3) for layout in layouts)


@pytest.mark.parametrize("name", ["hybrid", "window"])
def test_sequences_that_outgrow_the_budget_take_turns_and_give_the_same_replies(zoo, states, monkeypatch, name):
    prompts, options = [some_tokens(50, seed) for seed in range(4)], OPTIONS | {"max_tokens": 30, "prompt_logprobs": 0}
    expected, budget, seen = zoo.engine(name).generate_batch(prompts, **options), 3 * room_for(zoo.engine(name), 64), []
    with zoo.load(name, sequence_bytes=budget, cache_bytes=0) as engine:
        forward = engine.model.forward

        def watched(feeds):
            hidden = forward(feeds)
            seen.append((held(states), len(feeds), sum(len(feed.tokens) for feed in feeds if not feed.drafts)))
            return hidden

        monkeypatch.setattr(engine.model, "forward", watched)
        replies = engine.generate_batch(prompts, **options)
    assert [(outcome(r), r.prompt_logprobs) for r in replies] == [(outcome(r), r.prompt_logprobs) for r in expected]
    sizes, sequences, rows_read = zip(*seen, strict=True)
    assert max(sizes) <= budget and max(sequences) == 3
    assert sum(rows_read) > 5 * 50  # one was evicted, and read its text again


def test_a_sequence_past_the_budget_is_refused_and_its_neighbour_finishes(zoo):
    with zoo.load("hybrid", sequence_bytes=room_for(zoo.engine("hybrid"), 128)) as engine:
        neighbour = engine.stream("abc", max_tokens=40, **OPTIONS)
        tokens = next(neighbour).tokens
        for call in (engine.generate, engine.hidden, lambda text: engine.generate(text[:120], **OPTIONS)):
            with pytest.raises(DotspecError, match="sequence_bytes"):
                call(some_tokens(500))
        tokens += [token for chunk in neighbour for token in chunk.tokens]
        assert tokens == zoo.engine("hybrid").generate("abc", max_tokens=40, **OPTIONS).tokens


def test_a_stream_that_is_not_read_gives_up_its_memory(zoo):
    options, observer = OPTIONS | {"max_tokens": 40}, SimpleNamespace(propose=lambda *_: [], observe=lambda *_: None)
    with zoo.load("hybrid", sequence_bytes=room_for(zoo.engine("hybrid"), 64)) as engine:
        stalled, observed = engine.stream("abc", **options), engine.stream("abc", drafter=observer, **options)
        tokens = next(stalled).tokens
        next(observed)
        expected = engine.generate("abc", **options).tokens
        assert tokens + [token for chunk in stalled for token in chunk.tokens] == expected
        with pytest.raises(OutOfMemoryError, match="Other requests"):
            list(observed)


@pytest.mark.parametrize("limit", [5, 6, 7])
def test_when_the_machine_runs_out_only_the_largest_sequence_ends(zoo, states, monkeypatch, limit):
    engine, put = zoo.engine("llama"), Pages.put
    expected = engine.generate([1] * 60, max_tokens=150, **OPTIONS).tokens

    def scarce(pages, number, page):
        if sum(len(state.full) for state in list(states)) >= limit:
            aligned_zeros((1 << 60,), np.uint8)
        put(pages, number, page)

    monkeypatch.setattr(Pages, "put", scarce)
    short = engine.stream([1] * 60, max_tokens=150, **OPTIONS)
    tokens = next(short).tokens
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(engine.generate, some_tokens(500))
        tokens += [token for chunk in short for token in chunk.tokens]
    assert tokens == expected and isinstance(long.exception(), OutOfMemoryError)


def test_a_batch_frees_each_sequence_as_it_ends(zoo, states):
    counts = []
    counting = SimpleNamespace(propose=lambda tokens, k: counts.append(len(states)) or [])
    zoo.engine("llama").generate_batch([[1]] * 5 * WINDOW, drafter=counting, max_tokens=3, **OPTIONS)
    wait_until_idle()
    eventually(lambda: not states)
    assert max(counts) <= 2 * WINDOW


def test_a_very_large_pass_does_not_keep_its_memory(monkeypatch):
    monkeypatch.setattr(Recorded, "LARGEST", 1 << 16)
    backend = compiled()
    recorded = Recorded(backend, lambda tape, x: tape.empty(len(x), 1 << 10))
    for rows in (16, 17):
        recorded(np.zeros((rows, 1), np.float32))
    assert [block() is not None for size in (1 << 16, 1 << 17) for block in backend.spare[size]] == [True, False]


def test_callers_who_score_at_once_keep_to_the_budget(zoo, states, monkeypatch):
    prompts, choices, seen = [some_tokens(120, seed) for seed in range(12)], [[1, 2, 3]], []
    expected = [zoo.engine("llama").score(prompt, choices) for prompt in prompts]
    budget = 2 * zoo.engine("llama").model.layout.bytes_for(192)
    with zoo.load("llama", sequence_bytes=budget, cache_bytes=0) as engine, ThreadPoolExecutor(12) as pool:
        forward = engine.model.forward
        monkeypatch.setattr(engine.model, "forward", lambda feeds: seen.append(len(holding(states))) or forward(feeds))
        assert list(pool.map(engine.score, prompts, [choices] * 12)) == expected
    assert max(seen) <= 4  # two prompts, and a copy of each for its choice


def holding(states):
    return [state for state in list(states) if state.length]
