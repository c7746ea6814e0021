"""A caller's own drafter, behind the protocol. Whatever goes wrong in it ends its own request, and no other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.errors import RequestError
from dotspec.models import Model
from dotspec.options import Options

CONFIDENCE = 0.7  # it states none, so the planner goes by its acceptance alone


class CustomDrafter(Drafter[list[int]]):
    """Each request wraps the caller's object anew, so a batch is one sequence. The state is this round's proposal."""

    def __init__(self, own: Any, model: Model) -> None:
        self.own = own
        self.model = model
        self.needs_every_row = hasattr(own, "observe")

    def create_state(self, prompt: list[int], options: Options) -> list[int]:
        return []

    def guess(self, states: list[list[int]], cursors: list[Cursor]) -> list[Proposal | None]:
        (proposed,) = states
        (cursor,) = cursors
        if not cursor.depth:
            returned = self.own.propose(list(cursor.text), cursor.room)
            try:
                proposed[:] = self.model.check_tokens(returned)
            except RequestError as error:
                raise RequestError(f"The drafter's propose() returned something unusable. {error}") from None
        return [cursor.offer(proposed[cursor.depth], CONFIDENCE) if cursor.depth < len(proposed) else None]

    def catch_up(self, states: list[list[int]], tokens: list[list[int]], hidden: Sequence[np.ndarray] = ()) -> None:
        if self.needs_every_row:
            (rows,) = hidden
            self.own.observe(tokens[0][-len(rows) :], rows.copy())
