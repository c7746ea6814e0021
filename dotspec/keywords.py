"""The keywords of the engine's calls, for editors and type checkers. None always means the default."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from dotspec.options import Depth, Proposer

Messages = Sequence[Mapping[str, Any]]
Tool = Mapping[str, Any] | Callable[..., Any]


class PromptOptions(TypedDict, total=False):
    max_prompt_tokens: int | None
    """Refuse a longer prompt."""
    prompt_progress: Callable[[int, int], object] | None
    """Called with (done, total) tokens during the prefill, on the engine's thread."""
    cache_salt: str | None
    """Only requests with the same salt share prefixes."""
    cache_reuse: Literal["token", "block"] | None
    """With "block", prefixes are reused only up to the ends of earlier messages and multiples of 128 tokens."""


class GenerateOptions(PromptOptions, total=False):
    max_tokens: int | None
    """The most tokens in the reply: 8,192 by default."""
    temperature: float | None
    """0, the default, is greedy."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    """One seed gives one text, whatever the drafter, batch or threads. Random by default."""
    repeat_penalty: float | None
    repeat_last_n: int | None
    """The window of `repeat_penalty`, prompt included: 64 by default, and -1 for all."""
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """By token id. Minus infinity bans a token."""
    stop: str | Sequence[str] | None
    """Strings that end the reply, and are left out of it."""
    ignore_eos: bool | None
    logprobs: int | None
    """Return each token's log-probability, with so many alternatives."""
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | str | type | None
    """A schema or a pydantic class that the answer must fit. `Completion.parsed` then holds the answer."""
    regex: str | None
    grammar: str | None
    """GBNF or Lark."""
    draft_tokens: Depth | None
    """Drafts in a round: "auto" by default, and 0 for plain decoding. Drafts never change a token."""
    drafter: Literal["auto", "model", "mtp", "lookup"] | Proposer | None
    draft_vocab: Literal["auto", "full"] | None
    prediction: str | None
    """Text that the reply will probably resemble. It only feeds drafts."""
    catchup: Literal["fused", "separate"] | None
    trace: bool | None
    """Keep a `Round` for each round."""


class ChatKeywords(TypedDict, total=False):
    thinking: bool | None
    """Switch thinking on or off."""
    thinking_budget: int | None
    """The most tokens of thinking."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    tools: Sequence[Tool] | None
    """Typed Python functions, or definitions in OpenAI's shape."""
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None
    """Go on from the last message, which is the assistant's."""
    add_generation_prompt: bool | None
    parse_special: bool | None
    """Read control tokens in the messages' text."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Further variables for the template."""


class ChatOptions(GenerateOptions, ChatKeywords, total=False):
    """All that `chat` takes."""


class ScoreOptions(PromptOptions, ChatKeywords, total=False):
    """All that `score` takes."""
