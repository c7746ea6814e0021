"""What the engine hands back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# Where guesses come from. A prediction counts as lookup.
SOURCES = ("mtp", "model", "lookup", "grammar", "custom")


@dataclass
class Stats:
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


@dataclass(frozen=True)
class Guess:
    """A draft that the trunk verified."""

    token: int
    source: str  # one of SOURCES
    draft_probability: float  # how sure the drafter was
    target_probability: float  # from the trunk's raw logits, after the guesses before this one
    accepted: bool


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


@dataclass
class Completion:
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


@dataclass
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
