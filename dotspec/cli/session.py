"""What the commands that run a model have in common: loading it in plain sight, and showing a reply as it comes."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import dotspec
from dotspec.cli import flags, terminal
from dotspec.cli.trace import show_round
from dotspec.results import Chunk, Completion, Stats, TokenLogprob

if TYPE_CHECKING:
    from dotspec.engine import Engine

SEED = 0  # of `run` and `batch`, so that a command repeats
PREFILL_QUIET_SECONDS = 1


def load(model: str, **arguments: Any) -> Engine:
    from dotspec.kernels import compiler, tuner

    compiled: list[str] = []

    def announce(kernel: str) -> None:
        if not compiled:
            terminal.note("Compiling kernels for this CPU. They are cached, so later runs start at once.")
        compiled.append(kernel)
        terminal.note(f"  compiling {kernel}")

    compiler.on_compile = announce
    tuner.on_tune = lambda: terminal.note("Timing ways to read memory on this machine. The best is kept.")
    with terminal.progress(f"Loading {os.path.basename(model)}") as progress:
        return dotspec.load(model, progress=progress, **arguments)


def complete(engine: Engine, prompt: Any, options: dict[str, Any]) -> Completion:
    """`prompt` is a raw text or messages."""
    return engine.generate(prompt, **options) if isinstance(prompt, str) else engine.chat(prompt, **options)


def show_reply(engine: Engine, prompt: Any, options: dict[str, Any], seen: list[Chunk]) -> None:
    """Print a reply and then its figures. Its chunks go into `seen`, where they outlast a Ctrl-C."""
    with showing_prefill(options) as options:
        chunks = engine.stream(prompt, **options)
        first = next(chunks)
    answering = False
    try:
        for chunk in itertools.chain([first], chunks):
            seen.append(chunk)
            terminal.write(chunk.reasoning, "dim italic", aside=True)
            if chunk.text and not answering:
                terminal.end_line()
                answering = True
            terminal.write(chunk.text)
            if chunk.round:
                show_round(engine, chunk.round)
    finally:
        chunks.close()
        terminal.end_line()
    for chunk in seen:
        for entry in (*(chunk.prompt_logprobs or ()), *(chunk.logprobs or ())):
            terminal.note(_logprob_line(engine, entry))
    if stats := seen[-1].stats:
        terminal.note(summary(stats, sum(len(chunk.tokens) for chunk in seen), seen[-1].finish_reason))


def _logprob_line(engine: Engine, entry: TokenLogprob) -> str:
    pairs = [(entry.token, entry.logprob), *entry.top]
    own, *top = (f"{engine.tokenizer.piece(token).decode(errors='replace')!r} {value:.3f}" for token, value in pairs)
    return f"{own:<28}{', '.join(top)}".rstrip()


def summary(stats: Stats, tokens: int, finish_reason: str | None) -> str:
    """One line of speed and acceptance."""
    reply = f"{tokens} token{'s' * (tokens != 1)}"
    if stats.passes:
        reply += f" at {(tokens - 1) / stats.decode_seconds:.1f}/s"  # the first comes from the prompt's pass
    if finish_reason == "length":
        reply += ", cut at the limit"
    drafts = f"{stats.mode}: no drafts"
    if stats.drafted:
        drafts = f"{stats.mode}: {stats.accepted}/{stats.drafted} accepted ({stats.accepted / stats.drafted:.0%})"
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    prompt = f"prompt {stats.prompt_tokens}{cached} in {stats.prompt_seconds:.2f} s"
    return f"[{reply} | {'plain' if stats.mode == 'plain' else drafts} | {prompt}]"


class Defaults:
    """Fills in what the flags leave out, from the model's own settings, and says so once."""

    def __init__(self, engine: Engine, wanted: bool | None) -> None:
        self.engine = engine
        self.wanted = wanted is not False
        self.announced = False

    def fill(self, prompt: Any, options: dict[str, Any], seed: int | None = None) -> dict[str, Any]:
        """`prompt` is a raw text or messages, and `seed` the one to use if nothing else gives one."""
        own = dict(self.engine.default_options(None if isinstance(prompt, str) else prompt, **options))
        stops = own.pop("stop", [])  # they end the model's turn, so they always apply
        taken = {name: value for name, value in own.items() if self.wanted and name not in options}
        if taken and options.get("temperature") != 0 and not self.announced:
            self.announced = True
            terminal.note(f"Using the model's settings: {', '.join(f'{k} {v}' for k, v in taken.items())}.")
        filled = flags.given(seed=seed) | taken | options
        if stops and isinstance(given := options.get("stop", []), str | list):
            filled["stop"] = [*stops, given] if isinstance(given, str) else stops + given
        return filled


@contextlib.contextmanager
def showing_prefill(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The options of a request whose prefill shows its progress, once it has taken a while."""
    with terminal.progress("Prefilling the prompt", delay=PREFILL_QUIET_SECONDS) as progress:
        progress(0, 1)
        yield options | {"prompt_progress": progress}
