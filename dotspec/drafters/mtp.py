"""Self-speculation: the model's own MTP head guesses, from the trunk's hidden states."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotspec.drafters.base import MOST_BEHIND, Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.drafters.short_list import draft_scores
from dotspec.kv_cache import Layout
from dotspec.mtp_head import Head, MtpState
from dotspec.options import Options


@dataclass
class HeadState:
    memory: MtpState
    waiting: list[np.ndarray] = field(default_factory=list)  # the trunk's latest states, not yet in `memory`
    # This round's steps: each paired chain[i] with fed[i], and gave chain[i + 1].
    chain: list[np.ndarray] = field(default_factory=list)
    fed: list[int] = field(default_factory=list)
    can_rewind = False  # the trunk's earlier states are gone

    @property
    def layouts(self) -> list[Layout]:
        return [cache.layout for cache in self.memory.caches]

    def forget_guesses(self) -> None:
        self.memory.forget_guesses()
        self.chain, self.fed = self.waiting[-1:], []

    def copy(self, length: int) -> HeadState:
        return HeadState(self.memory.copy(), [row.copy() for row in self.waiting])

    def arrays(self) -> list[np.ndarray]:
        return [*self.waiting, *self.memory.arrays()]

    def parts(self) -> list[Any]:
        return [np.array(self.waiting), *(cache.parts() for cache in self.memory.caches)]

    def with_parts(self, parts: list[Any]) -> HeadState:
        caches = [cache.with_parts(own) for cache, own in zip(self.memory.caches, parts[1:], strict=True)]
        return HeadState(MtpState(caches), list(parts[0]))


class HeadDrafter(Drafter[HeadState]):
    source, saved = "mtp", True

    def __init__(self, head: Head) -> None:
        self.head, self.output = head, head.output(0)

    def create_state(self, prompt: list[int], options: Options) -> HeadState:
        return HeadState(self.head.create_state())

    def observe(self, state: HeadState, hidden: np.ndarray) -> None:
        state.waiting.extend(hidden)

    def catch_up(self, state: HeadState, kept: list[int]) -> None:
        state.forget_guesses()  # even the right ones, which were paired with the head's y and not the trunk's state
        if len(state.waiting) > MOST_BEHIND:
            self.refresh([state], [kept])

    def refresh(self, states: list[HeadState], kept: list[list[int]]) -> None:
        """Move the waiting states into the head's memory, each paired with the token that it *predicted*.

        This is the shift by one. With a, b and c waiting, and the trunk yet to read its pick d:

            kept      ...  a     b     c
            waiting        h(a)  h(b)  h(c)
            pairs          (h(a), b), (h(b), c)         h(c) waits on: (h(c), d) makes the first guess
        """
        behind = [(state, text) for state, text in zip(states, kept, strict=True) if len(state.waiting) > 1]
        if behind:
            hidden = [state.waiting[:-1] for state, _ in behind]
            following = [text[len(text) - len(state.waiting) + 1 :] for state, text in behind]
            self.head.remember([state.memory for state, _ in behind], hidden, following)
        for state, _ in behind:
            state.waiting = state.waiting[-1:]

    def guess(self, states: list[HeadState], cursors: list[Cursor]) -> list[Proposal | None]:
        depth = cursors[0].depth  # drafts of one batch grow in step
        chains = [cursor.text[-depth - 1 :] for cursor in cursors]  # the trunk's newest token, then the guesses
        for state, tokens in zip(states, chains, strict=True):
            if not state.fed or state.fed != tokens[:-1][: len(state.fed)]:
                state.forget_guesses()
        self.refresh(states, [cursor.text[: -depth - 1] for cursor in cursors])

        # Usually one step. Where other drafters made the last guesses, the head first follows them.
        for step in range(min(len(state.fed) for state in states), depth + 1):
            due = [i for i, state in enumerate(states) if len(state.fed) == step]
            for i in due:
                states[i].fed.append(chains[i][step])
            chained, scored = self.head.step(
                [states[i].memory for i in due],
                [states[i].chain for i in due],
                [states[i].fed for i in due],
                [cursors[i].target for i in due],
            )
            for i, y in zip(due, chained, strict=True):
                states[i].chain.append(y)
        scores = draft_scores(self.head.output(depth), scored, [cursor.short_list for cursor in cursors])
        return [cursor.pick(own) for cursor, own in zip(cursors, scores, strict=True)]
