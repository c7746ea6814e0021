"""A second, smaller model with the same tokenizer guesses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.drafters.short_list import ShortList, draft_scores
from dotspec.kv_cache import Layout, State
from dotspec.models import CHUNK, Feed, Model
from dotspec.options import Options

MOST_BEHIND = 16  # tokens that may pile up while the model is not asked, to be fed in one pass


@dataclass
class ModelState:
    cache: State
    tentative: list[int] = field(default_factory=list)  # the tokens of the cache's tentative rows

    def settle(self, text: list[int]) -> None:
        """Keep the tentative rows that `text` bears out."""
        agreed = [a == b for a, b in zip(self.tentative, text[self.cache.length :], strict=False)]
        self.cache.commit([*agreed, False].index(False))
        self.tentative = []

    @property
    def can_rewind(self) -> bool:
        return self.cache.can_rewind

    @property
    def layouts(self) -> list[Layout]:
        return [self.cache.layout]

    def clear(self) -> None:
        self.cache.clear()
        self.tentative = []

    def copy(self) -> ModelState:
        return ModelState(self.cache.copy(self.cache.length))

    def restore(self, saved: ModelState, length: int) -> None:
        self.cache = saved.cache.copy(min(length, saved.cache.length))

    def arrays(self) -> list[np.ndarray]:
        return self.cache.arrays()

    def parts(self) -> list[Any]:
        return self.cache.parts()

    def with_parts(self, parts: list[Any]) -> ModelState:
        return ModelState(self.cache.with_parts(parts))


class ModelDrafter(Drafter[ModelState]):
    source = "model"
    saved = True

    def __init__(self, model: Model, target: Model) -> None:
        target.tokenizer.check_drafter(model.tokenizer)
        self.model = model
        self.target_vocab_size = target.vocab_size

    def create_state(self, prompt: list[int], options: Options) -> ModelState:
        return ModelState(self.model.create_state())

    def create_short_list(self, target: Model, options: Options) -> ShortList | None:
        return ShortList.create(self.model.output, target, options)

    def catch_up(self, states: list[ModelState], tokens: list[list[int]], hidden: Sequence[np.ndarray] = ()) -> None:
        """A few missing tokens wait, and share the pass of the next guess."""
        for state, text in zip(states, tokens, strict=True):
            state.settle(text)
            if len(text) - state.cache.length > MOST_BEHIND:
                self.prefill(state, text)

    def prefill(self, state: ModelState, text: list[int]) -> None:
        while unfed := text[state.cache.length : min(state.cache.length + CHUNK, self.model.context)]:
            self.model.forward([Feed(state.cache, self._known(unfed))])

    def guess(self, states: list[ModelState], cursors: list[Cursor]) -> list[Proposal | None]:
        fitting = [i for i, cursor in enumerate(cursors) if len(cursor.text) <= self.model.context]
        proposals: list[Proposal | None] = [None] * len(cursors)
        if fitting:
            feeds = [self._feed(states[i], cursors[i]) for i in fitting]
            hidden = self.model.forward(feeds)[np.cumsum([len(feed.tokens) for feed in feeds]) - 1]
            scores = draft_scores(self.model.output, hidden, [cursors[i].short_list for i in fitting])
            for i, (ids, logits) in zip(fitting, scores, strict=True):
                proposals[i] = cursors[i].pick((ids, logits[: self.target_vocab_size]))
        return proposals

    def _feed(self, state: ModelState, cursor: Cursor) -> Feed:
        """All that the model has not seen. The trunk's newest token is tentative too, so drafting can be repeated."""
        wanted = cursor.text[state.cache.length :]
        if state.tentative != wanted[:-1][: len(state.tentative)]:
            state.settle([])
        unseen = wanted[len(state.tentative) :]
        tentative = unseen[-cursor.depth - 1 :]
        state.tentative += tentative
        return Feed(state.cache, self._known(unseen), drafts=len(tentative))

    def _known(self, tokens: list[int]) -> list[int]:
        """The target may pick a padding token that the drafter has no row for. Any stand-in will do."""
        return [min(token, self.model.vocab_size - 1) for token in tokens]
