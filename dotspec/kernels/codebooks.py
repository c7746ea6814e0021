"""The IQ1, IQ2 and IQ3 formats, which store four or eight weights as one index into a codebook.

The codebooks are the gguf package's. Their entries hold only a few distinct magnitudes, so each fits in 16 bits as
*ranks* among those. A rank and its sign then index a table of bytes. A format's zero is its largest magnitude.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import quants

from dotspec.kernels.codegen import Value
from dotspec.kernels.fields import (
    ONES,
    Block,
    Decoded,
    byte,
    from_half,
    look_up_bytes,
    look_up_shorts,
    look_up_words,
)
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import i16, i32


def ranks(kind: Any, index: Value) -> Value:
    """An entry's ranks, one at the bottom of each byte. With eight weights, the second four lie two bits higher."""
    kind.init_grid()
    grid = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    places = np.array([0, 8, 4, 12, 2, 10, 6, 14])  # so that one shift brings a nibble to the bottom of every byte
    shorts = (grid << places[: grid.shape[1]]).sum(1)
    if ISA.register == 16:
        found = look_up_shorts(shorts.tolist(), index.to(i16)).to(i32)
        return found | found << 12
    return look_up_words(kind.__name__, (shorts | shorts << 12).tolist(), index)


def signed(kind: Any, first: Value, second: Value, signs: Value) -> Iterator[Value]:
    """Two quads of q from their ranks, and their signs as `spread` leaves them."""
    magnitudes = np.resize(kind.grid_map, 8)
    values = (magnitudes.max() + np.concatenate([magnitudes, -magnitudes])).tolist()
    mask = (3 if len(kind.grid_map) <= 4 else 7) * ONES
    yield look_up_bytes(values, first & mask | signs << 3 & 8 * ONES)
    yield look_up_bytes(values, second & mask | signs >> 1 & 8 * ONES)


def spread(bits: Value) -> Value:
    """Seven signs: the first four to bit 0 of each byte, the next to bit 4."""
    return (bits & 127) * 0x00204081 & 0x11111111


def eight_signs(bits: Value) -> Value:
    return spread(bits) | (bits & 128) << 21


def seven_signs(bits: Value) -> Value:
    """The eighth makes their sum even. The product adds them all up in the top nibble."""
    seven = spread(bits)
    return seven | seven * 0x11111111 & 0x10000000


def odd(bits: Value) -> Value:
    return bits << 1 | 1


