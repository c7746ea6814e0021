"""Text that a grammar forces, such as a schema's keys. It is still a guess, as other tokens may spell it."""

from __future__ import annotations

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.options import Options


class GrammarDrafter(Drafter[None]):
    source = "grammar"
    free = True

    def create_state(self, prompt: list[int], options: Options) -> None:
        return None

    def guess(self, states: list[None], cursors: list[Cursor]) -> list[Proposal | None]:
        return [Proposal(forced[0], 1.0) if (forced := cursor.forced()) else None for cursor in cursors]
