import asyncio
import gc
import itertools
import math
import signal
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import dotspec
from dotspec import DotspecError, ModelError, RequestError
from dotspec.decoders.choice import available_drafters
from tests.decoders.steering import SKILLS, Scripted, assert_counters_add_up, outcome
from tests.decoders.zoo import MODELS, some_tokens
from tests.fixtures.synthetic_gguf import END_TOKEN, VOCAB_SIZE
from tests.kernels.waiting import eventually, wait_until_idle

USER = [{"role": "user", "content": "a"}]


@pytest.fixture
def engine(zoo):
    return zoo.engine("hybrid")


@pytest.fixture
def says(engine, monkeypatch):
    """Makes the model say some tokens, then "z" for ever. Returns a drafter that knows it."""

    def script(reply, prompt=(1,)):
        reply = engine.tokenizer.encode(reply) if isinstance(reply, str) else reply
        text, model, rows = [*prompt, *reply, *b"z" * 600], engine.model, []
        forward = model.forward

        def noting_positions(feeds):
            rows[:] = [feed.state.length + i for feed in feeds for i in range(len(feed.tokens))]
            return forward(feeds)

        def logits(hidden):
            return 30 * np.eye(VOCAB_SIZE, dtype=np.float32)[[text[row + 1] for row in rows[-len(hidden) :]]]

        monkeypatch.setattr(model, "forward", noting_positions)
        monkeypatch.setattr(model, "logits", logits)
        return Scripted(text)

    return script


def joined(chunks):
    """A stream as `outcome` shows a completion."""
    *early, last = chunks
    assert all(chunk.finish_reason is None and chunk.stats is None for chunk in early)
    assert sum(chunk.accepted for chunk in chunks) == last.stats.accepted
    text, reasoning = "".join(chunk.text for chunk in chunks), "".join(chunk.reasoning for chunk in chunks)
    logprobs = None if last.logprobs is None else [entry for chunk in chunks for entry in chunk.logprobs]
    return [t for chunk in chunks for t in chunk.tokens], text, reasoning, last.tool_calls, last.finish_reason, logprobs


# Endings.


@pytest.mark.parametrize(
    ("reply", "options", "text", "count", "reason"),
    [
        ("01234<|im_end|>56", {}, "01234", 6, "stop"),
        ("<|im_end|>01", {}, "", 1, "stop"),
        ("012<|im_end|>45", {"ignore_eos": True, "max_tokens": 6}, "012<|im_end|>45", 6, "length"),
        ("0123456789", {"max_tokens": 7}, "0123456", 7, "length"),
        ("0123456789", {"stop": "456"}, "0123", 7, "stop"),
        ("0123456789", {"stop": ["67", "45"]}, "0123", 6, "stop"),
        ("0123456789", {"stop": ["45", "345"]}, "012", 6, "stop"),
        ("0123456789", {"stop": "456", "max_tokens": 6}, "012345", 6, "length"),
        ("0123456789", {"stop": "456", "max_tokens": 7}, "0123", 7, "stop"),
        ("0101012345", {"stop": "01012"}, "01", 7, "stop"),
        ("012 the 34", {"stop": "h"}, "012 t", 4, "stop"),  # inside a token
        ("01234<|im_end|>56", {"stop": "45"}, "01234", 6, "stop"),
        ("01234<|im_end|>56", {"max_tokens": 6}, "01234", 6, "stop"),
        ("0東京🦊1<|im_end|>", {}, "0東京🦊1", 13, "stop"),
        ("0東京🦊1", {"stop": "🦊"}, "0東京", 11, "stop"),
        ("0東京🦊1", {"max_tokens": 9}, "0東京\ufffd", 9, "length"),
    ],
)
def test_an_ending_at_every_place_in_a_burst(engine, says, reply, options, text, count, reason):
    drafter = says(reply)
    plain = engine.generate([1], draft_tokens=0, logprobs=0, **options)
    assert (plain.text, plain.tokens, plain.finish_reason) == (text, drafter.text[1 : 1 + count], reason)
    for depth, skill in itertools.product(range(9), ("right", "half")):
        more = {"drafter": Scripted(drafter.text, SKILLS[skill]), "draft_tokens": depth, "logprobs": 0} | options
        drafted = engine.generate([1], **more)
        assert outcome(drafted) == outcome(plain) == joined(list(engine.stream([1], **more)))
        if count > 1:
            assert_counters_add_up(drafted)


