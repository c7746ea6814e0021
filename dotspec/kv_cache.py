"""What one sequence remembers: keys and values for attention layers, matrices for recurrent ones.

The model holds only weights, and the caller owns a `State` per sequence. A forward may leave its last rows
*tentative*; those are the drafts. `commit(n)` keeps the first n of them and drops the rest. It only moves a counter:
attention overwrites the dropped positions later, and a recurrent layer never let them into its matrices.

A state does not know its mixers. Each claims room in the `Layout`, of up to three kinds: pages, which grow with the
text; a fixed number of floats; and columns of a ring, which has a row for each of the last few positions.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotspec.errors import RequestError
from dotspec.kernels.attention import PAGE, Slot
from dotspec.kernels.spans import Claim, Span
from dotspec.kernels.tape import aligned_zeros


@dataclass
class Layout:
    """The room that a model's layers need in a State. Each layer claims its part as it is built."""

    slots: list[Slot] = field(default_factory=list)
    fixed_size: int = 0  # floats
    ring_width: int = 0  # floats
    history: int = 0  # the most positions that a mixer reads from the ring for one row, that row's own included

    def claim_attention(self, heads: int, key_width: int, value_width: int, window: int = 0) -> Slot:
        self.slots.append(Slot(self.page_size(window > 0), heads, key_width, value_width, window))
        return self.slots[-1]

    def claim(self, fixed_size: int = 0, ring_width: int = 0, history: int = 1) -> Claim:
        """Room for so many floats, which start as zeros. Each claim starts on a cache line."""
        claim = Claim(self.fixed_size, self.ring_width)
        self.fixed_size += 16 * math.ceil(fixed_size / 16)
        self.ring_width += 16 * math.ceil(ring_width / 16)
        self.history = max(self.history, history)
        return claim

    def page_size(self, windowed: bool) -> int:
        return sum(slot.size for slot in self.slots if bool(slot.window) == windowed)

    @property
    def window(self) -> int:
        return max((slot.window for slot in self.slots), default=0)

    def bytes_for(self, length: int, tentative: int = 0) -> int:
        """The size of a State that holds so many positions, and has had so many tentative rows."""
        pages = math.ceil(length / PAGE)
        halves = pages * self.page_size(False) + min(pages, self.window // PAGE + 2) * self.page_size(True)
        floats = self.fixed_size + (self.history + tentative + State.SPARE_ROWS) * self.ring_width
        return 2 * halves + 4 * floats


class Pages(dict[int, np.ndarray]):
    """Keys and values by page number. A page that is full never changes again, so copies of a state share it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.addresses = np.zeros(0, np.int64)  # by page number, for compiled code

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return self.addresses

    def put(self, number: int, page: np.ndarray) -> None:
        if number >= len(self.addresses):
            self.addresses = np.resize(self.addresses, 2 * number + 16)
        self[number] = page
        self.addresses[number] = page.ctypes.data

    def cover(self, start: int, stop: int) -> None:
        for number in range(start // PAGE, math.ceil(stop / PAGE) if self.size else 0):
            if number not in self:
                self.put(number, aligned_zeros((self.size,), np.float16))

    def forget_before(self, position: int) -> None:
        for number in [number for number in self if number < position // PAGE]:
            del self[number]

    def up_to(self, length: int) -> Pages:
        pages = Pages(self.size)
        for number, page in self.items():
            if number * PAGE < length:
                pages.put(number, page if number < length // PAGE else _copy(page))
        return pages


def _copy(array: np.ndarray) -> np.ndarray:
    twin = aligned_zeros(array.shape, array.dtype)
    twin[...] = array
    return twin


class State:
    SPARE_ROWS = 4  # tentative rows that fit before the ring has to grow

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.clear()

    def clear(self) -> None:
        layout = self.layout
        self.length = 0  # committed positions
        self.tentative = 0  # rows after them
        self.folded = 0  # committed positions that `fixed` includes; the ring has the others
        self.full = Pages(layout.page_size(False))
        self.window = Pages(layout.page_size(True))
        self.fixed = aligned_zeros((layout.fixed_size,))
        self.ring = aligned_zeros((layout.history + self.SPARE_ROWS, layout.ring_width))

    def advance(self, row: int, rows: int, drafts: int) -> Span:
        """Make room for a forward whose last `drafts` rows are tentative, and return its span."""
        position = self.length + self.tentative
        folded = self.folded
        self.window.forget_before(self.length - self.layout.window)
        self.full.cover(position, position + rows)
        self.window.cover(position, position + rows)
        ring_rows = self.layout.history + self.tentative + drafts
        if ring_rows > len(self.ring):
            self._grow_ring(ring_rows + self.SPARE_ROWS)
        self.folded = self.length = self.length + rows - drafts
        self.tentative += drafts
        return self._span(row, rows, position, folded)

    def peek(self, row: int) -> Span:
        """The span of a query at the next position that reads this state and writes nothing."""
        return self._span(row, 1, self.length, self.folded)

    def commit(self, rows: int) -> None:
        """Keep so many of the tentative rows, and drop the rest."""
        if not 0 <= rows <= self.tentative:
            raise RequestError(f"Cannot commit {rows} rows: the state has {self.tentative} tentative ones.")
        self.length += rows
        self.tentative = 0

    @property
    def can_rewind(self) -> bool:
        """Whether `copy` can go back to any earlier length."""
        only_pages = not (self.layout.fixed_size or self.layout.ring_width)
        return only_pages and (not self.layout.window or 0 in self.window)

    def copy(self, length: int) -> State:
        """An independent state with the first `length` committed positions."""
        if not (0 if self.can_rewind else self.length) <= length <= self.length:
            raise RequestError(f"This state has {self.length} positions, and cannot be copied at {length}.")
        twin = copy.copy(self)
        twin.length = length
        twin.tentative = 0
        twin.folded = min(self.folded, length)
        twin.full = self.full.up_to(length)
        twin.window = self.window.up_to(length)
        twin.fixed = _copy(self.fixed)
        twin.ring = _copy(self.ring)
        return twin

    def arrays(self) -> list[np.ndarray]:
        return [*self.full.values(), *self.window.values(), self.fixed, self.ring]

    def parts(self) -> list[Any]:
        """All that a state with no tentative rows holds, as lists, numbers and arrays."""
        return [self.length, self.folded, self.fixed, self.ring, list(self.full.items()), list(self.window.items())]

    def with_parts(self, parts: list[Any]) -> State:
        """A state of the same layout. It shares the arrays, so only a `copy` of it may be fed."""
        state = State(self.layout)
        state.length, state.folded, state.fixed, state.ring, full, window = parts
        for pages, numbered in ((state.full, full), (state.window, window)):
            for number, page in numbered:
                pages.put(number, page)
        return state

    def _span(self, row: int, rows: int, position: int, folded: int) -> Span:
        counts = row, rows, position, self.length, self.length + self.tentative, folded
        ring_rows, ring_width = self.ring.shape
        return Span(*counts, ring_rows, ring_width, self.full, self.window, self.fixed, self.ring)

    def _grow_ring(self, rows: int) -> None:
        positions = self.length + self.tentative - 1 - np.arange(len(self.ring))
        ring = aligned_zeros((rows, self.layout.ring_width))
        ring[positions % rows] = self.ring[positions % len(self.ring)]
        self.ring = ring


def advance_all(states: list[State], rows: list[int], drafts: list[int]) -> list[Span]:
    """The spans of a batch in which each state gets so many rows, stacked in order."""
    if len(set(states)) < len(states):
        raise RequestError("A state can be fed only once in a forward.")
    if any(state.tentative and tentative < count for state, count, tentative in zip(states, rows, drafts, strict=True)):
        raise RequestError("A certain row cannot follow a tentative one. Commit the state first.")
    spans = []
    row = 0
    for state, count, tentative in zip(states, rows, drafts, strict=True):
        spans.append(state.advance(row, count, tentative))
        row += count
    return spans
