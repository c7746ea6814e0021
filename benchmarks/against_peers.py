"""Measures that compare dotspec with other engines."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import dotspec
from benchmarks import shapes
from benchmarks.harness import STORIES, Row, Setup, long_prompt, median_speed, race, speed, story_cases, take_turns
from benchmarks.peers import WORKER, Runner, binding, ours, server
from dotspec.bench import row_costs

FABLES = ("fable-2B-Q4_K_M", "fable-2B-Q8_0")


@contextlib.contextmanager
def _all_engines(setup: Setup, name: str, **options: object) -> Iterator[tuple[dotspec.Engine, dict[str, Runner]]]:
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(setup.load(name))
        runners = {"dotspec": ours(engine, **options)}
        runners["llama.cpp"] = stack.enter_context(binding(setup.python, setup.path(name), setup.threads))
        if setup.server:
            runners[setup.server_name] = stack.enter_context(server(setup.server, setup.path(name), setup.threads))
        yield engine, runners


def _with_ratios(speeds: dict[str, float]) -> dict[str, float]:
    return speeds | {
        f"lead over {name}": speeds["dotspec"] / value for name, value in speeds.items() if name != "dotspec"
    }


def plain(setup: Setup) -> Iterator[Row]:
    """Plain decoding, in tokens a second"""
    for name in setup.chosen(*FABLES, "smol-1.7B-Q4_K_M", "smol-1.7B-Q8_0", "smol-135M-Q8_0"):
        with _all_engines(setup, name, draft_tokens=0) as (engine, runners):
            case = story_cases(engine)[0][0], 64 if "135M" in name else 12
            speeds = {runner: median_speed(runs) for runner, runs in race(runners, [case] * 4 * setup.repeats).items()}
            yield Row(name, _with_ratios(speeds) | {"weights, GB/s": speeds["dotspec"] * engine.model.pass_bytes / 1e9})


def mtp(setup: Setup) -> Iterator[Row]:
    """MTP on fable's five questions, in tokens a second"""
    for name in setup.chosen(*FABLES):
        path = setup.path(name)
        with setup.load(name) as engine, contextlib.ExitStack() as stack:
            runners = {"plain": ours(engine, draft_tokens=0), "MTP": ours(engine)}
            runners["full"] = ours(engine, draft_vocab="full")
            runners["llama.cpp"] = stack.enter_context(binding(setup.python, path, setup.threads))
            for flags in setup.server_mtp:
                runners[" ".join(flags)] = stack.enter_context(server([*setup.server, *flags], path, setup.threads))
            timings = race(runners, story_cases(engine) * setup.repeats)
        texts = [[timing.tokens for timing in timings[mode]] for mode in ("plain", "MTP", "full")]
        assert texts[0] == texts[1] == texts[2], "speculation changed the tokens"
        speeds = {mode: speed(runs) for mode, runs in timings.items()}
        figures = {
            "plain": speeds["plain"],
            "MTP": speeds["MTP"],
            "speed-up": speeds["MTP"] / speeds["plain"],
            "speed-up, full vocabulary": speeds["full"] / speeds["plain"],
            "llama.cpp, plain": speeds["llama.cpp"],
            "lead over llama.cpp": speeds["MTP"] / speeds["llama.cpp"],
        }
        if setup.server_mtp:
            best = max(speeds[" ".join(flags)] for flags in setup.server_mtp)
            figures[f"{setup.server_name}, best MTP"] = best
            figures[f"lead over {setup.server_name}"] = speeds["MTP"] / best
        yield Row(name, figures)


def _prefill(setup: Setup, length: int, repeats: int) -> Iterator[Row]:
    for name in setup.chosen(*FABLES):
        with _all_engines(setup, name) as (engine, runners):
            timings = race(runners, [(long_prompt(engine, length), 1)] * repeats)
        seconds = {runner: statistics.mean(t.prompt_seconds for t in runs) for runner, runs in timings.items()}
        yield Row(name, _with_ratios({runner: length / own for runner, own in seconds.items()}))


def prompt(setup: Setup) -> Iterator[Row]:
    """Prefill of 256 tokens, in tokens a second; dotspec fills the head's cache too"""
    return _prefill(setup, 256, 3 * setup.repeats)


def longer_prompt(setup: Setup) -> Iterator[Row]:
    """The same for 2,048 tokens"""
    return _prefill(setup, 2048, 1)


def long_context(setup: Setup) -> Iterator[Row]:
    """fable-2B Q4_K_M with 8,192 tokens of context, in tokens a second"""
    name = FABLES[0]
    with (
        setup.load(name, cache_bytes=1 << 29) as engine,
        binding(setup.python, setup.path(name), setup.threads, 8448) as peer,
    ):
        tokens, run = long_prompt(engine, 8192), ours(engine, draft_tokens=0)
        read = race({"dotspec": run, "llama.cpp": peer}, [(tokens, 1)])
        yield Row("prompt", _with_ratios({runner: 8192 / runs[0].prompt_seconds for runner, runs in read.items()}))
        jobs = {"dotspec": lambda _: run(tokens, 12), "llama.cpp": lambda _: peer(tokens[-1:], 12, fresh=False)}
        yield Row(
            "decoding", _with_ratios({k: median_speed(v) for k, v in take_turns(jobs, 2 * setup.repeats).items()})
        )