def test_zero_tokens(engine):
    reply = engine.generate("abc", max_tokens=0)
    assert outcome(reply) == ([], "", "", [], "length", None) == joined(list(engine.stream("abc", max_tokens=0)))


@pytest.mark.parametrize("name", ["hybrid", "window"])
@pytest.mark.parametrize("length", [1, 62, 63])
def test_a_reply_fills_the_context(zoo, name, length):
    engine = zoo.engine(name, context=64)
    plain, drafted = (engine.generate(some_tokens(length), draft_tokens=k, ignore_eos=True) for k in (0, 8))
    assert outcome(drafted) == outcome(plain) and (len(plain.tokens), plain.finish_reason) == (64 - length, "length")


# What comes back.


def test_tokens_and_log_probabilities_come_from_the_raw_logits(engine):
    prompt, options = some_tokens(9), {"temperature": 2, "seed": 1, "logit_bias": {5: 7}, "repeat_penalty": 2}
    greedy = engine.generate(prompt, max_tokens=20, draft_tokens=3).tokens
    assert greedy == engine.logits(prompt + greedy)[8:-1].argmax(1).tolist()
    reply = engine.generate(prompt, max_tokens=20, draft_tokens=3, logprobs=3, **options)
    logits = engine.logits(prompt + reply.tokens)[8:-1].astype(float)
    for entry, token, row in zip(reply.logprobs, reply.tokens, logits, strict=True):
        row -= math.log(np.exp(row).sum())
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert entry.top == [(other, pytest.approx(row[other], abs=1e-4)) for other in np.argsort(-row)[:3]]


