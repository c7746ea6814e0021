"""Measures of how dotspec fits a machine that we have never seen (Linux only)."""

import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from time import perf_counter

from benchmarks.harness import Row, Setup, median_speed, race, story_cases, take_turns
from benchmarks.peers import ours
from dotspec.kernels import tuner
from dotspec.kernels.settings import Reading, Tuning
from dotspec.models import Feed

MODEL, FINALISTS, TUNINGS = "fable-2B-Q4_K_M", 4, 10


def tuning(setup: Setup) -> Iterator[Row]:
    """Ten fresh tunings, each as a share of the speed of the best fixed setting, in whole passes of the model"""
    for name in setup.chosen(MODEL, "fable-2B-Q8_0"):
        with setup.load(name) as engine:
            model, chosen, started = engine.model, [], perf_counter()
            for _ in range(TUNINGS):
                tuner.forget()
                tuner.tune(model.backend, list(model.weights.matrices.values()))
                chosen.append(model.backend.tuning)
            each = (perf_counter() - started) / TUNINGS
            for rows in (1, tuner.MORE_ROWS):
                sweep = [Reading(n, *prefetch) for n, prefetch in itertools.product(tuner.STREAMS, tuner.PREFETCHES)]
                rough = _pass_times(model, rows, sweep, 2)
                picks = [choice.reading(rows) for choice in chosen]
                final = {*sorted(sweep, key=rough.__getitem__)[:FINALISTS], *picks, Reading()}
                times = _pass_times(model, rows, list(final), 3 * setup.repeats)
                best = min(times.values())
                shares = sorted(best / times[pick] for pick in picks)
                figures = {"second worst": shares[1], "median": statistics.median(shares)}
                figures |= {"the defaults": best / times[Reading()], "seconds to tune": each}
                yield Row(f"{name}, {rows} row{'s' * (rows > 1)}", figures)


def _pass_times(model, rows: int, readings: list[Reading], turns: int) -> dict[Reading, float]:
    """Each reading's median time, as a share of the median of its turn."""
    state, tapes = model.create_state(), {}

    def seconds(reading: Reading) -> float:
        model.backend.tuning = Tuning(reading, reading)
        for recorded in (model._trunk, model.output._whole):  # a tape holds its reading, so each has its own
            recorded._tapes = tapes.setdefault((reading, id(recorded)), {})
        started = perf_counter()
        model.logits(model.forward([Feed(state, range(300, 300 + rows), drafts=rows)]))
        state.commit(0)
        return perf_counter() - started

    runs = take_turns({reading: lambda _, reading=reading: seconds(reading) for reading in readings}, 1 + turns)
    middles = [statistics.median(turn) for turn in zip(*runs.values(), strict=True)]
    return {r: statistics.median(t / m for t, m in zip(runs[r][1:], middles[1:], strict=True)) for r in readings}


def between_kernels(setup: Setup) -> Iterator[Row]:
    """A round of three drafts, fable-2B Q4_K_M, in milliseconds"""
    import dotspec.kernels.threads

    run, inside = dotspec.kernels.threads.Pool.run, [0.0]

    def timed(*arguments: object) -> None:
        started = perf_counter()
        run(*arguments)
        inside[0] += perf_counter() - started

    dotspec.kernels.threads.Pool.run = timed
    try:
        with setup.load(MODEL) as engine:
            for label, options in (("greedy", {}), ("sampled", {"temperature": 0.8, "top_p": 0.95, "seed": 0})):
                rounds = []
                for prompt, count in story_cases(engine)[:3]:
                    settings = {"max_tokens": count, "draft_tokens": 3, "drafter": "mtp", "ignore_eos": True}
                    marks = [(perf_counter(), inside[0]) for _ in engine.stream(prompt, **settings, **options)]
                    rounds += [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(marks)]
                whole = statistics.median(whole for whole, _ in rounds)
                python = statistics.median(whole - kernels for whole, kernels in rounds)
                yield Row(label, {"round": 1000 * whole, "outside the kernels": 1000 * python})
    finally:
        dotspec.kernels.threads.Pool.run = run


def busy_core(setup: Setup) -> Iterator[Row]:
    """fable-2B Q4_K_M while another process spins on one of two cores, in tokens a second"""
    spin = f"import os; os.sched_setaffinity(0, {{{max(os.sched_getaffinity(0))}}})\nwhile True: pass"
    with setup.load(MODEL, threads=1) as one, setup.load(MODEL, threads=2) as two:
        for label, options in (("plain", {"draft_tokens": 0}), ("MTP", {})):
            cases = [(story_cases(one)[0][0], 16)] * setup.repeats
            speeds = {}
            speeds["one thread, alone"] = median_speed(race({"": ours(one, **options)}, cases)[""])
            with subprocess.Popen([sys.executable, "-c", spin]) as neighbour:
                try:
                    speeds["two threads, beside it"] = median_speed(race({"": ours(two, **options)}, cases)[""])
                finally:
                    neighbour.kill()
            alone, beside = speeds.values()
            yield Row(label, speeds | {"two over one": beside / alone})
