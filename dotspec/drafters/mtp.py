"""Self-speculation: the model's own MTP head guesses, from the trunk's hidden states.

The head takes a *pair*: a hidden state, and the token that it predicted. From that it predicts the token after.
Its cache holds a row for each pair. mtp_head.py has the network.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.drafters.short_list import ShortList, draft_scores
from dotspec.kv_cache import Layout
from dotspec.models import Model
from dotspec.mtp_head import Head, MtpState
from dotspec.options import Options


class HeadDrafter(Drafter["HeadState"]):
    source = "mtp"
    saved = True

    def __init__(self, head: Head) -> None:
        self.head = head

    def guess(self, states: list[HeadState], cursors: list[Cursor]) -> list[Proposal | None]:
        """Guess number `depth` of each draft. With h the trunk's last state, and d the token that it predicted:

        depth 0     (h, d)        gives y1, whose logits give guess 1
        depth 1     (y1, guess 1) gives y2, whose logits give guess 2, and so on
        """
        depth = cursors[0].depth  # the drafts of a batch grow in step
        runs = [cursor.text[-depth - 1 :] for cursor in cursors]  # d, then the guesses so far
        for state, run in zip(states, runs, strict=True):
            if state.tokens != run[:-1][: len(state.tokens)]:  # left by a draft that was never verified
                state.forget_guesses()

        # Usually one step. Where other drafters made the last guesses, the head first follows them.
        for step in range(min(len(state.tokens) for state in states), depth + 1):
            due = [i for i, state in enumerate(states) if len(state.tokens) == step]
            for i in due:
                states[i].tokens.append(runs[i][step])
            chained, scored = self.head.step(
                [states[i].cache for i in due],
                [states[i].hidden for i in due],
                [states[i].tokens for i in due],
                [cursors[i].target_state for i in due],
            )
            for i, y in zip(due, chained, strict=True):
                states[i].hidden.append(y)
        scores = draft_scores(self.head.output(depth), scored, [cursor.short_list for cursor in cursors])
        return [cursor.pick(own) for cursor, own in zip(cursors, scores, strict=True)]

    def catch_up(self, states: list[HeadState], tokens: list[list[int]], hidden: Sequence[np.ndarray] = ()) -> None:
        """Write the trunk's new states into the head's cache, each paired with the token that it *predicted*.

        This is the shift by one. The head still held h(a), and the trunk has now committed b and c, and picked d:

            committed  ...  a     b     c
            states          h(a)  h(b)  h(c)
            pairs           (h(a), b), (h(b), c)        h(c) is held in turn: (h(c), d) makes the next first guess
        """
        caches: list[MtpState] = []
        paired: list[list[np.ndarray]] = []
        following: list[list[int]] = []
        for state, text, new in zip(states, tokens, hidden, strict=True):
            state.forget_guesses()  # even the right ones, which were paired with the head's y and not the trunk's h
            *older, newest = state.hidden + list(new)
            state.hidden = [newest.copy()]
            if older:
                caches.append(state.cache)
                paired.append(older)
                following.append(text[-len(older) :])
        if caches:
            self.head.remember(caches, paired, following)

    def create_state(self, prompt: list[int], options: Options) -> HeadState:
        return HeadState(self.head, self.head.create_state())

    def create_short_list(self, target: Model, options: Options) -> ShortList | None:
        return ShortList.create(self.head.output(0), target, options)


@dataclass
class HeadState:
    head: Head
    cache: MtpState
    # This round's pairs are (hidden[i], tokens[i]). hidden[0] is the trunk's last state, and the others are the head's.
    hidden: list[np.ndarray] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)

    def forget_guesses(self) -> None:
        self.cache.forget_guesses()
        self.hidden = self.hidden[:1]
        self.tokens = []

    # The rest serves snapshots: see SavedState.

    can_rewind = False  # the trunk's earlier states are gone

    @property
    def layouts(self) -> list[Layout]:
        return [block.layout for block in self.cache.caches]

    def clear(self) -> None:
        self.restore(HeadState(self.head, self.head.create_state()), 0)

    def copy(self) -> HeadState:
        return HeadState(self.head, self.cache.copy(), self.hidden[:1])

    def restore(self, saved: HeadState, length: int) -> None:
        self.cache = saved.cache.copy()
        self.hidden = saved.hidden[:1]
        self.tokens = []

    def arrays(self) -> list[np.ndarray]:
        return [*self.hidden, *self.cache.arrays()]

    def parts(self) -> list[Any]:
        return [self.hidden, *(block.parts() for block in self.cache.caches)]

    def with_parts(self, parts: list[Any]) -> HeadState:
        blocks = [block.with_parts(own) for block, own in zip(self.cache.caches, parts[1:], strict=True)]
        return HeadState(self.head, MtpState(blocks), parts[0])