def log_probabilities(engine, tokens):
    """Of each token but the first."""
    logits = engine.logits(tokens[:-1]).astype(float)
    return (logits[range(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(1))).tolist()


@pytest.mark.parametrize("name", ["hybrid", "window"])
def test_score_reads_the_prompt_once_and_agrees_with_the_logits(zoo, name, monkeypatch):
    engine, prompt, rows = zoo.engine(name), some_tokens(70), []
    choices = [some_tokens(length, length) for length in (3, 0, 1, 300, 2, 40, 5, 6, 7, 1, 9)]
    expected = [log_probabilities(engine, prompt + choice)[69:] for choice in choices]
    forward = engine.model.forward
    monkeypatch.setattr(engine.model, "forward", lambda feeds: rows.extend(f.tokens for f in feeds) or forward(feeds))
    assert engine.score(prompt, choices) == [pytest.approx(each, abs=1e-4) for each in expected]
    assert sum(map(len, rows)) == len(prompt) + sum(len(choice[1:]) for choice in choices)


def test_score_takes_text_and_messages(engine):
    ids = engine.tokenizer.encode
    assert engine.score("abc", [" the end", "<|im_end|>"]) == engine.score(ids("abc"), [ids(" the end"), [END_TOKEN]])
    assert engine.score(USER, ["b"], thinking=False) == engine.score(engine.render(USER, thinking=False), ["b"])
    assert engine.score("abc", []) == []


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_the_prompts_own_log_probabilities(zoo, max_tokens):
    prompt, options = some_tokens(300), {"prompt_logprobs": 2, "max_tokens": max_tokens}
    with zoo.load("hybrid") as caching:
        entries = caching.generate(prompt, **options).prompt_logprobs
        first, *later = caching.stream(prompt, **options)
        assert [entry.logprob for entry in entries] == pytest.approx(log_probabilities(caching, prompt), abs=1e-4)
    assert [entry.token for entry in entries] == prompt[1:] and len(entries[0].top) == 2
    assert first.prompt_logprobs == entries and not any(chunk.prompt_logprobs for chunk in later)


def test_a_batch_may_mix_chats_and_raw_prompts(engine):
    options = {"max_tokens": 9, "logprobs": 0}
    alone = [engine.chat(USER, thinking=True, **options), engine.generate("abc", **options)]
    assert list(map(outcome, engine.generate_batch([USER, "abc"], thinking=True, **options))) == [*map(outcome, alone)]


def test_the_authors_sampling_settings(zoo, engine):
    given = {"temp": 1.0, "top_p": 0.95, "top_k": 20, "min_p": 7.0, "penalty_repeat": "none"}
    with zoo.load("llama", {"metadata": {f"general.sampling.{key}": value for key, value in given.items()}}) as own:
        assert own.recommended == {"temperature": 1, "top_p": 0.95, "top_k": 20} and engine.recommended == {}


def test_seeds(engine):
    first, again, other, *unseeded = (
        engine.generate("a", temperature=2, seed=seed, max_tokens=20, ignore_eos=True).tokens
        for seed in (0, 0, 1, None, None)
    )
    assert first == again != other and unseeded[0] != unseeded[1]


def test_the_parts_of_the_time_fit_in_the_whole(engine):
    stats = engine.generate("abc", max_tokens=9, draft_tokens=2).stats
    assert min(stats.prompt_seconds, stats.draft_seconds, stats.verify_seconds) > 0
    assert stats.draft_seconds + stats.verify_seconds <= stats.decode_seconds


@pytest.mark.parametrize(
    ("name", "settings", "options", "mode", "reason"),
    [
        ("hybrid", {}, {}, "mtp", "MTP head"),
        ("hybrid", {}, {"draft_tokens": 0}, "plain", "draft_tokens is 0"),
        ("hybrid", {}, {"drafter": "lookup"}, "lookup", "asked for"),
        ("hybrid", {}, {"drafter": Scripted([])}, "custom", "caller"),
        ("hybrid", {"mtp": False}, {}, "lookup", "mtp=False"),
        ("hybrid", {"draft": "llama"}, {}, "model", "draft model"),
        ("hybrid", {"draft": "llama"}, {"drafter": "mtp"}, "mtp", "asked for"),
        ("llama", {}, {}, "lookup", "MTP is off"),
    ],
)
def test_the_stats_say_which_mode_and_why(zoo, name, settings, options, mode, reason):
    settings = {key: zoo.path(value) if key == "draft" else value for key, value in settings.items()}
    stats = zoo.engine(name, **settings).generate("abc", max_tokens=3, **options).stats
    assert stats.mode == mode and reason in stats.reason


@pytest.mark.parametrize(
    ("thinking", "opening", "reply", "reasoning", "text"),
    [
        (True, "<think>\n", "12\n</think>\n\n34", "12", "34"),
        (None, "", "<think>\n12\n</think>\n\n34", "12", "34"),
        (None, "", "34", "", "34"),
        (False, "<think>\n\n</think>\n\n", "34", "", "34"),
    ],
)
def test_thinking_comes_back_apart_from_the_answer(engine, says, thinking, opening, reply, reasoning, text):
    prompt = engine.tokenizer.encode(f"<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n{opening}")
    drafter = says(f"{reply}<|im_end|>", prompt)
    for depth in range(9):
        options = {"thinking": thinking, "drafter": drafter, "draft_tokens": depth}
        answer = engine.chat(USER, **options)
        assert (answer.reasoning, answer.text, answer.stats.prompt_tokens) == (reasoning, text, len(prompt))
        assert answer.tokens[-1] == END_TOKEN and joined(list(engine.stream(USER, **options))) == outcome(answer)


def test_empty_inputs(engine):
    assert engine.generate_batch([]) == []
    assert (engine.logits([]).shape, engine.hidden([]).shape) == ((0, VOCAB_SIZE), (0, 64))


def test_progress_counts_the_bytes_of_both_files(zoo):
    calls, draft = [], zoo.path("llama")
    zoo.load("hybrid", draft=draft, progress=lambda *call: calls.append(call)).close()
    total = zoo.path("hybrid").stat().st_size + draft.stat().st_size
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, total), (total, total)) and len(set(calls)) > 2


