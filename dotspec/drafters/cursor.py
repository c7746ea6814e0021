"""Where a draft has got to: the text with this round's guesses, and the rules that the target will pick by."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dotspec.constraints.constraint import Constraint
from dotspec.drafters.short_list import ShortList
from dotspec.errors import RequestError
from dotspec.kv_cache import State
from dotspec.nn.output import Scores
from dotspec.sampler import Sampler

# A drafter is less sure than its target, so shared noise would often push it off the target's favourite. At
# temperature 1, factors 1, 2 and infinity agree 73, 89 and 90% of the time on fable, and 65, 66 and 60% on SmolLM2.
SHARPEN = 2.0


class Proposal(NamedTuple):
    token: int
    confidence: float  # from 0 to 1, by the drafter's own lights


class Cursor:
    """Drafters only read it. The planner moves it on."""

    def __init__(
        self,
        text: list[int],
        room: int,
        target: State,
        sampler: Sampler,
        constraint: Constraint | None,
        short_list: ShortList | None,
    ) -> None:
        self.text = list(text)  # the prompt, the reply so far, then the guesses
        self.depth = 0  # how many of those are guesses
        self.room = room  # for how many more
        self.target, self.short_list = target, short_list
        self._sampler = sampler
        self._constraint = constraint.fork() if constraint and room else None
        self._mask: list[np.ndarray | None] = []  # for the next token, once it is known

    def advance(self, token: int) -> None:
        self.text.append(token)
        self.depth, self.room, self._mask = self.depth + 1, self.room - 1, []
        if self._constraint:
            try:
                self._constraint.advance(token)
            except RequestError:
                self._give_up_constraint()

    def pick(self, scores: Scores) -> Proposal | None:
        """Pick from a drafter's logits as the target would: same bias, penalties, constraint, filters and noise."""
        (ids, logits), temperature = scores, self._sampler.options.temperature
        logits = self._sampler.adjust(logits, ids, self.text, self._allowed())
        index = best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            return None
        if temperature:
            index = self._sampler.draw(logits, ids, best, len(self.text), temperature / SHARPEN)
        confidence = math.exp(logits[index] - logits[best]) / np.exp(logits - logits[best]).sum()
        return Proposal(index if ids is None else int(ids[index]), float(confidence))

    def offer(self, token: int, confidence: float) -> Proposal | None:
        """A guess that was made without logits, unless the constraint forbids it."""
        allowed = self._allowed()
        return Proposal(token, confidence) if allowed is None or allowed[token] else None

    def forced(self) -> list[int]:
        """The tokens that the constraint leaves no choice about."""
        return self._constraint.forced() if self._constraint else []

    def _allowed(self) -> np.ndarray | None:
        if self._constraint and not self._mask:
            try:
                self._mask = [self._constraint.allowed()]
            except RequestError:
                self._give_up_constraint()
        return self._mask[0] if self._mask else None

    def _give_up_constraint(self) -> None:
        """A guess led the grammar past its limits. That is no error, as the target may never go there."""
        self._constraint = None
