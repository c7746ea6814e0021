"""What every drafter is. It guesses, and knows nothing of costs or of other drafters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.drafters.short_list import ShortList
from dotspec.kv_cache import Layout
from dotspec.models import Model
from dotspec.options import Options

S = TypeVar("S")  # a drafter's state for one sequence, which it alone changes


class Drafter(Generic[S]):
    """In each method, the lists have an entry for each sequence of a batch."""

    source = "custom"  # one of results.SOURCES
    free = False  # its guesses cost next to nothing, so it is always asked
    saved = False  # its state is expensive to rebuild, so it is a `SavedState` and goes into snapshots
    needs_every_row = False  # it must be told of the whole prompt, so its sequence cannot start from a snapshot

    def create_state(self, prompt: list[int], options: Options) -> S:
        raise NotImplementedError

    def create_short_list(self, target: Model, options: Options) -> ShortList | None:
        """For a drafter with an output matrix, the tokens that it scores."""
        return None

    def guess(self, states: list[S], cursors: list[Cursor]) -> list[Proposal | None]:
        """The token after each cursor's text. The guesses in that text may be another drafter's."""
        raise NotImplementedError

    def catch_up(self, states: list[S], tokens: list[list[int]], hidden: Sequence[np.ndarray] = ()) -> None:
        """The trunk has committed these texts. An MTP decoder adds the hidden states of the tokens that are new."""


class SavedState(Protocol):
    @property
    def can_rewind(self) -> bool:
        """Whether `restore` can go back to a shorter text."""

    @property
    def layouts(self) -> list[Layout]:
        """Of the caches in it, which grow with the text."""

    def clear(self) -> None: ...

    def copy(self) -> SavedState: ...

    def restore(self, saved: Any, length: int) -> None:
        """Become a copy of `saved`, as it was when the trunk had committed so many tokens."""

    def arrays(self) -> list[np.ndarray]: ...

    def parts(self) -> list[Any]:
        """For the disk: a copy's contents as lists, numbers and arrays."""

    def with_parts(self, parts: list[Any]) -> SavedState:
        """A state of the same drafter, from its parts."""
