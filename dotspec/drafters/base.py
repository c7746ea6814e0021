"""What every drafter is. It guesses, and knows nothing of costs or of other drafters."""

from __future__ import annotations

from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.kv_cache import Layout
from dotspec.nn.output import Output
from dotspec.options import Options

S = TypeVar("S")  # a drafter's state for one sequence, which it alone changes

MOST_BEHIND = 16  # tokens that a network lets pile up while it is not asked, to take them in with one pass


class Drafter(Generic[S]):
    source: str  # one of results.SOURCES
    free = False  # its guesses cost next to nothing, so it is always asked
    saved = False  # its state is dear to rebuild, so it is a `Saved` one and goes into snapshots
    needs_every_row = False  # it must be told of the whole prompt, so its sequence cannot start from a snapshot
    output: Output | None = None  # the matrix that scores its guesses

    def create_state(self, prompt: list[int], options: Options) -> S:
        raise NotImplementedError

    def observe(self, state: S, hidden: np.ndarray) -> None:
        """The trunk's states for its newly kept tokens. Only an MTP decoder calls this, just before `catch_up`."""

    def catch_up(self, state: S, kept: list[int]) -> None:
        """The trunk has read and kept this text. All earlier guesses are settled."""

    def guess(self, states: list[S], cursors: list[Cursor]) -> list[Proposal | None]:
        """The token after each cursor's text. The guesses in that text may be another drafter's."""
        raise NotImplementedError


class Saved(Protocol):
    @property
    def can_rewind(self) -> bool:
        """Whether `copy` can go back to a shorter text."""

    @property
    def layouts(self) -> list[Layout]:
        """Of the caches in it, which grow with the text."""

    def copy(self, length: int) -> Saved: ...

    def arrays(self) -> list[np.ndarray]: ...

    def parts(self) -> list[Any]:
        """For the disk: a copy's contents as lists, numbers and arrays."""

    def with_parts(self, parts: list[Any]) -> Saved:
        """A state of the same drafter, from its parts."""
