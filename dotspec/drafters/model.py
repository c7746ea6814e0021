"""A second, smaller model guesses. This one shares the target's vocabulary; foreign.py has the other kind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.drafters.short_list import ShortList, draft_scores
from dotspec.kv_cache import Layout, State
from dotspec.models import CHUNK, Feed, Model
from dotspec.nn.output import Scores
from dotspec.options import Options

MOST_BEHIND = 16  # tokens that may pile up while the model is not asked, to be fed in one pass
SINKS = 4  # the first tokens, which a window keeps because attention leans on them


class OwnText(NamedTuple):
    """A text in the draft model's tokens."""

    tokens: list[int]
    certain: int  # so many of the first may be committed


@dataclass
class ModelState:
    """A cache of some text in the draft model's tokens. It is checked against the real text at each use."""

    cache: State
    prompt: list[int] = field(default_factory=list)  # in the draft model's tokens
    prompt_length: int = 0  # in the target's
    tokens: list[int] = field(default_factory=list)  # of the cache's rows: the committed, then the tentative

    def settle(self, text: list[int], certain: int) -> None:
        """Keep the rows that `text` bears out, up to its first `certain` tokens, and commit them."""
        kept = min(_common_length(self.tokens, text), certain)
        if kept >= self.cache.length:
            self.cache.commit(kept - self.cache.length)
        elif self.cache.can_rewind:
            self.cache = self.cache.copy(kept)
        else:
            self.cache.clear()
        del self.tokens[self.cache.length :]

    # The rest serves snapshots: see SavedState.

    can_rewind = True  # at worst it starts again

    @property
    def layouts(self) -> list[Layout]:
        return [self.cache.layout]

    def clear(self) -> None:
        self.cache.clear()
        self.tokens = []

    def copy(self) -> ModelState:
        return ModelState(self.cache.copy(self.cache.length), tokens=self.tokens[: self.cache.length])

    def restore(self, saved: ModelState, length: int) -> None:
        # No more than the trunk's share of the prompt, or its time would tell how far two texts agree.
        share = len(self.prompt) * length // self.prompt_length
        self.tokens = saved.tokens[:share] if saved.cache.can_rewind else list(saved.tokens)
        self.cache = saved.cache.copy(len(self.tokens))

    def arrays(self) -> list[np.ndarray]:
        return self.cache.arrays()

    def parts(self) -> list[Any]:
        return [self.cache.parts(), self.tokens]

    def with_parts(self, parts: list[Any]) -> ModelState:
        return ModelState(self.cache.with_parts(parts[0]), tokens=parts[1])


S = TypeVar("S", bound=ModelState)


class ModelDrafter(Drafter[S]):
    source = "model"
    saved = True

    def __init__(self, model: Model, target: Model) -> None:
        self.model = model
        self.target_vocab_size = target.vocab_size

    def create_state(self, prompt: list[int], options: Options) -> Any:
        return ModelState(self.model.create_state(), prompt, len(prompt))

    def create_short_list(self, target: Model, options: Options) -> ShortList | None:
        return ShortList.create(self.model.output, target, options)

    def guess(self, states: list[S], cursors: list[Cursor]) -> list[Proposal | None]:
        texts = [self.own_text(state, cursor.text, cursor.depth) for state, cursor in zip(states, cursors, strict=True)]
        scores = self.step(states, texts, [cursor.short_list for cursor in cursors])
        return [
            cursor.pick((own[0], own[1][: self.target_vocab_size])) if own else None
            for cursor, own in zip(cursors, scores, strict=True)
        ]

    def catch_up(self, states: list[S], tokens: list[list[int]], hidden: Sequence[np.ndarray] = ()) -> None:
        """Accepted guesses keep their rows. A few missing tokens wait, and share the pass of the next guess."""
        for state, committed in zip(states, tokens, strict=True):
            if len(committed) < state.prompt_length:  # keep pace with the target's prefill
                text, certain = self._window(OwnText(state.prompt, len(state.prompt)))
                done = certain * len(committed) // state.prompt_length
                certain = max(done, min(_common_length(state.tokens, text), certain - 1))
            else:
                text, certain = self._window(self.own_text(state, committed))
            state.settle(text, certain)
            if certain - state.cache.length > MOST_BEHIND:
                self.prefill(state, text[:certain])

    def own_text(self, state: S, text: list[int], guesses: int = 0) -> OwnText:
        """The target's text, which ends in so many guesses, for the draft model."""
        return OwnText(text, len(text) - guesses)

    def prefill(self, state: ModelState, text: list[int]) -> None:
        while unfed := text[len(state.tokens) : len(state.tokens) + CHUNK]:
            self.model.forward([self._feed(state, unfed, 0)])

    def step(self, states: list[S], texts: list[OwnText], lists: list[ShortList | None]) -> list[Scores | None]:
        """One pass, for the scores of what follows each text. The tokens past its certain ones stay tentative."""
        feeds: dict[int, Feed] = {}
        for i, (state, whole) in enumerate(zip(states, texts, strict=True)):
            text, certain = self._window(whole)
            if not 0 < len(text) <= self.model.context:
                continue
            certain = min(certain, len(text) - 1)  # so that the same guess can be made again
            extends = len(state.tokens) < len(text) and state.tokens == text[: len(state.tokens)]
            if not extends or len(state.tokens) < certain:
                state.settle(text, certain)
            if certain - len(state.tokens) > MOST_BEHIND:
                self.prefill(state, text[:certain])
            unfed = text[len(state.tokens) :]
            feeds[i] = self._feed(state, unfed, min(len(unfed), len(text) - certain))
        if not feeds:
            return [None] * len(states)
        last_rows = np.cumsum([len(feed.tokens) for feed in feeds.values()]) - 1
        hidden = self.model.forward(list(feeds.values()))[last_rows]
        scores = dict(zip(feeds, draft_scores(self.model.output, hidden, [lists[i] for i in feeds]), strict=True))
        return [scores.get(i) for i in range(len(states))]

    def _window(self, whole: OwnText) -> OwnText:
        """What the model sees of a text that has outgrown its context. The window moves by half of that at a time."""
        text, certain = whole
        hop = max(1, self.model.context // 2)
        dropped = max(0, math.ceil((certain + 1 - self.model.context) / hop)) * hop
        if not dropped:
            return whole
        sinks = min(SINKS, hop - 1)
        return OwnText(text[:sinks] + text[sinks + dropped :], certain - dropped)

    def _feed(self, state: ModelState, tokens: list[int], tentative: int) -> Feed:
        state.tokens += tokens
        # The target may pick a padding token that the drafter has no row for. Any stand-in will do.
        return Feed(state.cache, [min(token, self.model.vocab_size - 1) for token in tokens], tentative)


def _common_length(a: list[int], b: list[int]) -> int:
    """Two texts nearly always part near their ends, so the rest is compared at once."""
    end = min(len(a), len(b))
    start = max(0, end - 2 * MOST_BEHIND)
    start = start if a[:start] == b[:start] else 0
    return next((i for i in range(start, end) if a[i] != b[i]), end)
