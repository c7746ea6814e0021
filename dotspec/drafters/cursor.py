"""Where a draft has got to: the text with this round's guesses, and the rules that the target will pick by."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dotspec.drafters.short_list import ShortList
from dotspec.errors import RequestError
from dotspec.kv_cache import State
from dotspec.nn.output import Scores
from dotspec.rules import TokenMask
from dotspec.sampler import Sampler

# A drafter is less sure than its target, so shared noise would often push it off the target's favourite. At
# temperature 1, factors 1, 2 and infinity agree 73, 89 and 90% of the time on fable, and 65, 66 and 60% on SmolLM2.
SHARPEN = 2.0
NEAR = 7.0  # how far below the best logit a token is still looked at


class Proposal(NamedTuple):
    token: int
    confidence: float  # from 0 to 1, the drafter's own estimate


class Cursor:
    """Drafters only read it. The planner moves it on."""

    def __init__(
        self,
        text: list[int],
        room: int,
        target_state: State,
        sampler: Sampler,
        mask: TokenMask | None,
        short_list: ShortList | None,
    ) -> None:
        self.text = list(text)  # the prompt, the reply so far, then the guesses
        self.depth = 0  # how many of those are guesses
        self.room = room  # for how many more
        self.target_state = target_state
        self.short_list = short_list
        self._sampler = sampler
        self._mask = mask.fork() if mask and room else None
        self._allowed_next: np.ndarray | None = None  # once it is known

    def advance(self, token: int) -> None:
        self.text.append(token)
        self.depth += 1
        self.room -= 1
        self._allowed_next = None
        if self._mask:
            try:
                self._mask.advance(token)
            except RequestError:
                self._give_up_mask()

    def pick(self, scores: Scores) -> Proposal | None:
        """Pick from a drafter's logits as the target would: same bias, penalties, constraint, filters and noise."""
        ids, logits = scores
        temperature = self._sampler.options.temperature
        logits = self._sampler.adjust(logits, ids, self.text, self.allowed(), self.depth)
        top = logits.item(logits.argmax())  # quicker than `max`
        if not math.isfinite(top):
            return None
        near = (logits >= top - NEAR * max(1, temperature)).nonzero()[0]  # for a guess, the others hardly count
        gaps = logits[near] - top
        tokens = near if ids is None else ids[near]
        index = int(gaps.argmax())
        if temperature:
            index = self._sampler.draw(gaps, tokens, index, len(self.text), temperature / SHARPEN)
        weights = np.exp(gaps)
        return Proposal(int(tokens[index]), float(weights[index] / weights.sum()))

    def offer(self, token: int, confidence: float) -> Proposal | None:
        """A guess that was made without logits, unless the constraint forbids it."""
        allowed = self.allowed()
        return Proposal(token, confidence) if allowed is None or allowed[token] else None

    def forced(self) -> list[int]:
        """The tokens that the constraint leaves no choice about."""
        return self._mask.forced() if self._mask else []

    def allowed(self) -> np.ndarray | None:
        """The mask for the next token."""
        if self._mask and self._allowed_next is None:
            try:
                self._allowed_next = self._mask.allowed()
            except RequestError:
                self._give_up_mask()
        return self._allowed_next

    def _give_up_mask(self) -> None:
        """A guess led the grammar past its limits. That is no error, as the target may never go there."""
        self._mask = None
