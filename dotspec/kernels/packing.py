"""The layout of weights in memory, and the kernel that puts them there.

Packed weights have the file's bits and the file's size. The rows of a tile are interleaved (fields.py), and then each
block's bits are moved into the order that is quickest to read: first its scales, then its groups one after another.

A group of b-bit codes is b vectors. Each of their bytes holds as many whole codes as fit. The bits left over, taken
together, hold the remaining ones. For Q6_K that makes three vectors of four quads:

    vector 0: dd aaaaaa     vector 1: dd bbbbbb     vector 2: dd cccccc
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from dotspec.kernels.codegen import GeneratedKernel, Value, constant, loop, minimum, prefetch, share, stack, vector
from dotspec.kernels.fields import INTS, ONES, TILE, Block, look_up_bytes
from dotspec.kernels.formats import Format
from dotspec.kernels.simd import Bytes, i8, i16, i32

VECTOR = 4 * TILE  # bytes


class Piece(NamedTuple):
    """Some bits of a quad's codes, and where they are kept."""

    vector: int
    shift: int  # how much higher they lie in its bytes than in the codes
    mask: int  # of those bits in a code


@functools.cache
def pieces(bits: int) -> list[list[Piece]]:
    """The pieces of each of a group's eight quads. A quad made of leftovers follows those that left them."""
    quads: list[list[Piece]] = []
    leftovers: list[Piece] = []
    filled = 0  # bits in them
    for index in range(bits):
        quads += [[Piece(index, at, 2**bits - 1)] for at in range(0, 9 - bits, bits)]
        at = 8 - 8 % bits
        while at < 8:
            taken = min(8 - at, bits - filled)
            leftovers.append(Piece(index, at - filled, 2**taken - 1 << filled))
            at += taken
            filled = (filled + taken) % bits
            if not filled:
                quads.append(leftovers)
                leftovers = []
    return quads


def _shifted(value: Value, right: int) -> Value:
    return value >> right if right >= 0 else value << -right


def read_quads(pointer: Value, bits: int) -> Iterator[Value]:
    """A group's codes. Each quad is read only when it is asked for, so that few registers are taken."""
    load = functools.cache(lambda index: (pointer + index * VECTOR).load(INTS))
    for quad in pieces(bits):
        parts = [_shifted(load(piece.vector), piece.shift) & piece.mask * ONES for piece in quad]
        yield functools.reduce(operator.or_, parts)


def write_quads(pointer: Value, bits: int, quads: list[Value]) -> None:
    vectors = [constant(0, INTS)] * bits
    for quad, own in zip(quads, pieces(bits), strict=True):
        for piece in own:
            vectors[piece.vector] |= _shifted(quad & piece.mask * ONES, -piece.shift)
    for index, packed in enumerate(vectors):
        (pointer + index * VECTOR).store(packed)


def _group(format: Format, block: Value, group: Any) -> Value:
    return block + ((format.size - len(format.codes)) * TILE + group * format.bits * VECTOR)


def unpack(format: Format, block: Value, group: Any) -> Iterator[Value]:
    """The q of a group of a packed block, as eight quads."""
    for quad in read_quads(_group(format, block, group), format.bits):
        yield look_up_bytes(format.values, quad) if format.values else quad


def _units(format: Format) -> Iterator[tuple[int, Any]]:
    """The offset and type of each part of a block that is interleaved as one."""
    at = 0
    while at < format.size:
        kind = i32 if at in format.words else i8 if format.size % 2 else i16
        yield at, kind
        at += kind.width // 8


def _rearrange(format: Format, target: Value, interleaved: Value) -> None:
    others = (unit for unit in _units(format) if unit[0] not in format.codes)
    for at, kind in others:
        place = at if at < format.codes.start else at - len(format.codes)
        (target + place * TILE).store((interleaved + at * TILE).load(vector(kind, TILE)))
    decoded = format.decode(Block(interleaved))
    for group in loop(format.weights // 32):
        write_quads(_group(format, target, group), format.bits, list(decoded.quads(group)))


@functools.cache
def pack_kernel(format: Format) -> GeneratedKernel:
    def pack(task: int, tasks: int, target: Bytes, raw: Bytes, rows: int, row_size: int) -> None:
        """A last tile that lacks rows repeats the last one."""
        for tile in share((rows + TILE - 1) // TILE, task, tasks):
            for index in loop(row_size // format.size):
                offset = (tile * row_size + index * format.size) * TILE
                interleaved = stack(i8, format.size * TILE) if format.codes else target + offset
                for lane in loop(TILE):
                    for line in range(0, format.size, 64):  # of the next tile, in the file's order
                        prefetch(raw + (offset + row_size * TILE + lane * format.size + line))
                    source = raw + (minimum(tile * TILE + lane, rows - 1) * row_size + index * format.size)
                    for at, kind in _units(format):
                        (interleaved + lane * (kind.width // 8) + at * TILE).store((source + at).load(kind))
                if format.codes:
                    _rearrange(format, target + offset, interleaved)

    return GeneratedKernel(pack, lambda *_: None, f"_{format.type.name}")  # twins read the file's own layout
