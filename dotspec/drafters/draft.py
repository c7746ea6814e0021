"""One sequence's guesses in one round, and the record of how they fared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor


@dataclass
class Candidate:
    """One drafter's guess for one place in a draft."""

    drafter: Drafter
    token: int
    confidence: float  # the drafter's own
    depth: int  # its place in the draft, from 0
    opposed: bool = False  # it came from a free drafter, and another drafter guessed otherwise


@dataclass(eq=False)
class Draft:
    """The sequence makes it empty, and the planner fills it."""

    cursor: Cursor
    states: dict[Drafter, Any]  # the sequence's drafters, the free ones first
    ends_reply: Callable[[int], bool]
    automatic: bool  # the planner chooses the depth
    is_first: bool  # of the reply's rounds

    chosen: list[Candidate] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)  # every guess made, chosen or not
    survival: float = 1.0  # the estimated chance that all of `chosen` are accepted
    exploring: bool = False  # it gets one guess whatever the estimates say, to keep them fresh
    stopped: str = ""  # why the draft is no longer
    error: BaseException | None = None  # that a drafter raised
    steps: dict[Drafter, int] = field(default_factory=lambda: defaultdict(int))  # how deep each drafter has gone
    seconds: dict[Drafter, float] = field(default_factory=lambda: defaultdict(float))  # and in what time

    @property
    def tokens(self) -> list[int]:
        return [candidate.token for candidate in self.chosen]

    def edited(self, tokens: list[int]) -> Draft:
        """This draft with other tokens. Those that no drafter guessed count as the caller's own."""
        known = {(candidate.depth, candidate.token): candidate for candidate in self.chosen}
        caller: Drafter = Drafter()
        chosen = [known.get((i, token)) or Candidate(caller, token, 1.0, i) for i, token in enumerate(tokens)]
        return replace(self, chosen=chosen)


class RoundRecord(NamedTuple):
    """What a round did for one sequence. The planner, the statistics and the trace read it afterwards."""

    draft: Draft
    tokens: list[int]  # that the verify pass emitted
    logits: np.ndarray  # of that pass: (1 + guesses, vocabulary)
    draft_seconds: float
    verify_seconds: float
    seconds: float = 0.0  # of the whole round
    earlier: tuple[int, ...] = ()  # with catchup="separate", the token of the pass before the draft

    @property
    def accepted(self) -> int:
        return sum(guess == token for guess, token in zip(self.draft.tokens, self.tokens, strict=False))

    @property
    def emitted(self) -> list[int]:
        return [*self.earlier, *self.tokens]

    @property
    def passes(self) -> int:
        return 1 + len(self.earlier)

    def after(self, plain: RoundRecord) -> RoundRecord:
        """This round and the round without drafts before it, as one."""
        verify_seconds = plain.verify_seconds + self.verify_seconds
        seconds = plain.seconds + self.seconds
        return self._replace(earlier=tuple(plain.tokens), verify_seconds=verify_seconds, seconds=seconds)
