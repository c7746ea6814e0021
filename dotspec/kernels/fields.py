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
    builder,
    by_register,
    concatenate,
    constant,
    select,
    stack,
    table,
    vector,
)
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import HAS_HALVES, f32, i8, i16, i32, i64

TILE = 2 * ISA.register  # two registers, so that each load of an activation serves two instructions
INTS, FLOATS = vector(i32, TILE), vector(f32, TILE)
ONES = 0x01010101  # times a mask for one byte, it makes a mask for all four in a lane

_SHUFFLE = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b"}.get(ISA.register)


class Block(NamedTuple):
    """One block of every row in a tile. Fields are named by their byte offset in GGUF's block."""

    pointer: Value
    moved: range = range(0)  # the bytes that packing took out of their place

    def word(self, at: Any) -> Value:
        return self._field(at, i32)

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
        return Value(builder().fpext(builder().bitcast(bits.ir, vector(ir.HalfType(), TILE)), FLOATS))
    bits = bits.to(i32)
    finite = ((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13).view(f32) * 2.0**112  # the factor moves the exponent
    return select((bits & 0x7C00).equals(0x7C00), math.nan, finite)


def byte(word: Value, i: int) -> Value:
    """Byte i of each lane."""
    return word >> 8 * i & 255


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


def look_up_shorts(entries: Sequence[int], indices: Value) -> Value:
    """For AVX-512, which picks among 64 shorts in one instruction. A tree of those is quicker than loads."""
    half = len(entries) // 2
    if half == TILE:
        lower, upper = (constant(list(part), indices.type) for part in (entries[:half], entries[half:]))
        return by_register("llvm.x86.avx512.vpermi2var.hi.512", i16, lower, indices, upper)
    lower, upper = (look_up_shorts(part, indices) for part in (entries[:half], entries[half:]))
    return select((indices & half).equals(0), lower, upper)


def look_up_words(name: str, entries: Sequence[int], indices: Value) -> Value:
    """Every lane replaced with its entry, by scalar loads. AMD's gathers take three times as long."""
    words = table(name, entries)
    spilled = stack(i64, TILE // 2)  # two indices in each
    spilled.store(indices)
    fours = []
    for first in range(0, TILE // 2, 2):
        four = vector(i32, 4)(ir.Undefined)
        for i in range(2):
            both = spilled[first + i]
            four = builder().insert_element(four, words[both & 0xFFFFFFFF].ir, i32(2 * i))
            four = builder().insert_element(four, words[both >> 32].ir, i32(2 * i + 1))
        fours.append(Value(four))
    return concatenate(fours)
