"""How kernels find each sequence's rows and state in a batch.

A tape is recorded once for many passes, so nothing that changes between them can be an argument. Kernels read it
from a table instead, which has a `Span` for every sequence and is filled before each pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dotspec.kernels.kernel import reader
from dotspec.kernels.simd import Floats, Words, as_floats, jit


class Claim(NamedTuple):
    """Where one mixer's floats start, in a state's `fixed` and in each row of its `ring`."""

    fixed: int
    ring: int


class Span(NamedTuple):
    """Twins see the last four fields as arrays. In compiled code they are addresses."""

    row: int  # the sequence's first row in the batch
    rows: int
    position: int  # of that row
    certain: int  # rows before this position will never be dropped
    length: int  # positions that attention may see, this pass's included
    folded: int  # `fixed` includes the rows before this position; `ring` has the rest
    ring_rows: int  # position p is kept in row p % ring_rows
    ring_width: int
    full_pages: Any  # keys and values of the layers that see everything
    window_pages: Any  # and of those that see a window
    fixed: Any
    ring: Any


FIELDS = len(Span._fields)
_read_span = reader(["int"] * FIELDS, Span)


@jit
def span_at(table: Words, index: int) -> Span:
    return _read_span(table + index * FIELDS)


@jit
def ring_row(span: Span, position: int) -> Floats:
    return as_floats(span.ring) + position % span.ring_rows * span.ring_width


class Spans(list[Span]):
    """The spans of a pass: a list for twins, and the same as a table of words for compiled code."""

    def __init__(self, count: int) -> None:
        self.table = np.zeros((count, FIELDS), np.int64)

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return self.table

    def fill(self, spans: Sequence[Span]) -> None:
        self[:] = spans
        self.table[:] = [[*span[:-4], *map(_address, span[-4:])] for span in spans]


def _address(array: Any) -> int:
    return np.asarray(array).__array_interface__["data"][0]
