"""Ctrl-C, a fork, and a model file that changes under the engine."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import dotspec
from dotspec import DotspecError, ModelError
from dotspec.decoders import MtpSpeculativeDecoder
from dotspec.kernels import compiler
from dotspec.nn.output import Subset
from tests.decoders.steering import outcome
from tests.decoders.zoo import some_tokens
from tests.kernels.waiting import wait_until_idle

USER = [{"role": "user", "content": "a"}]
OPTIONS = {"max_tokens": 4, "logprobs": 1}


def by_hand(engine):
    decoder = MtpSpeculativeDecoder(engine.model)
    return decoder.draft_and_verify(decoder.start([1, 2]), 2).tokens


def astream(engine):
    async def main():
        with contextlib.suppress(KeyboardInterrupt):
            async for _ in engine.astream("abc", **OPTIONS):
                pass

    asyncio.run(main())


CALLS = {
    "generate": lambda engine: engine.generate("abc", **OPTIONS),
    "chat": lambda engine: engine.chat(USER, **OPTIONS),
    "stream": lambda engine: list(engine.stream("abc", max_tokens=12, draft_tokens=0)),
    "generate_batch": lambda engine: engine.generate_batch(["abc", USER], **OPTIONS),
    "score": lambda engine: engine.score("abc", ["de", "f"]),
    "constrained": lambda engine: engine.generate("abc", regex="[a-z]+", **OPTIONS),
    "logits": lambda engine: engine.logits([1, 2]),
    "hidden": lambda engine: engine.hidden([1, 2]),
    "render": lambda engine: engine.render(USER),
    "by hand": by_hand,
}


def interrupt(call, point, files=""):
    """Raise KeyboardInterrupt at that one of the places where Python looks for signals, in the standard library too:
    on entering a function, and on coming back from C. Returns the file and line of each place that it reached.
    Only places in files with those endings count.
    """
    places = []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files):
            places.append((frame.f_code.co_filename, frame.f_lineno))
            if len(places) - 1 == point:
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            call()
        finally:
            sys.setprofile(None)
    return places


def spread(places, count):
    """One occurrence of each of so many lines, so that loops do not take all the turns."""
    chooser = random.Random(0)
    points = {place: point for point, place in chooser.sample(list(enumerate(places)), len(places))}
    return chooser.sample(sorted(points.values()), min(count, len(points)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that lands in a finalizer
@pytest.mark.parametrize("count", [15, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CALLS)
def test_after_ctrl_c_anywhere_the_next_request_is_right(zoo, name, count):
    if name == "constrained":
        pytest.importorskip("llguidance")
    expected = outcome(zoo.engine("hybrid", {"layers": 2}).generate("abc", **OPTIONS))
    with zoo.load("hybrid", {"layers": 2}, threads=2) as engine, ThreadPoolExecutor(1) as other_thread:
        CALLS[name](engine)
        for point in spread(interrupt(lambda: CALLS[name](engine), -1), count):
            interrupt(lambda: CALLS[name](engine), point)
            assert outcome(other_thread.submit(CALLS["generate"], engine).result(60)) == expected
        other_thread.submit(CALLS[name], engine).result(60)
    wait_until_idle()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", [6, pytest.param(300, marks=pytest.mark.slow)])
def test_after_ctrl_c_in_load_or_close_they_can_be_called_again(zoo, count):
    expected = outcome(CALLS["generate"](zoo.engine("llama")))
    for point in spread(interrupt(lambda: zoo.load("llama", threads=2), -1), count):
        interrupt(lambda: zoo.load("llama", threads=2), point)
        engine = zoo.load("llama", threads=2)
        assert outcome(CALLS["generate"](engine)) == expected
        next(paused := engine.stream("abc", ignore_eos=True))
        interrupt(engine.close, point % 30)
        engine.close()
        with pytest.raises(DotspecError, match="closed"):
            list(paused)


def test_ctrl_c_in_an_event_loop(zoo):
    engine = zoo.engine("hybrid")
    expected = outcome(CALLS["generate"](engine))
    for point in range(8):  # up to the first wait. One inside asyncio itself could lose a task's wake-up.
        assert len(interrupt(lambda: astream(engine), point, ("waiting.py", "scheduler.py"))) == point + 1
        assert outcome(CALLS["generate"](engine)) == expected


# Forks.


def forks(test):
    linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks")
    return pytest.mark.filterwarnings("ignore:.*fork")(linux_only(test))


def holds_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@forks
def test_a_child_that_is_forked_in_the_middle_of_a_pass(zoo):
    with zoo.load("hybrid", threads=2) as engine, ThreadPoolExecutor(1) as pool:
        expected, stop = outcome(CALLS["generate"](engine)), threading.Event()

        def keep_busy():
            for seed in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                engine.generate(some_tokens(200, seed), max_tokens=3)

        def check():
            assert outcome(CALLS["generate"](engine)) == expected
            engine.close()

        busy = pool.submit(keep_busy)
        results = [holds_in_a_child(check) for _ in range(5)]
        stop.set()
        assert all(results) and not busy.exception()


@forks
def test_a_stream_that_was_running_at_the_fork_ends_with_an_error_in_the_child(zoo):
    engine, reached, opened = zoo.engine("hybrid"), threading.Event(), threading.Event()

    def propose(tokens, k):
        with engine.model.backend.lock:
            reached.set()
            opened.wait(60)
        return []

    def check():
        with pytest.raises(DotspecError, match="forked"):
            list(stream)
        assert engine.generate("abc", max_tokens=3).tokens == expected

    expected = engine.generate("abc", max_tokens=3).tokens
    stream = engine.stream("abc", drafter=SimpleNamespace(propose=propose), draft_tokens=1, max_tokens=3)
    tokens = next(stream).tokens
    reached.wait(60)
    held = holds_in_a_child(check)
    opened.set()
    assert held and tokens + [token for chunk in stream for token in chunk.tokens] == expected


@forks
def test_a_child_that_is_forked_while_a_kernel_compiles_gets_an_error():
    def check():
        with pytest.raises(DotspecError, match="forked"):
            compiler.machine_code("another", lambda: print)

    with compiler._lock:
        assert holds_in_a_child(check)


# Files that change.


def overwrite(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.skipif(sys.platform == "win32", reason="does not let a mapped file change so")
@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 0)], ids=["overwritten", "cut"])
@pytest.mark.parametrize("how", ["numba", "numpy", "larger than memory"])
def test_a_file_that_changes_gives_the_old_results_or_an_error(zoo, tmp_path, monkeypatch, change, how):
    if how == "larger than memory":
        monkeypatch.setenv("DOTSPEC_MEMORY_MB", "0")
    path = tmp_path / "model.gguf"
    shutil.copy2(zoo.path("hybrid", layers=2, favourites=3), path)
    with dotspec.load(path, threads=1, backend="numpy" if how == "numpy" else "numba") as engine:
        hidden = engine.hidden([1, 2])
        logits, stream = engine.model.logits(hidden), engine.stream("abc", ignore_eos=True)
        next(stream)
        wait_until_idle()
        change(path)
        for call in (lambda: list(stream), lambda: engine.generate("abc"), lambda: by_hand(engine)):
            with pytest.raises(ModelError, match="has changed"):
                call()
        with pytest.raises(ModelError, match="has changed"):
            Subset(engine.model.output, 1).put(0, [5])
        with pytest.raises(ModelError) if how == "larger than memory" else contextlib.nullcontext():
            assert (engine.model.logits(hidden) == logits).all()


@pytest.mark.skipif(sys.platform == "win32", reason="does not let a mapped file be replaced")
def test_a_file_that_is_replaced_or_deleted_goes_on_serving(zoo, tmp_path):
    path, other = shutil.copy(zoo.path("llama"), tmp_path / "a"), shutil.copy(zoo.path("qwen2"), tmp_path / "b")
    with dotspec.load(path, threads=1, cache_bytes=0) as engine:
        for change in (lambda: os.replace(other, path), lambda: os.unlink(path)):
            change()
            assert outcome(CALLS["generate"](engine)) == outcome(CALLS["generate"](zoo.engine("llama")))
