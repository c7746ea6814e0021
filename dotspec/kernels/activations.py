"""Activations, arranged for a matmul as *records*.

A record is the piece of one row that meets one group of weights: 32 values as int8 with a scale for quantized
weights, or 8 floats for float weights. All rows' records for a group lie together, as the matmul reads them.
"""

from __future__ import annotations

import functools
import math

import numpy as np
from llvmlite import ir
from numba import float32, int16, int32, types
from numba.core import cgutils

from dotspec.kernels.dot import SUMS_PAIRS
from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import (
    LANES,
    ROUNDER,
    Builder,
    Bytes,
    Floats,
    Value,
    Words,
    absolute,
    concatenate,
    cut,
    f32,
    i8,
    i16,
    i32,
    lane_max,
    leaf,
    load,
    load_some,
    maximum,
    pick,
    read,
    repeat,
    splat,
    store,
    store_some,
    swap_pairs,
    write,
)
from dotspec.kernels.tape import Tape

# 32 quantized activations in a cache line, and the sums of them that a matmul needs:
#   offset  -128 * their sum
#   pairs   for each half, -32 * the sum of the first two values of its quads, then the same for the last two
#   sums    -scale * the sum of all, of the first half and of the second, for formats with minimums
RECORD = np.dtype(
    [("x", "i1", 32), ("scale", "f4"), ("offset", "i4"), ("pairs", "i2", (2, 2)), ("sums", "f4", 3), ("unused", "i4")]
)
SCALE, OFFSET, PAIRS, SUMS, RECORD_SIZE = 32, 36, 40, 48, RECORD.itemsize


def _quantize_twin(records: np.ndarray, x: np.ndarray, order: np.ndarray, rows: int) -> None:
    blocks = x.reshape(-1, x.shape[-1])[order].reshape(rows, -1, 32).swapaxes(0, 1)
    bounded = np.concatenate([blocks, blocks[..., ::2] + blocks[..., 1::2]], -1) if SUMS_PAIRS else blocks
    scale = np.abs(bounded).max(-1) / np.float32(127)
    records["scale"] = scale
    records["x"] = np.rint(blocks * (1 / np.maximum(scale, np.float32(1e-30)))[..., None])
    pairs = records["x"].reshape(-1, rows, 2, 4, 2, 2).sum((3, 5))
    total = pairs.sum((2, 3))
    records["offset"], records["pairs"] = -128 * total, -32 * pairs
    records["sums"] = -scale[..., None] * np.concatenate([total[..., None], pairs.sum(3)], -1)


@leaf(types.UniTuple(int16, 4))
def _store_rounded(b: Builder, target: Value, source: Value, factor: Value) -> Value:
    """Store 32 floats times `factor` as int8. Returns the four sums that `pairs` is made of."""
    floats = ir.VectorType(f32, 32)
    rounded = b.fadd(b.fmul(read(b, source, floats), repeat(b, factor, floats)), floats(ROUNDER))
    ints = b.bitcast(rounded, ir.VectorType(i32, 32))
    write(b, target, b.trunc(ints, ir.VectorType(i8, 32)))
    by_place = concatenate(b, [functools.reduce(b.add, cut(b, half, 4)) for half in cut(b, ints, 16)])  # in a quad
    sums = b.add(pick(b, by_place, by_place, [0, 2, 4, 6]), pick(b, by_place, by_place, [1, 3, 5, 7]))
    return cgutils.pack_array(b, [b.trunc(b.extract_element(sums, i32(i)), i16) for i in range(4)])


@kernel(_quantize_twin)
def _quantize(task: int, tasks: int, records: Bytes, x: Rows, order: Words, rows: int) -> None:
    """records[block, i] = that block of row order[i]."""
    for i in share(rows, task, tasks):
        source, record = row(x, order[i]), records + i * RECORD_SIZE
        for _ in range(x.width // 32):
            largest = splat(0.0)
            for at in range(0, 32, LANES):
                values = load(source + at)
                largest = maximum(largest, absolute(values))
                if SUMS_PAIRS:
                    largest = maximum(largest, absolute(values + swap_pairs(values)))
            scale = lane_max(largest) / float32(127)
            sums = _store_rounded(record, source, float32(1) / max(scale, float32(1e-30)))
            for half in range(2):
                front, back = sums[2 * half], sums[2 * half + 1]
                store(record + (PAIRS + 4 * half), int16(-32 * front))
                store(record + (PAIRS + 4 * half + 2), int16(-32 * back))
                store(record + (SUMS + 4 + 4 * half), -scale * float32(front + back))
            total = sums[0] + sums[1] + sums[2] + sums[3]
            store(record + SCALE, scale)
            store(record + OFFSET, int32(-128 * total))
            store(record + SUMS, -scale * float32(total))
            source += 32
            record += rows * RECORD_SIZE


def _regroup_twin(records: np.ndarray, x: np.ndarray, order: np.ndarray, rows: int) -> None:
    padded = np.pad(x.reshape(-1, x.shape[-1])[order], ((0, 0), (0, -x.shape[-1] % 8)))
    records[:] = padded.reshape(rows, -1, 8).swapaxes(0, 1)


@kernel(_regroup_twin)
def _regroup(task: int, tasks: int, records: Floats, x: Rows, order: Words, rows: int) -> None:
    """The same for float weights, whose records are 8 floats as they are."""
    for i in share(rows, task, tasks):
        source = row(x, order[i])
        for at in range(0, x.width, 8):
            store_some(records + (at * rows + 8 * i), load_some(source + at, min(8, x.width - at)), 8)


def make_records(tape: Tape, x: np.ndarray, order: np.ndarray, quantized: bool) -> np.ndarray:
    """The records of the vectors of x that `order` lists, as (groups, len(order))."""
    rows, width = len(order), x.shape[-1]
    records = tape.empty(width // 32, rows, dtype=RECORD) if quantized else tape.empty(math.ceil(width / 8), rows, 8)
    tape.add(_quantize if quantized else _regroup, tape.tasks(2 * rows * width, rows), records, x, order, rows)
    return records
