"""Measures that compare dotspec with itself."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness import (
    STORIES,
    Row,
    Setup,
    begin,
    chat_prompt,
    long_prompt,
    median_speed,
    race,
    round_by_round,
    story_cases,
    take_turns,
)
from benchmarks.peers import ours
from dotspec.bench import row_costs
from dotspec.options import Options
from dotspec.sampler import Sampler

MODEL = "fable-2B-Q4_K_M"


def rows(setup: Setup) -> Iterator[Row]:
    """A verify pass with its logits, in milliseconds"""
    for name in setup.chosen(MODEL, "fable-2B-Q8_0", "smol-1.7B-Q4_K_M", "smol-1.7B-Q8_0", "smol-135M-Q8_0"):
        with setup.load(name, draft=None) as engine:
            runs = [row_costs(engine.model, list(range(300, 364))) for _ in range(setup.repeats)]
        costs = {
            same[0]["rows"]: statistics.median(cost["seconds"] for cost in same) for same in zip(*runs, strict=True)
        }
        yield Row(name, {f"{count} row{'s' * (count > 1)}": 1000 * costs[count] for count in (1, 2, 3, 4, 5, 8)})


def useless_head(setup: Setup) -> Iterator[Row]:
    """A head that guesses nothing, default settings, in tokens a second"""
    with setup.load(f"{MODEL}-useless") as engine:
        modes: dict[str, Any] = {"plain": {"draft_tokens": 0}, "MTP": {}}
        rates = [
            round_by_round({mode: [begin(engine, prompt, **options)] for mode, options in modes.items()})
            for prompt, _ in story_cases(engine)
        ]
    for label, runs in (("its first reply", rates[:1]), ("five replies", rates)):
        plain, useless = (statistics.harmonic_mean([run[mode] for run in runs]) for mode in modes)
        yield Row(label, {"plain": plain, "MTP": useless, "MTP over plain": useless / plain})


def after_long_prompt(setup: Setup) -> Iterator[Row]:
    """The cost of an MTP round of 3 drafts, in plain steps, and of a prompt, in milliseconds a token"""
    with setup.load(MODEL, cache_bytes=1 << 29) as engine:
        prompts = {length: long_prompt(engine, length) for length in (256, 4096)}
        engine.generate(prompts[256][::-1], max_tokens=8, draft_tokens=3)
        read = {
            length: engine.generate(tokens, max_tokens=1).stats.prompt_seconds for length, tokens in prompts.items()
        }

        def per_pass(length: int, depth: int) -> float:
            stream = engine.stream(prompts[length], draft_tokens=depth, ignore_eos=True)
            times = [perf_counter() for _ in zip(range(9), stream, strict=False)]
            return statistics.median(np.diff(times))

        jobs = {f"{n} {depth}": lambda _, n=n, depth=depth: per_pass(n, depth) for n in prompts for depth in (0, 3)}
        runs = take_turns(jobs, 3 * setup.repeats)
    for length in prompts:
        cost = statistics.median(a / b for a, b in zip(runs[f"{length} 3"], runs[f"{length} 0"], strict=True))
        yield Row(f"{length:,} tokens", {"round": cost, "prompt": 1000 * read[length] / length})


def too_many_threads(setup: Setup) -> Iterator[Row]:
    """Twice as many threads as cores, in tokens a second"""
    with setup.load(MODEL) as right, setup.load(MODEL, threads=2 * setup.threads) as crowded:
        for label, options in (("plain", {"draft_tokens": 0}), ("MTP", {})):
            runners = {"right": ours(right, **options), "twice": ours(crowded, **options)}
            best, twice = map(median_speed, race(runners, [(story_cases(right)[0][0], 24)] * setup.repeats).values())
            yield Row(
                label,
                {
                    f"{setup.threads} threads": best,
                    f"{2 * setup.threads} threads": twice,
                    "more over fewer": twice / best,
                },
            )


_PEAK = """
import sys, dotspec
from benchmarks.harness import long_prompt
engine = dotspec.load(sys.argv[1], threads=int(sys.argv[2]), draft=None, mtp=sys.argv[3] == "MTP")
engine.generate(long_prompt(engine, 2016), max_tokens=32, ignore_eos=True)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def memory(setup: Setup) -> Iterator[Row]:
    """Peak resident memory over 2,048 tokens, in MB (Linux only)"""
    for name in setup.chosen(MODEL, "fable-2B-Q8_0"):
        command = [sys.executable, "-c", _PEAK, str(setup.path(name)), str(setup.threads)]
        peak = {mode: int(subprocess.check_output([*command, mode])) * 1024 / 1e6 for mode in ("plain", "MTP")}
        size = setup.path(name).stat().st_size / 1e6
        yield Row(name, {"file": size, **peak})


def sampling(setup: Setup) -> Iterator[Row]:
    """One pick from 248,320 logits, each time after a fable-2B Q4_K_M step has emptied the caches"""
    settings = {
        "temperature 1": {},
        "top-k 20, top-p 0.95, penalties": {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
        "top-p 0.9": {"top_p": 0.9},
        "min-p 0.05": {"min_p": 0.05},
    }
    with setup.load(MODEL) as engine:
        text, rng = long_prompt(engine, 64), np.random.default_rng(0)
        step = median_speed(race({"": ours(engine, draft_tokens=0)}, [(text, 12)] * 3)[""]) ** -1
        hidden = engine.hidden(text[:1])
        for label, options in settings.items():
            sampler, times = Sampler(Options(temperature=1, seed=0, **options)), []
            for position in range(1, 41):
                noise = rng.normal(0, 3, engine.model.vocab_size)  # the grown model's own logits are mostly zeros
                logits = engine.model.logits(hidden)[0]
                logits[:] = noise
                started = perf_counter()
                sampler.pick(logits, text[:position], None)
                times.append(perf_counter() - started)
            yield Row(label, {"ms": 1000 * statistics.mean(times), "% of a step": 100 * statistics.mean(times) / step})


def batching(setup: Setup) -> Iterator[Row]:
    """Sequences decoded together, fable-2B Q4_K_M, in tokens a second over all of them"""
    with setup.load(MODEL) as engine:
        stories = [chat_prompt(engine, story["question"]) for story in STORIES[:4]]
        for count in (2, 4, 8, 16):
            prompts = (stories * 4)[:count]
            groups = {
                "one": [begin(engine, prompts[0], draft_tokens=0)],
                "plain": [begin(engine, prompt, draft_tokens=0) for prompt in prompts],
                "MTP": [begin(engine, prompt) for prompt in prompts],
            }
            one, together, auto = round_by_round(groups).values()
            figures = {
                "plain": together,
                "plain over one sequence": together / one,
                "MTP": auto,
                "MTP over plain": auto / together,
            }
            yield Row(f"{count} sequences", figures)


def chat(setup: Setup) -> Iterator[Row]:
    """Time to the first token in a chat, fable-2B Q4_K_M, in seconds"""
    with setup.load(MODEL, cache_bytes=None) as engine:
        messages, waits = [], []
        for turn in range(10):
            messages.append({"role": "user", "content": STORIES[turn % 4]["question"]})
            started, stream = perf_counter(), engine.stream(messages, max_tokens=80)
            first = next(stream)
            waits.append(perf_counter() - started)
            messages.append({"role": "assistant", "content": first.text + "".join(chunk.text for chunk in stream)})
    yield Row("ten turns", {"second turn": waits[1], "tenth turn": waits[9], "tenth over second": waits[9] / waits[1]})
