"""The layout of weights in memory, and the kernel that puts them there.

Packed weights have the file's bits and the file's size. The rows of a tile are interleaved (fields.py), and then each
block's bits are moved into the order that is quickest to read: first its scales, then its groups one after another.

A group of b-bit codes is b vectors. Each of their bytes holds as many whole codes as fit. The bits left over, taken
together, hold the remaining ones. For Q6_K that makes three vectors of four quads:

    x = ..aaaaaa     y = ..bbbbbb     z = ..cccccc          d = (x >> 6 ^ y >> 4 ^ z >> 2) & 63

Those shifts drag in bits of whole codes too. Packing knows which, and flips the leftover bits to cancel them, so
unpacking needs only one mask.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from dotspec.kernels.codegen import GeneratedKernel, Value, constant, loop, minimum, prefetch, share, stack, vector
from dotspec.kernels.fields import INT_VECTOR, ONES, TILE, Fields, look_up_bytes
from dotspec.kernels.formats import Format
from dotspec.kernels.simd import Bytes, i8, i16, i32

VECTOR = 4 * TILE  # bytes


class Piece(NamedTuple):
    """Some bits of a quad's codes, and where they are kept."""

    vector: int
    shift: int  # how much higher they lie in its bytes than in the codes
    mask: int  # of those bits in a code


@functools.cache
def _pieces(bits: int) -> list[list[Piece]]:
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


def read_quads(pointer: Value, bits: int) -> Iterator[Value]:
    """A group's codes. Each vector is loaded only when it is needed, and used up at once, to take few registers."""
    quads = _pieces(bits)
    sums: dict[int, Value] = {}  # by quad, of its pieces so far
    for index in range(bits):
        packed = (pointer + index * VECTOR).load(INT_VECTOR)
        for i, quad in enumerate(quads):
            for piece in quad:
                if piece.vector == index:
                    sums[i] = sums[i] ^ packed >> piece.shift if i in sums else packed >> piece.shift
        yield from (sums[i] & (2**bits - 1) * ONES for i, quad in enumerate(quads) if quad[-1].vector == index)


def _write_quads(pointer: Value, bits: int, quads: list[Value]) -> None:
    vectors = [constant(0, INT_VECTOR)] * bits
    whole_first = sorted(zip(_pieces(bits), quads, strict=True), key=lambda pair: len(pair[0]))
    for own, quad in whole_first:
        dragged = functools.reduce(operator.xor, [vectors[piece.vector] >> piece.shift for piece in own])
        for piece in own:
            vectors[piece.vector] |= ((quad ^ dragged) & piece.mask * ONES) << piece.shift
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
    decoded = format.decode(Fields(interleaved))
    for group in loop(format.weights // 32):
        _write_quads(_group(format, target, group), format.bits, list(decoded.quads(group)))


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
