"""One reply in the making: its tokens, its state in the target, and the rules that pick and end it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dotspec.chat import Reply, ReplyForm
from dotspec.constraints.constraint import constrain
from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor
from dotspec.drafters.planner import DEEPEST, Plan
from dotspec.drafters.short_list import ShortList
from dotspec.errors import ContextError, RequestError
from dotspec.models import Model
from dotspec.options import MAX_DEPTH, Depth, Options
from dotspec.results import Completion, Round, Stats, TokenLogprob
from dotspec.sampler import Sampler, token_logprob


class Pass(NamedTuple):
    """A sequence's part in a verify pass."""

    drafts: list[int]
    seconds: float


class Sequence:
    """Between rounds the trunk has read every token but the newest: `state.length == len(tokens) - 1`."""

    def __init__(
        self, model: Model, prompt: list[int], options: Options, form: ReplyForm, drafters: list[Drafter]
    ) -> None:
        """The last of the drafters is the main one."""
        _check_prompt(len(prompt), model.context, options.max_prompt_tokens)
        self.options, self.vocab_size, tokenizer = options, model.vocab_size, model.tokenizer
        self.tokens = list(prompt)  # the prompt, then the reply
        self.limit = min(len(prompt) + options.max_tokens, model.context)

        self.state = model.create_state()
        self.last_hidden = np.empty((0, model.dim), np.float32)  # the trunk's, at the last position that it kept
        self.untold: list[np.ndarray] = []  # its kept states that the drafters have not heard of

        self.sampler = Sampler(options, tokenizer.suppressed)
        self.constraint = constrain(tokenizer, model.vocab_size, form, options)
        self.end_tokens = tokenizer.end_tokens
        self.reply = Reply(tokenizer, self.constraint.form if self.constraint else form, options.stop)
        self.finish_reason: str | None = None if options.max_tokens else "length"
        self.error: BaseException | None = None  # what ended this sequence, and only this one

        self.drafter = drafters[-1] if drafters else None
        self.drafters: dict[Drafter, Any] = {drafter: drafter.create_state(prompt, options) for drafter in drafters}
        self.short_list: ShortList | None = None
        if self.drafter and (output := self.drafter.output) and options.draft_vocab != "full":
            size, cost = min(output.matrix.rows, model.vocab_size), output.matrix.size / model.pass_bytes
            self.short_list = ShortList(size, cost, sorted(self.end_tokens), output.favourites)

        self.stats = Stats(self.drafter.source if self.drafter else "plain", prompt_tokens=len(prompt))
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.rounds: list[Round] | None = [] if options.trace else None
        self.last_pass: Pass | None = None  # from `verify` until `commit`

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.limit - len(self.tokens)

    def emit(self, logits: np.ndarray) -> int:
        """Pick the next token from the target's logits and add it to the reply. Every token comes through here."""
        token = self.sampler.pick(logits, self.tokens, self.constraint.allowed() if self.constraint else None)
        if self.constraint:
            self.constraint.advance(token)
        self.tokens.append(token)
        if self.logprobs is not None:
            self.logprobs.append(token_logprob(logits, token, self.options.logprobs or 0))
        if self.ends_reply(token) or self.reply.add(token) or self._constraint_has_no_end_token():
            self._finish("stop")
        elif not self.room:
            self._finish("length")
        return token

    def ends_reply(self, token: int) -> bool:
        return token in self.end_tokens and not self.options.ignore_eos

    def keep(self, hidden: np.ndarray) -> None:
        """The trunk has kept more rows, and these are their hidden states."""
        self.last_hidden, self.last_pass = hidden[-1:].copy(), None
        self.untold.append(hidden)

    def take_untold(self) -> np.ndarray | None:
        untold, self.untold = self.untold, []
        return np.concatenate(untold) if untold and self.drafters and not self.error else None

    def plan(self, depth: Depth) -> Plan:
        """An empty draft. The target adds a token of its own after the last guess, so that one needs room too."""
        most = min(DEEPEST if depth == "auto" else depth, MAX_DEPTH) if self.drafters else 0
        room = min(most, self.room - 1)
        cursor = Cursor(self.tokens, room, self.state, self.sampler, self.constraint, self.short_list)
        plan = Plan(cursor, self.drafters, self.ends_reply, depth == "auto", is_first=not self.stats.drafted_per_round)
        if not room:
            plan.stopped = "the reply has room for only one more token" if most else "drafting is off"
        return plan

    def require_between_rounds(self) -> None:
        if self.finished:
            raise RequestError("This sequence has finished. Start a new one.")
        if self.last_pass or self.state.length != len(self.tokens) - 1:
            raise RequestError("This sequence is in the middle of a round. Accept and commit its verified draft first.")

    def raise_error(self) -> None:
        if self.error:
            raise self.error

    def _constraint_has_no_end_token(self) -> bool:
        return self.constraint is not None and not self.end_tokens and self.constraint.finished

    def _finish(self, reason: str) -> None:
        self.reply.finish(cut=reason == "length")
        self.stats.thinking_tokens = self.reply.thinking_tokens
        self.finish_reason = "tool_calls" if self.reply.tool_calls and reason == "stop" else reason

    def completion(self) -> Completion:
        reply, tokens = self.reply, self.tokens[self.stats.prompt_tokens :]
        reason = self.finish_reason or ""
        texts = reply.text, reply.reasoning, reply.tool_calls
        return Completion(*texts, tokens, reason, self.logprobs, self.stats, self.rounds, reply.stop_string)


@contextlib.contextmanager
def failing_alone(*sequences: Sequence) -> Iterator[None]:
    """An error ends these sequences, and the rest of the batch goes on. Their callers get it raised again."""
    try:
        yield
    except BaseException as error:  # a caller's drafter may raise anything
        for sequence in sequences:
            sequence.error = error


def _check_prompt(length: int, context: int, limit: int | None) -> None:
    if not length:
        raise RequestError("The prompt is empty.")
    if length >= context:
        raise ContextError(
            f"The prompt has {length:,} tokens, which leaves no room in the context of {context:,}. "
            "Shorten it, or load the model with a larger context."
        )
    if limit and length > limit:
        raise ContextError(f"The prompt has {length:,} tokens, and the limit is {limit:,}. Shorten it.")