def families(setup: Setup) -> Iterator[Row]:
    """Random weights at real layer shapes: tokens a second, plain and on a 256-token prompt, and MB (Linux only).
    Costs are in plain steps; the speed-up is computed, for 75% acceptance"""
    for name in setup.chosen(*shapes.SHAPES):
        path, draft = shapes.write(name, setup.folder)
        with dotspec.load(path, draft=draft, threads=setup.threads, cache_bytes=0) as engine:
            tokens = list(range(1000, 26_856, 101))
            with binding(setup.python, path, setup.threads) as peer:
                runners = {"dotspec": ours(engine, draft_tokens=0), "llama.cpp": peer}
                timings = race(runners, [(tokens, 24)] * setup.repeats)
            figures = _with_ratios({runner: median_speed(runs) for runner, runs in timings.items()})
            seconds = {runner: statistics.median(t.prompt_seconds for t in runs) for runner, runs in timings.items()}
            prefill = _with_ratios({runner: len(tokens) / value for runner, value in seconds.items()})
            figures |= {f"prompt, {column}": value for column, value in prefill.items()}
            if engine.model.supports_mtp:
                figures |= _drafting_costs(engine, tokens[:80])
        _, peak = _load_alone(path, setup.threads, len(tokens))
        yield Row(name, figures | {"file": path.stat().st_size / 1e6, "peak memory": peak})


def _drafting_costs(engine: dotspec.Engine, tokens: list[int]) -> dict[str, float]:
    rows = row_costs(engine.model, tokens)
    # Random text would widen the short list, so the drafts are timed at the start of a reply.
    runs = [engine.generate(tokens[:16], max_tokens=5, draft_tokens=3, ignore_eos=True).stats for _ in range(6)]
    step = statistics.median(stats.draft_seconds / stats.drafted for stats in runs) / rows[0]["seconds"]
    gain = max((1 + 0.75 * depth) / (rows[depth]["relative"] + depth * step) for depth in (1, 2, 3))
    costs = {f"{row['rows']} rows": row["relative"] for row in rows[1:]}
    return costs | {"draft step": step, "computed speed-up": gain}


_LOAD = """
import sys, time, dotspec.engine
started = time.perf_counter()
engine = dotspec.load(sys.argv[1], threads=int(sys.argv[2]), draft=None)
print(time.perf_counter() - started)
engine.generate(list(range(1000, 1000 + int(sys.argv[3]))), max_tokens=4, ignore_eos=True)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def _load_alone(path: Path, threads: int, prompt_length: int) -> tuple[float, float]:
    """Seconds to load, and the peak MB of one reply with no draft model. The kernels must be compiled already."""
    output = subprocess.check_output([sys.executable, "-c", _LOAD, path, str(threads), str(prompt_length)])
    seconds, kibibytes = map(float, output.split())
    return seconds, kibibytes * 1024e-6


def low_bits(setup: Setup) -> Iterator[Row]:
    """Random weights of one type at Qwen3.5-2B's shape: tokens a second, MB, and seconds (Linux only)"""
    for quant in setup.chosen("Q3_K", "IQ3_S", "IQ2_XS"):
        path = shapes.write_low_bits(quant, setup.folder)
        with (
            dotspec.load(path, threads=setup.threads, cache_bytes=0) as engine,
            binding(setup.python, path, setup.threads) as peer,
        ):
            runners = {"dotspec": ours(engine, draft_tokens=0), "llama.cpp": peer}
            timings = race(runners, [(list(range(1000, 1008)), 12)] * 2 * setup.repeats)
        seconds, peak = _load_alone(path, setup.threads, 64)
        figures = _with_ratios({runner: median_speed(runs) for runner, runs in timings.items()})
        yield Row(quant, figures | {"file": path.stat().st_size / 1e6, "peak memory": peak, "load": seconds})


_FIRST_TOKEN = """
import sys, dotspec
with dotspec.load(sys.argv[1], threads=int(sys.argv[2])) as engine:
    stream = engine.stream(sys.argv[3], max_tokens=8)
    print(next(stream).tokens, flush=True)
    list(stream)
"""


def launch(setup: Setup) -> Iterator[Row]:
    """Launch to first token, fable-2B Q4_K_M, with the file in the page cache, in seconds"""
    question = f"<|im_start|>user\n{STORIES[0]['question']}<|im_end|>\n<|im_start|>assistant\n"
    arguments = [str(setup.path(FABLES[0])), str(setup.threads), question]

    def seconds(*command: str, **environment: str) -> tuple[float, float]:
        started = perf_counter()
        with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, env=os.environ | environment) as process:
            assert process.stdout and process.stdout.readline()
            first = perf_counter() - started
        return first, perf_counter() - started

    with tempfile.TemporaryDirectory() as cache:
        jobs = {
            "dotspec": lambda _: seconds(sys.executable, "-c", _FIRST_TOKEN, DOTSPEC_CACHE=cache),
            "llama.cpp": lambda _: seconds(setup.python, WORKER, "launch"),
        }
        jobs["llama.cpp"](0)  # brings the file into the page cache
        _, cold = jobs["dotspec"](0)
        runs = take_turns(jobs, setup.repeats)
    first = {runner: statistics.median(first for first, _ in times) for runner, times in runs.items()}
    compiling = cold - statistics.median(whole for _, whole in runs["dotspec"])
    yield Row("launch", first | {"first run ever takes longer by": compiling})
