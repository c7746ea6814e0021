"""What the measures share: the setup, taking turns, and prompts."""

import itertools
import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import dotspec
from benchmarks import models
from benchmarks.peers import Runner, Timing
from dotspec.engine.jobs import ReplyJob
from dotspec.engine.requests import is_chat
from dotspec.models import CHUNK

STORIES = json.loads((Path(__file__).parents[1] / "fable" / "expected.json").read_text(encoding="utf-8"))
T = TypeVar("T")


class Row(NamedTuple):
    """One line of the report."""

    measure: str
    figures: dict[str, float]  # by column heading


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row.figures))

    def cell(value: float | None) -> str:
        return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"

    lines = [["", *columns], ["---", *["---:"] * len(columns)]]
    lines += [[row.measure, *(cell(row.figures.get(column)) for column in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass
class Setup:
    folder: Path
    python: str  # the one that has llama-cpp-python
    server: list[str]  # the command of another engine's server, if any
    server_name: str
    server_mtp: list[list[str]]  # its flags for each MTP setting to try
    threads: int
    repeats: int
    only: str  # run only on models whose name contains this

    def path(self, name: str) -> Path:
        return models.make(name, self.folder, self.python)

    def load(self, name: str, **options: Any) -> dotspec.Engine:
        return dotspec.load(self.path(name), **{"threads": self.threads, "cache_bytes": 0} | options)

    def chosen(self, *names: str) -> list[str]:
        return [name for name in names if self.only in name]


def take_turns(jobs: Mapping[str, Callable[[int], T]], turns: int) -> dict[str, list[T]]:
    """Call each job with each turn's number, interleaved, so that a busy moment falls on all alike."""
    results: dict[str, list[T]] = {name: [] for name in jobs}
    for turn in range(turns):
        for name in list(jobs)[:: -1 if turn % 2 else 1]:
            results[name].append(jobs[name](turn))
    return results


def race(runners: Mapping[str, Runner], cases: list[tuple[list[int], int]]) -> dict[str, list[Timing]]:
    """Every runner on each (prompt, count), after a short warm-up."""
    for run in runners.values():
        run(cases[0][0][:32], 8)
    jobs = {name: lambda turn, run=run: run(*cases[turn]) for name, run in runners.items()}
    return take_turns(jobs, len(cases))


def begin(engine: dotspec.Engine, prompt: Any, **options: Any) -> ReplyJob:
    """A request as the engine would make it, with its first token, for `round_by_round` to take on."""
    job = engine._maker.reply(prompt, options, for_chat=is_chat(prompt))
    while job.prefill_left:
        job.decoder.prefill({job.sequence: min(job.prefill_left, CHUNK)})
    job.decoder.begin_replies([job.sequence])
    return job


def round_by_round(groups: Mapping[str, list[ReplyJob]]) -> dict[str, float]:
    """Decode each group as a batch, and return its tokens a second.

    The group that is furthest behind takes the next round, so all are timed in the same moments. That resolves a few
    percent on a machine whose speed drifts by twenty from one second to the next.
    """
    tokens, seconds = dict.fromkeys(groups, 0), dict.fromkeys(groups, 0.0)
    while running := {
        name: live for name, group in groups.items() if (live := [t for t in group if not t.sequence.finished])
    }:
        name = min(running, key=lambda name: tokens[name] / len(groups[name]))
        batch, started = running[name], perf_counter()
        records = batch[0].decoder.step({job.sequence: job.sequence.options.draft_tokens for job in batch})
        seconds[name] += perf_counter() - started
        tokens[name] += sum(len(record.emitted) for record in records.values())
    return {name: tokens[name] / seconds[name] for name in groups}


def speed(timings: list[Timing]) -> float:
    """Tokens a second, over all the runs."""
    return sum(len(timing.tokens) - 1 for timing in timings) / sum(timing.decode_seconds for timing in timings)


def median_speed(timings: list[Timing]) -> float:
    return 1 / statistics.median(timing.step for timing in timings)


def chat_prompt(engine: dotspec.Engine, question: str) -> list[int]:
    return engine.tokenizer.prompt(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")


def story_cases(engine: dotspec.Engine) -> list[tuple[list[int], int]]:
    """fable's five questions, each with the length of its answer."""
    return [(chat_prompt(engine, story["question"]), len(story["output_ids"])) for story in STORIES]


def long_prompt(engine: dotspec.Engine, length: int) -> list[int]:
    """Earlier stories, then a question."""
    earlier = [
        chat_prompt(engine, s["question"]) + engine.tokenizer.encode(s["text"] + "<|im_end|>\n") for s in STORIES
    ]
    question = chat_prompt(engine, STORIES[0]["question"])
    return [*itertools.islice(itertools.cycle(itertools.chain(*earlier)), length - len(question)), *question]
