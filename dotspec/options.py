"""The options of one request, checked once, so that nothing later has to."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from dotspec.errors import RequestError

Depth = int | Literal["auto"]
DRAFTERS = ("model", "mtp", "lookup")  # "auto" makes the first that is loaded its main one
MAX_DEPTH = 255  # a verify pass is no longer than a chunk of a prompt
AUTO_DEPTH = 12  # the most drafts in a round under "auto"


class Proposer(Protocol):
    """A caller's own drafter.

    It may also have `observe(tokens, hidden)`, which is called with each run of tokens that the trunk has
    committed, the prompt first, and with their hidden states as `engine.hidden` would give them.
    """

    def propose(self, tokens: list[int], k: int) -> list[int]:
        """Up to k guesses at what follows `tokens`, which is the prompt and the reply so far."""


@dataclasses.dataclass(frozen=True)
class Options:
    """docs/API.md says what each one means."""

    max_tokens: int = 8192
    max_prompt_tokens: int | None = None
    draft_tokens: Depth = "auto"
    drafter: str | Proposer = "auto"
    draft_vocab: str = "auto"
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    json_schema: Any = None
    regex: str | None = None
    grammar: str | None = None
    prediction: str | None = None
    catchup: str = "fused"
    trace: bool = False
    prompt_logprobs: int | None = None
    prompt_progress: Callable[[int, int], object] | None = None
    cache_salt: str | None = None
    cache_reuse: str = "token"

    @classmethod
    def parse(cls, given: Mapping[str, Any], vocab_size: int) -> Options:
        """Checked options. None stands for the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - names:
            near = difflib.get_close_matches(name, names, 1)
            advice = f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(names)}."
            raise RequestError(f"Unknown option {name!r}. {advice}")
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & _RANGES.keys():
            if not (name == "draft_tokens" and isinstance(values[name], str) and values[name] == "auto"):
                values[name] = _number(name, values[name], *_RANGES[name])
        if "stop" in values:
            values["stop"] = _stops(values["stop"])
        if "logit_bias" in values:
            values["logit_bias"] = _biases(values["logit_bias"], vocab_size)
        options = cls(**values)
        if not callable(getattr(options.drafter, "propose", None)):
            _choice("drafter", options.drafter, ("auto", *DRAFTERS), ", or an object with propose(tokens, k)")
        _choice("draft_vocab", options.draft_vocab, ("auto", "full"))
        _choice("catchup", options.catchup, ("fused", "separate"))
        _choice("cache_reuse", options.cache_reuse, ("token", "block"))
        for name in ("ignore_eos", "trace"):
            if not isinstance(getattr(options, name), bool):
                raise _refusal(name, getattr(options, name), "True or False")
        for name in ("prediction", "cache_salt"):
            if not isinstance(getattr(options, name), str | None):
                raise _refusal(name, getattr(options, name), "text")
        if not (options.prompt_progress is None or callable(options.prompt_progress)):
            raise _refusal("prompt_progress", options.prompt_progress, "a function of (done, total)")
        return options

    @property
    def constraints(self) -> dict[str, Any]:
        given = {"json_schema": self.json_schema, "regex": self.regex, "grammar": self.grammar}
        return {name: value for name, value in given.items() if value is not None}


_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "max_prompt_tokens": (int, 1, math.inf),
    "draft_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -math.inf, math.inf),
    "repeat_penalty": (float, 1e-6, 1e6),
    "repeat_last_n": (int, -1, math.inf),
    "presence_penalty": (float, -1e6, 1e6),
    "frequency_penalty": (float, -1e6, 1e6),
    "logprobs": (int, 0, math.inf),
    "prompt_logprobs": (int, 0, math.inf),
}
_RECOMMENDED = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "penalty_presence": "presence_penalty",
    "penalty_frequency": "frequency_penalty",
    "seed": "seed",
    "max_tokens": "max_tokens",
    "stop": "stop",
}


def most_drafts(depth: Depth) -> int:
    return AUTO_DEPTH if depth == "auto" else min(depth, MAX_DEPTH)


def recommended(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A file's `general.sampling.*` values as options. One that is out of range is left out."""
    options = {}
    for key, name in _RECOMMENDED.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = float(f"{value:.6g}")  # the file holds float32s, in which 0.95 is 0.949999988
        with contextlib.suppress(RequestError):
            options[name] = list(_stops(value)) if name == "stop" else _number(name, value, *_RANGES[name])
    return options


def _refusal(name: str, value: Any, expected: str) -> RequestError:
    return RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    allowed: Any = numbers.Integral if kind is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, allowed) or not low <= value <= high:
        limits = f" from {low:g} to {high:g}" if high < math.inf else f", {low:g} or more" if low > -math.inf else ""
        noun = "a number" if kind is float else '"auto" or an integer' if name == "draft_tokens" else "an integer"
        raise _refusal(name, value, noun + limits)
    return kind(value)


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    return _number(name, value, int, low, high)


def _choice(name: str, value: Any, choices: Sequence[str], otherwise: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise _refusal(name, value, f"one of {', '.join(map(repr, choices))}{otherwise}")


def _stops(given: Any) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
        raise _refusal("stop", given, "a string or a list of strings, none of them empty")
    return tuple(stops)


def _biases(given: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise _refusal("logit_bias", given, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # as JSON has them
        token = whole_number("A token id in logit_bias", token, 0, vocab_size - 1)
        bans = isinstance(bias, int | float) and bias < -1e30  # perhaps too low for a float32, or any float
        biases[token] = -math.inf if bans else _number(f"logit_bias[{token}]", bias, float, -math.inf, 1e30)
    return biases
