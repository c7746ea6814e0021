"""What the engine hands back."""

from __future__ import annotations

import copy
import reprlib
from dataclasses import dataclass, field
from typing import Any

# Where guesses come from. A prediction counts as lookup.
SOURCES = ("mtp", "model", "lookup", "grammar", "custom")


@dataclass(repr=False)
class Stats:
    """Counts and times of one reply. docs/API.md explains each."""

    mode: str = "plain"  # or the main drafter, one of SOURCES
    reason: str = ""  # why that mode
    prompt_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_per_round: list[int] = field(default_factory=list)
    accepted_per_round: list[int] = field(default_factory=list)
    passes: int = 0  # of the trunk, after the prompt
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    accepted_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    thinking_tokens: int = 0  # of the reply's

    def __repr__(self) -> str:
        names = "mode", "prompt_tokens", "cached_tokens", "drafted", "accepted", "passes", "decode_seconds"
        return _short_repr(self, names)


@dataclass(frozen=True)
class Guess:
    """A draft that the trunk verified."""

    token: int
    source: str  # one of SOURCES
    draft_probability: float  # how sure the drafter was
    target_probability: float  # from the trunk's raw logits, after the guesses before this one
    accepted: bool
    reached: bool  # every guess before it in the round was accepted


@dataclass(frozen=True)
class Round:
    guesses: list[Guess]
    tokens: list[int]  # that it emitted
    stopped: str  # why there was no further guess
    seconds: float


@dataclass(frozen=True)
class CallDelta:
    """A piece of a tool call. The pieces of a whole call join to its arguments; a broken one is left in the text."""

    id: str
    name: str
    arguments: str
    state: str  # "open", or on a call's last piece "whole" or "broken"


@dataclass(frozen=True)
class TokenLogprob:
    """From the raw logits, before any bias, penalty or filter."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens with theirs, best first


@dataclass(repr=False)
class Completion:
    """A whole reply."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    tokens: list[int]  # the end token included
    finish_reason: str  # "stop", "length" or "tool_calls"
    logprobs: list[TokenLogprob] | None
    stats: Stats
    rounds: list[Round] | None = None  # with trace=True
    stop_string: str | None = None  # the one that ended the reply
    prompt_logprobs: list[TokenLogprob] | None = None  # for the prompt's tokens but the first
    parsed: Any = None  # under json_schema, the answer as an instance of the pydantic class, or as plain data

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, ready to append to the history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = copy.deepcopy(self.tool_calls)
        return message

    def __repr__(self) -> str:
        return _short_repr(self, ("text", "reasoning", "tool_calls", "finish_reason"))


@dataclass(repr=False)
class Chunk:
    """What one round added to a streamed reply. Only the last has `finish_reason`, `stats` and `tool_calls`."""

    text: str
    reasoning: str
    tokens: list[int]
    accepted: int = 0  # so many of the first tokens were drafts
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    stats: Stats | None = None
    round: Round | None = None  # with trace=True; the first token comes from the prompt's pass, and has none
    call_deltas: list[CallDelta] = field(default_factory=list)
    stop_string: str | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    completion: Completion | None = None  # on the last chunk: the whole reply, as it would come unstreamed

    def __repr__(self) -> str:
        return _short_repr(self, ("text", "reasoning", "call_deltas", "finish_reason"))


def _short_repr(result: object, names: tuple[str, ...]) -> str:
    """The first of the fields, and the others that are not empty, each cut short."""
    short = reprlib.Repr()
    short.maxstring = 80
    short.maxlevel = 3
    values = {name: getattr(result, name) for name in names if name == names[0] or getattr(result, name)}
    shown = (f"{name}={short.repr(round(v, 3) if isinstance(v, float) else v)}" for name, v in values.items())
    return f"{type(result).__name__}({', '.join(shown)})"
