"""What speculation does on this machine: plain decoding beside each drafter alone, and beside all of them together.

The modes take turns on each prompt, so a busy moment falls on all of them alike, and repeats are reduced to medians.
Load the engine with `cache_bytes=0`, or the prompts are not prefilled again and have no speed to measure.
"""

from __future__ import annotations

import contextlib
import itertools
import platform
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from dotspec.decoders.choice import available_drafters
from dotspec.engine import Engine
from dotspec.errors import RequestError
from dotspec.kernels.isa import ISA
from dotspec.models import Feed, Model
from dotspec.options import whole_number
from dotspec.results import Completion, Stats

PROMPTS = {
    "prose": "Explain to a curious ten-year-old why the seasons change. Write two short paragraphs.",
    "code": "Write a Python function that merges two sorted lists into one sorted list, with a docstring.",
    "edit": (
        "Rename the variable `total` to `subtotal` in this function, and return the whole function.\n\n"
        "def invoice_amount(items, tax_rate, discount=0.0):\n"
        '    """Return the amount due, rounded to cents."""\n'
        "    total = 0.0\n"
        "    for item in items:\n"
        "        if item.quantity < 0:\n"
        '            raise ValueError(f"negative quantity for {item.name}")\n'
        "        total += item.price * item.quantity\n"
        "    total -= total * discount\n"
        "    return round(total * (1 + tax_rate), 2)"
    ),
    "chinese": "我下个月第一次去成都，只有两天时间。请帮我安排一下行程，并推荐几种当地小吃。",
    "spanish": "Escribe un correo breve y amable a mi casero para avisarle de que la calefacción no funciona.",
}
FABLE_PROMPTS = {
    "fox": "Tell me a story about Mira the fox.",
    "heron": "Tell me a story about Zoë the heron.",
    "crab": "Tell me a story about Kenji the crab.",
    "mole": "Tell me a story about Tobin the mole.",
    "json": "Describe Émile the lynx as JSON.",
}
WARM_UP_TOKENS = 12
MOST_ROWS = 8  # of a timed verify pass
ROW_SAMPLES = 5
ROW_CONTEXT = 64  # tokens before it


class TimedReply(NamedTuple):
    reply: Completion
    seconds: float  # of the whole call


def run_bench(
    engine: Engine,
    prompts: Mapping[str, str] | Sequence[str] | None = None,
    *,
    max_tokens: int = 96,
    repeats: int = 1,
    progress: Callable[[int, int], object] = lambda done, total: None,
    **options: Any,
) -> dict[str, Any]:
    """Time each mode on each prompt. docs/CLI.md describes the result, which is what `dotspec bench --json` prints."""
    max_tokens = whole_number("max_tokens", max_tokens, 2)
    repeats = whole_number("repeats", repeats, 1)
    if "drafter" in options or options.get("draft_tokens") == 0:
        raise RequestError("A benchmark runs plain decoding and every drafter. Leave out drafter and draft_tokens=0.")
    if options.get("seed") is None:
        options["seed"] = 0  # sampled replies match only under one seed
    file = engine.model.weights.file
    name = file.text("general.name", file.path.stem)
    is_fable = prompts is None and name.startswith("fable")
    named = _named(FABLE_PROMPTS if is_fable else PROMPTS if prompts is None else prompts)
    drafters = available_drafters(engine.model, engine.draft_model)
    modes = ["plain", *drafters, "auto"] if len(drafters) > 1 else ["plain", *drafters]

    runs: dict[str, dict[str, list[TimedReply]]] = {mode: {key: [] for key in named} for mode in modes}
    turns = list(itertools.product(range(1 + repeats), named, modes))
    for done, (repeat, key, mode) in enumerate(turns):
        progress(done, len(turns) + 1)
        tokens = max_tokens if repeat else min(max_tokens, WARM_UP_TOKENS)  # the first turn compiles and records
        run = _run(engine, named[key], mode, options | {"max_tokens": tokens})
        if repeat:
            runs[mode][key].append(run)
    progress(len(turns), len(turns) + 1)
    rows = row_costs(engine.model, engine.tokenizer.prompt(" ".join(named.values())))
    progress(len(turns) + 1, len(turns) + 1)

    results = {mode: _describe(runs[mode], runs["plain"]) for mode in modes}
    tuning = engine.model.backend.tuning
    return {
        "model": name,
        "machine": {"cpu": cpu_name(), "isa": ISA.name, "threads": engine.model.backend.threads},
        "tuning": tuning._asdict() | {"one_row": tuning.one_row._asdict(), "more_rows": tuning.more_rows._asdict()},
        "options": options | {"max_tokens": max_tokens, "repeats": repeats},
        "note": "The prompts are fable's own questions, since it answers nothing else." if is_fable else None,
        "modes": results,
        "row_costs": rows,
        "matched": all(result["matched"] for result in results.values()),
    }


