"""A caller's own drafter, behind the protocol. Whatever goes wrong in it ends its own request, and no other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.errors import RequestError
from dotspec.models import Model
from dotspec.options import Options

CONFIDENCE = 0.7  # it states none, so the planner goes by its record alone


@dataclass
class CustomState:
    proposed: list[int] = field(default_factory=list)  # for this round
    hidden: np.ndarray | None = None  # between `observe` and `catch_up`


class CustomDrafter(Drafter[CustomState]):
    source = "custom"

    def __init__(self, own: Any, model: Model) -> None:
        self.own, self.model = own, model
        self.needs_every_row = hasattr(own, "observe")

    def create_state(self, prompt: list[int], options: Options) -> CustomState:
        return CustomState()

    def observe(self, state: CustomState, hidden: np.ndarray) -> None:
        state.hidden = hidden.copy()

    def catch_up(self, state: CustomState, kept: list[int]) -> None:
        if (hidden := state.hidden) is not None:
            state.hidden = None
            self.own.observe(kept[-len(hidden) :], hidden)

    def guess(self, states: list[CustomState], cursors: list[Cursor]) -> list[Proposal | None]:
        (state,), (cursor,) = states, cursors  # each request wraps the caller's object anew
        if not cursor.depth:
            proposed = self.own.propose(list(cursor.text), cursor.room)
            try:
                state.proposed = self.model.check_tokens(proposed)
            except RequestError as error:
                raise RequestError(f"The drafter's propose() returned something unusable. {error}") from None
        return [cursor.offer(state.proposed[cursor.depth], CONFIDENCE) if state.proposed[cursor.depth :] else None]
