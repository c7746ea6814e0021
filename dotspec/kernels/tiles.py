"""The matmul's inner loops: a tile of weights times a few rows, with the sums in registers. For each block,

    out[row] += x_scale * (scale * sum over runs of factor * sum((q - zero) * x)  +  offset * sum(x))

Each quad of weights is unpacked once and spent on all the rows of a *register tile*. That is why checking several
drafts costs little more than one token. More rows than the registers hold take turns, and for them the weights are
first unpacked into a *panel* in L1. `RegisterTile` describes the arithmetic once, and is generated for each row count.

Integer sums are exact in any order, and a row's float steps are the same in every shape. So its bits never depend on
the rows beside it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dotspec.kernels import dot
from dotspec.kernels.activations import RECORD, RecordType
from dotspec.kernels.codegen import Value, constant, fma, fold, loop, minimum, prefetch, select, stack, when
from dotspec.kernels.fields import INT_VECTOR, TILE, Decoded, Fields
from dotspec.kernels.formats import Format
from dotspec.kernels.isa import ISA
from dotspec.kernels.packing import VECTOR, read_quads, unpack
from dotspec.kernels.simd import f32, i8, i32

PREFETCHING_TURNS = 4  # later turns do not prefetch, which on Zen 4 saves a prompt a twentieth


class Turns(NamedTuple):
    """How rows are cut into register tiles of nearly equal size."""

    number: Value
    size: Value
    larger: Value  # so many of the first have one row more

    @classmethod
    def of(cls, rows: Value) -> Turns:
        number = (rows - 1) // ISA.tile_rows + 1
        return cls(number, rows // number, rows % number)


class Segment:
    """The weights of a tile that meet one record: 256 columns, or fewer at the end of a row.

    That is one block of eight groups, or up to eight blocks of one group. Among floats, each counts as such a block.
    """

    def __init__(self, format: Format, pointer: Value, columns: Value) -> None:
        self.format = format
        self.pointer = pointer
        self.is_one_block = format.weights == RECORD
        self.groups = RECORD // 32 if self.is_one_block else columns // format.weights
        self.group_size = format.size * TILE // (RECORD // 32 if self.is_one_block else 1)
        if self.is_one_block:  # its scales are decoded once for all the rows
            self.decoded = self.decode(0)
            self.factors = stack(INT_VECTOR, len(self.decoded.factors))
            for i, factor in enumerate(self.decoded.factors):
                (self.factors + i).store(dot.prepare_factor(factor))

    def decode(self, block: Any) -> Any:
        return self.format.decode(Fields(self.pointer + block * self.group_size, self.format.codes))

    def factor(self, group: Any, quad: int) -> Value | None:
        span = self.format.span
        return self.factors[group * (32 // span) + 4 * quad // span] if self.is_one_block else None

    def quads(self, group: Any) -> Iterator[Value]:
        if not self.format.codes:
            return iter(self.decoded.quads(group))
        if self.is_one_block:
            return unpack(self.format, self.pointer, group)
        return unpack(self.format, self.pointer + group * self.group_size, 0)

    def panel(self) -> Callable[[Any], Iterator[Value]]:
        """Unpack it all, and return what to call in place of `quads`."""
        panel = stack(i8, RECORD * TILE)
        for group in loop(self.groups):
            for i, quad in enumerate(self.quads(group)):
                (panel + group * (8 * VECTOR) + i * VECTOR).store(quad)
        return lambda group: read_quads(panel + group * (8 * VECTOR), 8)


class RegisterTile(NamedTuple):
    """A segment times a few rows. Every list of vectors has one for each row."""

    segment: Segment
    records: list[Value]
    quads: Callable[[Any], Iterator[Value]]
    read_ahead: Callable[[Any], None]  # called for each group

    @property
    def kind(self) -> RecordType:
        return RecordType.of(self.segment.format)

    def add_to(self, pointer: Value) -> None:
        """Add the products to the rows' vectors in memory."""
        segment = self.segment
        places = [pointer + i for i in range(len(self.records))]
        if segment.is_one_block:
            totals = fold(segment.groups, self.add_group, [dot.empty_total(has_factors=True)] * len(places))
            sums = self.add_block(0, segment.decoded, totals, [place[0] for place in places])
        else:
            add = self.add_small_block if segment.format.is_quantized else self.add_column
            sums = fold(segment.groups, add, [place[0] for place in places])
        for place, total in zip(places, sums, strict=True):
            place.store(total)

    def add_column(self, column: Value, sums: list[Value]) -> list[Value]:
        self.read_ahead(column)
        weight = self.segment.decode(column)
        values = (self.kind.field(record, "x", column).load(f32) for record in self.records)
        return [fma(weight, x, total) for x, total in zip(values, sums, strict=True)]

    def add_small_block(self, block: Value, sums: list[Value]) -> list[Value]:
        totals = self.add_group(block, [dot.empty_total(has_factors=False)] * len(sums))
        return self.add_block(block, self.segment.decode(block), totals, sums)

    def add_group(self, group: Value, totals: list[Value]) -> list[Value]:
        self.read_ahead(group)
        kind = self.kind
        quads = self.quads(group)
        rows = [record + 32 * group for record in self.records]
        for first in range(0, 8, kind.run):
            index = group * (8 // kind.run) + first // kind.run
            starts = [
                self._ints(own, "starts", index) if kind.zero else constant(0, INT_VECTOR) for own in self.records
            ]
            runs = dot.sum_run(starts, quads, rows, range(first, first + kind.run))
            factor = self.segment.factor(group, first)
            totals = [dot.add_run(total, run, factor) for total, run in zip(totals, runs, strict=True)]
        return totals

    def add_block(self, block: Any, decoded: Decoded, totals: list[Value], sums: list[Value]) -> list[Value]:
        """Apply the scales of the weights and of the activations."""
        added = []
        for record, total, before in zip(self.records, totals, sums, strict=True):
            product = total.to(f32) * decoded.scale
            if decoded.offset is not None:
                pairs = enumerate(decoded.offset_factors)
                parts = [dot.multiply_shorts(pair, self._ints(record, "sums", i)) for i, pair in pairs]
                x_sum = functools.reduce(operator.add, parts) if parts else self._ints(record, "sums", block)
                product = fma(x_sum.to(f32), decoded.offset, product)
            added.append(fma(product, self.kind.field(record, "scales", block).load(f32), before))
        return added

    def _ints(self, record: Value, name: str, index: Any) -> Value:
        return self.kind.field(record, name, index).load(i32).repeat(TILE)


def multiply(segment: Segment, records: Value, turns: Turns, sums: Value, ahead: Any, tries: Any) -> None:
    """Add the segment times each row's record to that row's vector in `sums`, and prefetch `ahead` bytes further on."""
    format = segment.format
    most = ISA.tile_rows
    record_size = RecordType.of(format).dtype.itemsize
    must_look_up = format.is_quantized and not format.codes
    # The first of several turns, like a panel, needs the whole segment at once. So they prefetch a segment further on.
    spread = minimum(turns.number, PREFETCHING_TURNS)
    stride = segment.group_size // spread
    start = segment.pointer + select(
        (turns.number > 1) | must_look_up, constant(segment.groups * segment.group_size), 0
    )

    def prefetch_further(_: Value, positions: list[Value]) -> list[Value]:
        position = positions[0] + ahead
        for line in range(0, segment.group_size, 64):
            prefetch(position + line)
        return [position]

    def prefetch_group(turn: Value, group: Value) -> None:
        with when(turn < spread):
            fold(tries, prefetch_further, [start + (turn * segment.groups + group) * stride])

    def take_turns(fewest: int, quads: Callable[[Any], Iterator[Value]]) -> None:
        for turn in loop(turns.number):
            read_ahead = functools.partial(prefetch_group, turn)
            first = turn * turns.size + minimum(turn, turns.larger)
            size = turns.size + (turn < turns.larger).to(turn.type)
            for count in range(fewest, most + 1):
                with when(size.equals(count)):
                    own = [records + first * record_size + i * record_size for i in range(count)]
                    RegisterTile(segment, own, quads, read_ahead).add_to(sums + first)

    if format.bits == 8 or not format.is_quantized:  # there is nothing to unpack
        take_turns(1, segment.quads)
    elif must_look_up:  # that needs the registers for itself
        take_turns(1, segment.panel())
    else:
        with when(turns.number.equals(1)):
            take_turns(1, segment.quads)
        with when(turns.number > 1):
            take_turns((most + 1) // 2, segment.panel())
