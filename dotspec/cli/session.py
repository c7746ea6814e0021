"""What the commands that run a model have in common: loading it in plain sight, and showing a reply as it comes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import dotspec
from dotspec.cli import flags, terminal
from dotspec.cli.trace import show_round
from dotspec.results import Chunk, Stats, TokenLogprob

if TYPE_CHECKING:
    from dotspec.engine import Engine

SEED = 0  # of `run` and `batch`, so that a command repeats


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


def show_reply(engine: Engine, chunks: Iterable[Chunk], seen: list[Chunk]) -> None:
    """Print a reply and then its figures. Its chunks go into `seen`, where they outlast a Ctrl-C."""
    answering = False
    try:
        for chunk in chunks:
            seen.append(chunk)
            terminal.write(chunk.reasoning, "dim italic", aside=True)
            if chunk.text and not answering:
                terminal.end_line()
                answering = True
            terminal.write(chunk.text)
            if chunk.round:
                show_round(engine, chunk.round)
    finally:
        terminal.end_line()
    for entry in (entry for chunk in seen for entry in (*(chunk.prompt_logprobs or ()), *(chunk.logprobs or ()))):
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


def explain_fallback(stats: Stats | None, options: dict[str, Any]) -> None:
    """Say why the engine chose its last resort, when the user left the choice to it."""
    if stats and stats.mode == "lookup" and options.get("drafter") != "lookup":
        terminal.note(f"Drafts came from the text itself. {stats.reason}.")


class Defaults:
    """Fills in what the flags leave out."""

    def __init__(self, engine: Engine, wanted: bool | None) -> None:
        self.engine = engine
        self.wanted = wanted
        self.announced: dict[str, Any] = {}

    def fill(self, prompt: Any, options: dict[str, Any], seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """`prompt` is a text or messages, and `seed` the one to use if nothing else gives one."""
        found = {} if self.wanted is False else self.engine.recommended
        taken = {name: value for name, value in found.items() if name not in options}
        if taken and not self.announced:
            self.announced = taken
            terminal.note(f"Using the model's settings: {', '.join(f'{k} {v}' for k, v in taken.items())}.")
        return prompt, flags.given(seed=seed) | taken | options
