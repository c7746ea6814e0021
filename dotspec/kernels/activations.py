"""Activations, arranged for a matmul as *records*.

A record is 256 consecutive values of one row, and all rows' records for the same columns lie together, as the matmul
reads them. For quantized weights the values are int8, with a scale for each block of the weights' format. The record
also has what the matmul needs of their sums: a start for each run (dot.py), or what each offset multiplies.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotspec.kernels.codegen import (
    GeneratedKernel,
    Value,
    concatenate,
    constant,
    fold,
    load_some,
    loop,
    maximum,
    row,
    share,
    vector,
)
from dotspec.kernels.dot import SUMS_SHORTS
from dotspec.kernels.formats import Format
from dotspec.kernels.kernel import Rows
from dotspec.kernels.simd import ROUNDER, Bytes, Words, f32, i8, i16, i32
from dotspec.kernels.tape import Tape

RECORD = 256  # values
SMALLEST_SCALE = np.float32(1e-30)


@dataclass(frozen=True)
class RecordType:
    """What a format asks of its activations. The defaults are for float weights, which take them as they are."""

    block: int = 0  # values that share a scale
    run: int = 0  # quads in a run
    zero: int = 0
    offset_span: int = 0  # values that share an offset, if there is any
    # With int16 sums, a block's scale is raised until these limits hold, each of which may be 0 for none:
    pair_limit: int = 0  # on the sum of two neighbours, as two products with 255 would saturate
    run_limit: int = 0  # on the sum of the magnitudes that go into one int16

    @staticmethod
    @functools.cache
    def of(format: Format) -> RecordType:
        if not format.is_quantized:
            return RecordType()
        run = format.span // 4
        pair_limit = run_limit = 0
        if SUMS_SHORTS:
            room = 32767 // max(format.zero, format.largest_q - format.zero)
            while 2 * run * 63 > room:  # values average less than half of 127, so the limit costs little
                run //= 2
            run_limit = room - run if 2 * run * 127 > room else 0  # rounding adds up to a half to each value
            pair_limit = 127 if 2 * 127 * format.largest_q > 32767 else 0
        return RecordType(format.weights, run, format.zero, format.span * format.has_offset, pair_limit, run_limit)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if not self.block:
            return np.dtype([("x", "f4", RECORD)])
        fields = [("x", "i1", (RECORD,)), ("scales", "f4", (RECORD // self.block,))]
        if self.zero:
            fields.append(("starts", "i4", (RECORD // (4 * self.run),)))
        if self.offset_span:
            fields.append(("sums", "i4", (8,)))
        return np.dtype(fields)

    def field(self, record: Value, name: str, index: Any) -> Value:
        """A pointer to a 32-bit word of one of a record's fields."""
        assert self.dtype.fields
        return record + self.dtype.fields[name][1] + 4 * index


def _add(parts: Any) -> Any:
    return functools.reduce(operator.add, parts)


def _by_short(kind: RecordType) -> np.ndarray:
    """(2 * run, int16 sums in a group): which of a group's values go into each sum."""
    return np.arange(32).reshape(-1, kind.run, 2, 2).transpose(1, 3, 0, 2).reshape(2 * kind.run, -1)


