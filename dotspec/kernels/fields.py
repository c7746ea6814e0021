"""What formats are described with: the fields of a block, and tables to look values up in.

A *tile* is TILE rows of a matrix. Its blocks are interleaved, so that each field of a block is followed by the same
field of the tile's other rows. One vector therefore holds a field for all the rows, each in a 32-bit lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from dotspec.kernels.codegen import (
    Value,
    assemble,
    builder,
    by_register,
    constant,
    loop,
    select,
    stack,
    table,
    vector,
)
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import HAS_HALVES, f32, i8, i16, i32, i64

TILE = 2 * ISA.register  # two registers, so that each load of an activation serves two instructions
INT_VECTOR = vector(i32, TILE)
FLOAT_VECTOR = vector(f32, TILE)
ONES = 0x01010101  # times a mask for one byte, it makes a mask for all four in a lane
NIBBLES = 15 * ONES

_SHUFFLE = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b"}.get(ISA.register)


class Fields(NamedTuple):
    """One block of every row in a tile. Fields are named by their byte offset in GGUF's block."""

    pointer: Value
    moved: range = range(0)  # the bytes that packing took out of their place

    def word(self, at: Any) -> Value:
        return self._field(at, i32)

    def words(self, at: Any, count: int) -> list[Value]:
        return [self.word(at + 4 * i) for i in range(count)]

    def short(self, at: Any) -> Value:
        return self._field(at, i16).to(i32)

    def half(self, at: int) -> Value:
        return from_half(self._field(at, i16))

    def byte(self, at: int) -> Value:
        return self._field(at, i8).to(i32)

    def _field(self, at: Any, kind: Any) -> Value:
        if self.moved and at >= self.moved.stop:
            at -= len(self.moved)
        return (self.pointer + at * TILE).load(vector(kind, TILE))


class Decoded(NamedTuple):
    """A block as weight = scale * factor * (q - zero) + offset * offset_factor.

    A block is one or more *groups* of 32 weights. `quads(group)` gives a group's q in eight vectors, whose lanes each
    hold four of them as bytes. Only blocks of several groups have factors: one for each group, or for each half.
    """

    quads: Callable[[Any], Iterable[Value]]
    scale: Value
    factors: Sequence[Value] = ()  # each is the signed byte at the bottom of its lanes; other bits may lie above
    offset: Value | None = None
    offset_factors: Sequence[Value] = ()  # two int16 in each lane


def from_half(bits: Value) -> Value:
    """float32 from the 16 bits of a float16."""
    if HAS_HALVES:
        return Value(builder().fpext(builder().bitcast(bits.ir, vector(ir.HalfType(), TILE)), FLOAT_VECTOR))
    bits = bits.to(i32)
    finite = ((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13).view(f32) * 2.0**112  # the factor moves the exponent
    return select((bits & 0x7C00).equals(0x7C00), math.nan, finite)


def two_shorts(quad: Value, first: int) -> Value:
    """Two neighbouring bytes of each lane, as a pair of int16."""
    data = quad.view(i8)
    zero = data.lanes
    lanes = (byte for at in range(first, data.lanes, 4) for byte in (at, zero, at + 1, zero))
    return data.pick(lanes, constant(0, data.type)).view(i32)


def look_up_bytes(entries: Sequence[int], quad: Value) -> Value:
    """Every byte, each 0 to 15, replaced with its entry."""
    indices = quad.view(i8)
    if _SHUFFLE or ISA.has_neon:
        repeated = constant(list(entries) * (indices.lanes // 16), indices.type)
        return by_register(_SHUFFLE or "llvm.aarch64.neon.tbl1.v16i8", i8, repeated, indices).view(i32)
    found = constant(0, indices.type)
    for index, entry in enumerate(entries):
        found = select(indices.equals(index), entry, found)
    return found.view(i32)


def look_up_pairs(name: str, entries: Sequence[int], pairs: Value, count: int) -> Value:
    """For `count` vectors with two int16 indices in each lane, a pointer to twice as many vectors of their entries.

    It takes scalar loads, four lanes at a time. AMD's gathers are twice as slow, and AVX-512's permutes no quicker.
    """
    words = table(name, entries)
    found = stack(INT_VECTOR, 2 * count)
    for i in loop(count):
        source = (pairs + i).as_pointer(i32)
        target = (found + 2 * i).as_pointer(i32)
        for first in range(0, TILE, 4):
            both = [source[first + lane].to(i64) for lane in range(4)]
            (target + first).store(assemble([words[pair & 0xFFFF] for pair in both]))
            (target + TILE + first).store(assemble([words[pair >> 16] for pair in both]))
    return found
