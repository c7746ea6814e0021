"""One reply in the making: its tokens, and what the trunk and the drafters remember of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dotspec.decoders.log import ReplyLog
from dotspec.drafters.base import Drafter, SavedState
from dotspec.drafters.cursor import Cursor
from dotspec.drafters.draft import Draft
from dotspec.errors import ContextError, RequestError
from dotspec.kv_cache import State
from dotspec.models import Feed, Model
from dotspec.options import Depth, Options, most_drafts
from dotspec.results import Completion, TokenLogprob
from dotspec.rules import Rules
from dotspec.sampler import Sampler, token_logprob


class Sequence:
    """Between rounds the trunk has been fed every token but the newest: `state.length == len(tokens) - 1`.

    Only its own methods write its fields.
    """

    def __init__(
        self,
        model: Model,
        prompt: list[int],
        options: Options,
        rules: Rules,
        drafter_states: dict[Drafter, Any],
        reason: str = "",
    ) -> None:
        """The last of the drafters is the main one, and `reason` says why."""
        self.options = options
        self.tokens = list(prompt)  # the prompt, then the reply
        self.prompt_length = len(prompt)
        self.max_length = min(len(prompt) + options.max_tokens, model.context)

        self.state = model.create_state()  # the trunk's keys, values and recurrent state
        self.last_hidden = np.empty((0, model.dim), np.float32)  # of the last committed row

        self.sampler = Sampler(options, model.tokenizer.suppressed)
        self.mask, self.listener = rules
        self.end_tokens = model.tokenizer.end_tokens
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.finish_reason: str | None = None if options.max_tokens else "length"
        self.error: BaseException | None = None  # what ended this sequence, and only this one

        self.drafter_states = drafter_states
        self.drafter = next(reversed(self.drafter_states), None)
        self.short_list = self.drafter.create_short_list(model, options) if self.drafter else None
        self.log = ReplyLog(self.drafter.source if self.drafter else "plain", reason, len(prompt), options.trace)

    # The steps of a round, in order.

    def empty_draft(self, depth: Depth) -> Draft:
        """The trunk adds a token of its own after the last guess, so that one needs room too."""
        most = most_drafts(depth) if self.drafter else 0
        room = min(most, self.room - 1)
        cursor = Cursor(self.tokens, room, self.state, self.sampler, self.mask, self.short_list)
        is_first = len(self.tokens) == self.prompt_length + 1
        draft = Draft(cursor, self.drafter_states, self.ends_reply, depth == "auto", is_first)
        if not room:
            draft.stopped = "the reply has room for only one more token" if most else "drafting is off"
        return draft

    def feed(self, guesses: list[int]) -> Feed:
        """The rows to verify. Row 0 is the newest token, and the logits of row i judge guess i."""
        return Feed(self.state, [self.tokens[-1], *guesses], drafts=len(guesses))

    def accept(self, guesses: list[int], logits: np.ndarray) -> list[int]:
        """Emit the trunk's own pick from each row, for as long as the next row was fed that very token.

        No draft is ever emitted. A right guess only means that the next row's logits are the ones plain decoding
        would see.
        """
        tokens: list[int] = []
        for row, guess in zip(logits, [*guesses, None], strict=True):
            tokens.append(self.emit(row))
            if tokens[-1] != guess or self.finished:
                break
        return tokens

    def emit(self, logits: np.ndarray) -> int:
        """Pick the next token and add it to the reply. Every token comes through here."""
        token = self.sampler.pick(logits, self.tokens, self.mask.allowed() if self.mask else None)
        self.tokens.append(token)
        self.sampler.count(token)
        if self.mask:
            self.mask.advance(token)
        if self.logprobs is not None:
            self.logprobs.append(token_logprob(logits, token, self.options.logprobs or 0))
        if self.ends_reply(token) or self.listener.add(token) or self._is_complete_without_end_token():
            self._finish("stop")
        elif not self.room:
            self._finish("length")
        return token

    def commit(self, hidden: np.ndarray, logits: np.ndarray) -> None:
        """Keep the verified rows that emitted a token, which are given. Row 0 was never tentative."""
        self.state.commit(len(hidden) - 1)
        self.last_hidden = hidden[-1:]
        if self.short_list:
            self.short_list.observe(self.tokens[-len(logits) :], logits[-1])

    # Before the first round.

    def restore(self, state: State, last_hidden: np.ndarray, drafter_state: SavedState | None) -> None:
        """Start from a snapshot of the beginning of the prompt."""
        self.state = state
        self.last_hidden = last_hidden
        if drafter_state:
            self.drafter_state.restore(drafter_state, state.length)
        self.log.add_cached(state.length)

    def prefilled(self, hidden: np.ndarray) -> None:
        """The trunk has been fed more of the prompt, and gave these hidden states."""
        self.last_hidden = hidden[-1:].copy()

    def begin_reply(self, logits: np.ndarray) -> None:
        self.emit(logits)
        if self.short_list:
            self.short_list.observe(self.tokens, logits)

    # Where it stands.

    @property
    def committed(self) -> list[int]:
        return self.tokens[: self.state.length]

    @property
    def unfed(self) -> list[int]:
        return self.tokens[self.state.length :]

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.max_length - len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def drafter_state(self) -> Any:
        return self.drafter_states[self.drafter] if self.drafter else None

    @property
    def saved_state(self) -> SavedState | None:
        """The main drafter's state, if snapshots hold it."""
        return self.drafter_state if self.drafter and self.drafter.saved else None

    def ends_reply(self, token: int) -> bool:
        return token in self.end_tokens and not self.options.ignore_eos

    def completion(self) -> Completion:
        completion = self.listener.completion(
            self.tokens[self.prompt_length :], self.finish_reason or "", self.log.stats
        )
        completion.logprobs = self.logprobs
        completion.rounds = self.log.rounds
        return completion

    # Ending.

    def fail(self, error: BaseException) -> None:
        self.error = error

    def release(self) -> None:
        """Free the states. Prefilling the tokens again gives the same bits."""
        self.state.clear()
        if self.saved_state:
            self.saved_state.clear()

    def _is_complete_without_end_token(self) -> bool:
        return self.mask is not None and not self.end_tokens and self.mask.finished

    def _finish(self, reason: str) -> None:
        self.listener.finish(cut=reason == "length")
        self.finish_reason = reason


@contextlib.contextmanager
def failing_alone(*sequences: Sequence) -> Iterator[None]:
    """An error ends these sequences, and the rest of the batch goes on. Their callers get it raised again."""
    try:
        yield
    except BaseException as error:  # a caller's drafter may raise anything
        for sequence in sequences:
            sequence.fail(error)


def by_drafter(sequences: Iterable[Sequence]) -> dict[Drafter, list[Sequence]]:
    """Sequences with the same main drafter share its passes."""
    groups: dict[Drafter, list[Sequence]] = {}
    for sequence in sequences:
        if sequence.drafter and not sequence.error:
            groups.setdefault(sequence.drafter, []).append(sequence)
    return groups


def check_prompt_length(length: int, context: int, limit: int | None) -> None:
    if not length:
        raise RequestError("The prompt is empty.")
    if length >= context:
        raise ContextError(
            f"The prompt has {length:,} tokens, which leaves no room in the context of {context:,}. "
            "Shorten it, or load the model with a larger context."
        )
    if limit and length > limit:
        raise ContextError(f"The prompt has {length:,} tokens, and the limit is {limit:,}. Shorten it.")