def _quantize_twin(kind: RecordType, records: np.ndarray, x: np.ndarray, order: np.ndarray, rows: int) -> None:
    """It leaves out the starts and the sums, which the matmul's twin has no use for."""
    padded = np.pad(x.reshape(-1, x.shape[-1])[order], ((0, 0), (0, -x.shape[-1] % RECORD)))
    values = padded.reshape(rows, -1, RECORD).swapaxes(0, 1)
    if kind.block:
        groups = values.reshape(len(values), rows, -1, kind.block // 32, 32)
        bounds = [abs(groups)]
        if kind.pair_limit:
            bounds.append(abs(groups[..., ::2] + groups[..., 1::2]))
        if kind.run_limit:
            bounds.append(_add(abs(groups)[..., part] for part in _by_short(kind)) * np.float32(127 / kind.run_limit))
        records["scales"] = np.concatenate(bounds, -1).max((-1, -2)) / np.float32(127)
        values = np.rint(values * np.repeat(1 / np.maximum(records["scales"], SMALLEST_SCALE), kind.block, -1))
    with np.errstate(invalid="ignore"):  # a NaN lives on in its scale
        records["x"] = values


def _largest(kind: RecordType, values: Value) -> Value:
    """Eight floats whose largest, over 127, is the least scale for a group. They are given as their bits.

    The bits of magnitudes compare as the magnitudes do, and a NaN's are the largest, so it reaches the result.
    """

    def magnitudes(x: Value) -> Value:
        return x.view(i32) & 0x7FFFFFFF

    bounds = [magnitudes(values)]
    if kind.pair_limit:
        bounds.append(magnitudes(values + values.pick(lane ^ 1 for lane in range(32))))
    if kind.run_limit:
        sums = _add(bounds[0].view(f32).pick(np.resize(part, 8)) for part in _by_short(kind))
        bounds.append((sums * (127 / kind.run_limit)).view(i32))
    return functools.reduce(maximum, [part for bound in bounds for part in bound.split(bound.lanes // 8)])


def _quantize_block(kind: RecordType, record: Value, index: Any, source: Value) -> None:
    """Block number `index` of a record."""
    groups = kind.block // 32

    def values(group: Any) -> Value:
        return (source + 32 * group).load(vector(f32, 32))

    zeros = constant(0, vector(i32, 8))
    (largest,) = fold(groups, lambda group, top: [maximum(top[0], _largest(kind, values(group)))], [zeros])
    while largest.lanes > 1:
        largest = maximum(*largest.split(2))
    scale = largest.lane(0).view(f32) / 127.0
    kind.field(record, "scales", index).store(scale)
    inverse = 1.0 / maximum(scale.view(i32), int(SMALLEST_SCALE.view(np.int32))).view(f32)

    for group in loop(groups):
        at = index * groups + group
        ints = (values(group) * inverse + ROUNDER).view(i32) - int(np.float32(ROUNDER).view(np.int32))
        (record + 32 * at).store(ints.to(i8))
        if kind.zero:
            starts = _sums(ints, 4 * kind.run, by_short=SUMS_SHORTS) * -kind.zero
            kind.field(record, "starts", at * (8 // kind.run)).store(starts.to(i16) if SUMS_SHORTS else starts)
        if kind.offset_span:
            sums = _sums(ints, kind.offset_span).to(i32 if groups == 1 else i16)
            (kind.field(record, "sums", 0).as_pointer(sums.type) + at).store(sums)


def _sums(ints: Value, span: int, by_short: bool = False) -> Value:
    """The sum of each span of a group, or two for each: of the first halves of its quads, and of the second."""
    sums = concatenate([_add(part.split(span // 4)) for part in ints.split(32 // span)])
    for _ in range(1 if by_short else 2):
        sums = sums.pick(range(0, sums.lanes, 2)) + sums.pick(range(1, sums.lanes, 2))
    return sums


@functools.cache
def quantize_kernel(kind: RecordType) -> GeneratedKernel:
    def quantize(task: int, tasks: int, records: Bytes, x: Rows, order: Words, rows: int) -> None:
        """records[j, i] = columns from 256 * j on of row order[i]."""
        step = kind.block or 8
        for i in share(rows, task, tasks):
            source = row(x, order[i])
            for index in loop((x.width + step - 1) // step):
                at = index * step
                record = records + (at // RECORD * rows + i) * kind.dtype.itemsize
                if kind.block:
                    _quantize_block(kind, record, index % (RECORD // step), source + at)
                else:
                    (record + at % RECORD * 4).store(load_some(source + at, step, x.width - at))

    variant = "".join(f"_{value}" for value in vars(kind).values() if isinstance(value, int))
    return GeneratedKernel(quantize, functools.partial(_quantize_twin, kind), variant)


def make_records(tape: Tape, x: np.ndarray, order: np.ndarray, kind: RecordType) -> np.ndarray:
    """The records of the vectors of x that `order` lists, as (records in a row, len(order))."""
    rows = len(order)
    width = x.shape[-1]
    records = tape.empty(math.ceil(width / RECORD), rows, dtype=kind.dtype)
    tape.add(quantize_kernel(kind), tape.tasks(2 * rows * width, rows), records, x, order, rows)
    return records