# Bad input.


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda e: e.generate([VOCAB_SIZE]), "301 is out of range"),
        (lambda e: e.generate([-1]), "-1 is out of range"),
        (lambda e: e.generate([2**70]), "out of range"),
        (lambda e: e.generate([1.0]), "integer"),
        (lambda e: e.generate(b"abc"), "bytes"),
        (lambda e: e.generate(None), "NoneType"),
        (lambda e: e.generate(""), "empty"),
        (lambda e: e.generate([1] * 512), "512 tokens.*context"),
        (lambda e: e.generate("a", thinking=True), "thinking"),
        (lambda e: e.generate("a", drafter="model"), "draft model"),
        (lambda e: e.generate_batch("abc"), "list of prompts"),
        (lambda e: e.generate_batch(["a", [999]]), "999"),
        (lambda e: e.generate_batch(["a"] * 50 + [""], drafter=Scripted(None)), "empty"),
        (lambda e: e.generate_batch(["a"], thinking=True), "thinking"),
        (lambda e: e.generate("a b " * 10**6), "tokens"),
        (lambda e: e.generate_batch([[{"role": "user", "content": "a b " * 10**6}]]), "tokens"),
        (lambda e: e.score("a", "b"), "list of choices"),
        (lambda e: e.score("", ["b"]), "empty"),
        (lambda e: e.score("a", [[999]]), "999"),
        (lambda e: e.score("a", ["b"], top_k=1), "top_k"),
        (lambda e: e.score([1] * 500, [[1] * 13]), "513 tokens.*context"),
        (lambda e: e.stream([999]), "999"),
        (lambda e: e.stream([]), "empty"),
        (lambda e: e.astream("a", top_p=2), "top_p"),
        (lambda e: e.chat(5), "(?i)messages"),
        (lambda e: e.logits([VOCAB_SIZE]), "out of range"),
        (lambda e: e.logits("abc"), "token ids"),
        (lambda e: e.hidden([1] * 513), "513 tokens.*context"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_succeeds(engine, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(engine)
    assert len(engine.generate("abc", max_tokens=3).tokens) == 3


@pytest.mark.parametrize(
    "setting",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"context": 0},
        {"backend": "cuda"},
        {"mtp": "yes"},
        {"cache_bytes": -1},
        {"progress": 1},
        {"cache_dir": 1},
        {"cache_dir": __file__},
        {"disk_bytes": -1},
        {"sequence_bytes": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(zoo, setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        dotspec.load(zoo.path("hybrid"), **setting)


def test_demanding_a_head_that_is_not_there(zoo):
    with pytest.raises(ModelError, match="MTP is not available"):
        zoo.load("llama", mtp=True)
    with pytest.raises(ModelError, match="mtp=False"):
        zoo.engine("hybrid", mtp=False).generate("a", drafter="mtp")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers(zoo, temperature):
    damaged = {"tensors": {"output_norm.weight": np.full(64, 3e38, np.float32)}}  # finite, but it overflows
    options, broken = {"max_tokens": 9, "seed": 0}, zoo.engine("llama", damaged)
    for call in (lambda: broken.generate("abc", temperature=temperature), lambda: broken.score("abc", ["d"])):
        with pytest.raises(ModelError, match="damaged"):
            call()
    engine = zoo.engine("llama", draft=zoo.path("llama", **damaged))  # in a drafter they cost only the drafts
    drafted, plain = (engine.generate("abc", temperature=temperature, draft_tokens=k, **options) for k in (3, 0))
    assert outcome(drafted) == outcome(plain)


# Leaving early.


class Gate:
    """A drafter that holds up its third round until it is let through."""

    def __init__(self):
        self.rounds, self.reached, self.opened = 0, threading.Event(), threading.Event()
        self.options = {"drafter": self, "draft_tokens": 1, "ignore_eos": True}

    def propose(self, tokens, k):
        self.rounds += 1
        if self.rounds == 3:
            self.reached.set()
            self.opened.wait(30)
        return []

    def assert_it_is_the_last_round(self):
        self.opened.set()
        wait_until_idle()
        assert self.rounds == 3


def test_a_dropped_stream_stops_its_work(zoo, engine):
    gate = Gate()
    with zoo.load("hybrid") as caching:
        stream = caching.stream("abc", **gate.options)
        next(stream)
        gate.reached.wait(30)
        del stream
        gate.assert_it_is_the_last_round()
        assert outcome(caching.generate("abc", max_tokens=9)) == outcome(engine.generate("abc", max_tokens=9))


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal to a thread")
def test_ctrl_c_stops_the_request_and_leaves_the_engine_usable(zoo, engine):
    gate, caller = Gate(), threading.get_ident()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    with zoo.load("hybrid") as caching, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: gate.reached.wait(30) and signal.pthread_kill(caller, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            caching.generate("abc", **gate.options)
        signal.signal(signal.SIGINT, previous)
        gate.assert_it_is_the_last_round()
        assert outcome(caching.generate("abc", max_tokens=9)) == outcome(engine.generate("abc", max_tokens=9))


async def collect(stream):
    return [chunk async for chunk in stream]


def test_async_streams_run_side_by_side(engine):
    prompts, options = ["a", "bc", USER], {"max_tokens": 30, "logprobs": 1}

    async def main():
        return await asyncio.gather(*(collect(engine.astream(prompt, **options)) for prompt in prompts))

    assert list(map(joined, asyncio.run(main()))) == [joined(list(engine.stream(p, **options))) for p in prompts]
    with pytest.raises(ZeroDivisionError):
        asyncio.run(collect(engine.astream("a", drafter=SimpleNamespace(propose=lambda tokens, k: 1 / 0))))


def test_a_cancelled_task_stops_its_work(engine):
    gate = Gate()

    async def main():
        task = asyncio.create_task(collect(engine.astream("abc", **gate.options)))
        await asyncio.to_thread(gate.reached.wait, 30)  # the loop is free while a round runs
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    gate.assert_it_is_the_last_round()


def test_closing_ends_running_and_paused_requests_with_an_error(zoo):
    engine, gate = zoo.load("hybrid", threads=2), Gate()
    paused, unstarted = (engine.stream("abc", ignore_eos=True) for _ in range(2))
    next(paused)
    with ThreadPoolExecutor(1) as pool:
        drafter = SimpleNamespace(propose=lambda tokens, k: gate.reached.set() or [])
        running = pool.submit(engine.generate_batch, ["abc"] * 500, drafter=drafter, ignore_eos=True)
        gate.reached.wait(30)
        engine.close()
    engine.close()
    for use in (running.result, lambda: list(paused), lambda: list(unstarted), lambda: engine.logits([1])):
        with pytest.raises(DotspecError, match="closed"):
            use()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_an_engine_lets_go_of_the_weights_at_once(zoo, name, closed):
    gc.disable()
    try:
        engine = zoo.load(name) if name.startswith("window") else zoo.load(name, draft=zoo.path("llama"))
        drafters = available_drafters(engine.model, engine.draft_model)
        replies = [engine.generate("abc", max_tokens=5, drafter=drafter, trace=True) for drafter in drafters]
        weights = weakref.ref(engine.model.output.matrix.packed.base)
        wait_until_idle()
        if closed:
            engine.close()
        else:
            del engine
        eventually(lambda: weights() is None)  # with no collector; the thread that starts a scheduler's may linger
        assert replies
    finally:
        gc.enable()


def test_memory_levels_off(zoo):
    def held_after(numbers):
        for number in numbers:
            engine.generate(some_tokens(1 + number % 7, number), max_tokens=4, draft_tokens=2, temperature=1)
        wait_until_idle()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with zoo.load("hybrid", {"layers": 2}, cache_bytes=1 << 20) as engine:
        held_after(range(20))
        tracemalloc.start()
        try:
            early, late = held_after(range(20, 60)), held_after(range(60, 160))
        finally:
            tracemalloc.stop()
    assert late - early < 300_000  # four sequences' worth