def _named(prompts: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    if isinstance(prompts, list | tuple):
        prompts = {str(number): prompt for number, prompt in enumerate(prompts, 1)}
    if not isinstance(prompts, Mapping) or not prompts:
        raise RequestError("The prompts must be a list of texts, or a mapping from names to texts, and not empty.")
    for key, prompt in prompts.items():
        if not isinstance(prompt, str) or not prompt.strip():
            raise RequestError(f"Prompt {key} must be text, and not empty.")
    return dict(prompts)


def _run(engine: Engine, prompt: str, mode: str, options: dict[str, Any]) -> TimedReply:
    options = options | ({"draft_tokens": 0} if mode == "plain" else {"drafter": mode})
    started = perf_counter()
    if "tokenizer.chat_template" in engine.model.weights.file.metadata:
        reply = engine.chat([{"role": "user", "content": prompt}], **options)
    else:
        reply = engine.generate(prompt, **options)
    return TimedReply(reply, perf_counter() - started)


def _describe(runs: dict[str, list[TimedReply]], plain: dict[str, list[TimedReply]]) -> dict[str, Any]:
    """One mode's figures over all prompts, and for each."""
    each = {key: _figures([runs[key]], [plain[key]]) for key in runs}
    return _figures(list(runs.values()), list(plain.values())) | {"prompts": each}


def _figures(runs: list[list[TimedReply]], plain: list[list[TimedReply]]) -> dict[str, Any]:
    """Both arguments hold each prompt's repeats."""

    def total(measure: Callable[[TimedReply], float], prompts: list[list[TimedReply]] = runs) -> float:
        return sum(statistics.median(map(measure, repeats)) for repeats in prompts)

    def speed(prompts: list[list[TimedReply]]) -> float | None:
        decoded = total(lambda run: len(run.reply.tokens) - 1, prompts)  # the first token comes from the prompt's pass
        return _ratio(decoded, total(lambda run: run.reply.stats.decode_seconds, prompts))

    stats = [run.reply.stats for repeats in runs for run in repeats]
    passes = sum(s.passes for s in stats)
    tokens = sum(len(run.reply.tokens) - 1 for each in runs for run in each)
    parts = {"draft": sum(s.draft_seconds for s in stats), "verify": sum(s.verify_seconds for s in stats)}
    parts["rest"] = sum(s.decode_seconds for s in stats) - sum(parts.values())
    prefilled = total(lambda run: run.reply.stats.prompt_tokens - run.reply.stats.cached_tokens)
    return {
        "tokens": round(total(lambda run: len(run.reply.tokens))),
        "prompt_speed": _ratio(prefilled, total(lambda run: run.reply.stats.prompt_seconds)),
        "decode_speed": speed(runs),
        "speedup": _ratio(speed(runs), speed(plain)),
        "whole_speedup": _ratio(total(lambda run: run.seconds, plain), total(lambda run: run.seconds)),
        "tokens_per_pass": _ratio(tokens, passes),
        "acceptance": _ratio(sum(s.accepted for s in stats), sum(s.drafted for s in stats)),
        "by_position": by_position(stats),
        "round_seconds": {part: _ratio(seconds, passes) for part, seconds in parts.items()},
        "matched": all(
            run.reply.tokens == expected[0].reply.tokens
            for repeats, expected in zip(runs, plain, strict=True)
            for run in repeats
        ),
    }


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def by_position(stats: list[Stats]) -> list[dict[str, int]]:
    """For the first draft of a round, the second and so on: how often it was made, and how often accepted."""
    drafted = [count for s in stats for count in s.drafted_per_round]
    accepted = [count for s in stats for count in s.accepted_per_round]
    return [
        {"drafted": sum(count > at for count in drafted), "accepted": sum(count > at for count in accepted)}
        for at in range(max(drafted, default=0))
    ]


def row_costs(model: Model, text: list[int]) -> list[dict[str, float]]:
    """The time of a verify pass of 1 to 8 rows. Its rows are real tokens, since equal ones would share experts."""
    most = min(MOST_ROWS, model.context - 1)
    tokens = list(itertools.islice(itertools.cycle(text), min(ROW_CONTEXT + most, model.context)))
    state = model.create_state()
    model.forward([Feed(state, tokens[:-most])])
    samples: dict[int, list[float]] = {rows: [] for rows in range(1, most + 1)}
    for _, rows in itertools.product(range(1 + ROW_SAMPLES), samples):
        started = perf_counter()
        model.logits(model.forward([Feed(state, tokens[-most:][:rows], drafts=rows)]))
        samples[rows].append(perf_counter() - started)
        state.commit(0)
    seconds = {rows: statistics.median(times[1:]) for rows, times in samples.items()}  # the first records the pass
    return [{"rows": rows, "seconds": time, "relative": time / seconds[1]} for rows, time in seconds.items()]


def cpu_name() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