def odd_nibbles(block: Block, at: int, count: int) -> list[Value]:
    return [odd(block.word(at + 4 * (i // 8)) >> 4 * (i % 8) & 15) for i in range(count)]


def group_byte(block: Block, at: int, group: Any) -> Value:
    """A group's own byte, of eight. Other bits lie above it."""
    return block.word(at + (group & 4)) >> 8 * (group & 3)


def iq2_eight(kind: Any, index: Value, signs: Value) -> Iterator[Value]:
    found = ranks(kind, index)
    return signed(kind, found, found >> 2, signs)


def iq2_xxs(block: Block) -> Decoded:
    """scale f16, then for each group four indices, and a word with four times 7 signs and a 4-bit factor."""

    def quads(group: Any) -> Iterator[Value]:
        for i in range(4):
            signs = seven_signs(block.word(6 + 8 * group) >> 7 * i)
            yield from iq2_eight(quants.IQ2_XXS, byte(block.word(2 + 8 * group), i), signs)

    return Decoded(quads, block.half(0) * 0.125, [odd(block.word(6 + 8 * group) >> 28) for group in range(8)])


def iq2_xs(block: Block) -> Decoded:
    """scale f16, 32 shorts with a 9-bit index and 7 signs each, 16 four-bit factors."""

    def quads(group: Any) -> Iterator[Value]:
        for i in range(4):
            both = block.word(2 + 8 * group + 4 * (i // 2)) >> 16 * (i % 2)
            yield from iq2_eight(quants.IQ2_XS, both & 511, seven_signs(both >> 9))

    return Decoded(quads, block.half(0) * 0.125, odd_nibbles(block, 66, 16))


def iq2_s(block: Block) -> Decoded:
    """scale f16, 32 low bytes of indices, 32 bytes of signs, 8 with the indices' upper bit pairs, 16 4-bit factors."""

    def quads(group: Any) -> Iterator[Value]:
        upper = group_byte(block, 66, group)
        for i in range(4):
            index = byte(block.word(2 + 4 * group), i) | upper << 8 - 2 * i & 0x300
            yield from iq2_eight(quants.IQ2_S, index, eight_signs(block.word(34 + 4 * group) >> 8 * i))

    return Decoded(quads, block.half(0) * 0.125, odd_nibbles(block, 74, 16))


def iq3_xxs(block: Block) -> Decoded:
    """scale f16, 64 indices, then for each group a word with four times 7 signs and a 4-bit factor."""

    def quad_ranks(group: Any, i: int) -> Value:
        return ranks(quants.IQ3_XXS, byte(block.word(2 + 8 * group + (i & 4)), i & 3))

    def quads(group: Any) -> Iterator[Value]:
        for i in range(4):
            signs = seven_signs(block.word(66 + 4 * group) >> 7 * i)
            yield from signed(quants.IQ3_XXS, quad_ranks(group, 2 * i), quad_ranks(group, 2 * i + 1), signs)

    return Decoded(quads, block.half(0) * 0.25, [odd(block.word(66 + 4 * group) >> 28) for group in range(8)])


def iq3_s(block: Block) -> Decoded:
    """scale f16, 64 low bytes of indices, their 64 ninth bits, 32 bytes of signs, 8 four-bit factors."""

    def quad_ranks(group: Any, i: int) -> Value:
        ninth = group_byte(block, 66, group) << 8 - i & 256
        return ranks(quants.IQ3_S, byte(block.word(2 + 8 * group + (i & 4)), i & 3) | ninth)

    def quads(group: Any) -> Iterator[Value]:
        for i in range(4):
            signs = eight_signs(block.word(74 + 4 * group) >> 8 * i)
            yield from signed(quants.IQ3_S, quad_ranks(group, 2 * i), quad_ranks(group, 2 * i + 1), signs)

    return Decoded(quads, block.half(0), odd_nibbles(block, 106, 8))


def iq1_eight(low: Value, high: Value, is_below: Value) -> Iterator[Value]:
    """The weights are -1, 0 or 1, all an eighth above or below that. So q counts eighths, and 9 is zero."""
    found = ranks(quants.IQ1_S, low | (high & 7) << 8)
    shift = (is_below & 1 ^ 1) * (2 * ONES)
    yield found << 3 & 24 * ONES | shift
    yield found << 1 & 24 * ONES | shift


def iq1_s(block: Block) -> Decoded:
    """scale f16, 32 low bytes of indices, then for each group a short: four times 3 more bits, a factor, the shift."""

    def quads(group: Any) -> Iterator[Value]:
        rest = block.short(34 + 2 * group)
        for i in range(4):
            yield from iq1_eight(byte(block.word(2 + 4 * group), i), rest >> 3 * i, rest >> 15)

    return Decoded(quads, block.half(0) * 0.125, [odd(block.short(34 + 2 * group) >> 12 & 7) for group in range(8)])


def iq1_m(block: Block) -> Decoded:
    """32 low bytes of indices, 32 nibbles with 3 more bits and the shift, 4 shorts.

    Each short has four 3-bit factors, and on top a quarter of the f16 scale.
    """

    def quads(group: Any) -> Iterator[Value]:
        rest = block.word(32 + 2 * (group & 6)) >> 16 * (group & 1)
        for i in range(4):
            yield from iq1_eight(byte(block.word(4 * group), i), rest >> 4 * i, rest >> 4 * i + 3)

    shorts = [block.short(48 + 2 * i) for i in range(4)]
    scale = shorts[0] >> 12 | shorts[1] >> 8 & 0xF0 | shorts[2] >> 4 & 0xF00 | shorts[3] & 0xF000
    factors = [odd(short >> 3 * i & 7) for short in shorts for i in range(4)]
    return Decoded(quads, from_half(scale.to(i16)) * 0.125, factors)
