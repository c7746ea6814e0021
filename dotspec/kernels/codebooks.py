"""The IQ1, IQ2 and IQ3 formats, which store four or eight weights as one index into a codebook.

The codebooks are the gguf package's. Their entries hold only a few distinct magnitudes, so a weight fits in a nibble as
its *rank* among those and its sign, which then index a table of bytes. A format's zero is its largest magnitude.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gguf import quants

from dotspec.kernels.codegen import Value, loop, stack
from dotspec.kernels.fields import (
    INT_VECTOR,
    NIBBLES,
    ONES,
    Decoded,
    Fields,
    from_half,
    look_up_bytes,
    look_up_pairs,
    two_shorts,
)
from dotspec.kernels.simd import i16


def look_up(kind: Any, indices: Callable[[Value], list[Value]]) -> Callable[[Value, int], Value]:
    """Look a whole block up. `indices(group)` gives a group's indices, two to a lane as int16.

    The result gives ranks for (group, i): those of quad 2i in the low nibbles, and of the next quad in the high ones.
    Each stage has a loop of its own, as the scalar loads and the vector work hold each other up when they are mixed.
    """
    kind.init_grid()
    grid = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    entries = (grid << np.array([0, 8, 16, 24, 4, 12, 20, 28])[: grid.shape[1]]).sum(1)
    count = 32 // grid.shape[1]  # of indices in a group
    pairs = stack(INT_VECTOR, 8 * count // 2)
    for group in loop(8):
        for i, pair in enumerate(indices(group)):
            (pairs + group * (count // 2) + i).store(pair)
    found = look_up_pairs(kind.__name__, entries.tolist(), pairs, 8 * count // 2)
    if count == 4:
        return lambda group, i: found[4 * group + i]
    return lambda group, i: found[8 * group + 2 * i] | found[8 * group + 2 * i + 1] << 4


def signed(kind: Any, ranks: Callable[[Value, int], Value], signs: Callable[[Value, int], Value]) -> Any:
    """A block's `quads`, given the ranks and the signs of each eight weights."""
    magnitudes = np.resize(kind.grid_map, 8)
    values = (magnitudes.max() + np.concatenate([magnitudes, -magnitudes])).tolist()

    def quads(group: Value) -> Iterator[Value]:
        for i in range(4):
            nibbles = ranks(group, i) | signs(group, i)
            yield look_up_bytes(values, nibbles & NIBBLES)
            yield look_up_bytes(values, nibbles >> 4 & NIBBLES)

    return quads


def spread(bits: Value) -> Value:
    """Seven signs: the first four to the tops of the low nibbles, the next to those of the high ones."""
    return (bits & 127) * (0x00204081 << 3) & 0x88888888


def eight_signs(bits: Value) -> Value:
    return spread(bits) | bits << 24 & 0x80000000


def seven_signs(bits: Value) -> Value:
    """The eighth makes their sum even. The product adds them all up in the top bit."""
    seven = spread(bits)
    return seven | seven * 0x11111111 & 0x80000000


def indices_of(lows: list[Value], highs: Value | None = None, width: int = 0, step: int = 0) -> list[Value]:
    """From words of low bytes, and `width` more bits for each index, which lie `step` bits apart in `highs`."""
    pairs = [two_shorts(word, first) for word in lows for first in (0, 2)]
    if highs is None:
        return pairs
    highs = highs & 0xFFFF | highs >> step << 16
    return [pair | highs << 8 - 2 * step * i & (2**width - 1) * 0x01000100 for i, pair in enumerate(pairs)]


def odd(bits: Value) -> Value:
    return bits << 1 | 1


def odd_nibbles(block: Fields, at: int, count: int) -> list[Value]:
    """The factors 2n + 1 for a field of nibbles n."""
    words = block.words(at, count // 8)
    halves = [[word << 1 & 30 * ONES | ONES, word >> 3 & 30 * ONES | ONES] for word in words]
    return [half >> 8 * i for both in halves for i in range(4) for half in both]


def group_byte(block: Fields, at: int, group: Value) -> Value:
    """A group's own byte, of eight. Other bits lie above it."""
    return block.word(at + (group & 4)) >> 8 * (group & 3)


def iq2_xxs(block: Fields) -> Decoded:
    """scale f16, then for each group four indices, and a word with four times 7 signs and a 4-bit factor."""
    ranks = look_up(quants.IQ2_XXS, lambda group: indices_of([block.word(2 + 8 * group)]))
    quads = signed(quants.IQ2_XXS, ranks, lambda group, i: seven_signs(block.word(6 + 8 * group) >> 7 * i))
    return Decoded(quads, block.half(0) * 0.125, [odd(block.word(6 + 8 * group) >> 28) for group in range(8)])


def iq2_xs(block: Fields) -> Decoded:
    """scale f16, 32 shorts with a 9-bit index and 7 signs each, 16 four-bit factors."""

    def shorts(group: Value, i: int) -> Value:
        return block.word(2 + 8 * group + 4 * i)

    ranks = look_up(quants.IQ2_XS, lambda group: [shorts(group, i) & 0x01FF01FF for i in range(2)])
    quads = signed(quants.IQ2_XS, ranks, lambda group, i: seven_signs(shorts(group, i // 2) >> 9 + 16 * (i % 2)))
    return Decoded(quads, block.half(0) * 0.125, odd_nibbles(block, 66, 16))


def iq2_s(block: Fields) -> Decoded:
    """scale f16, 32 low bytes of indices, 32 bytes of signs, 8 with the indices' upper bit pairs, 16 4-bit factors."""
    ranks = look_up(quants.IQ2_S, lambda g: indices_of([block.word(2 + 4 * g)], group_byte(block, 66, g), 2, 2))
    quads = signed(quants.IQ2_S, ranks, lambda group, i: eight_signs(block.word(34 + 4 * group) >> 8 * i))
    return Decoded(quads, block.half(0) * 0.125, odd_nibbles(block, 74, 16))


def iq3_xxs(block: Fields) -> Decoded:
    """scale f16, 64 indices, then for each group a word with four times 7 signs and a 4-bit factor."""
    ranks = look_up(quants.IQ3_XXS, lambda group: indices_of(block.words(2 + 8 * group, 2)))
    quads = signed(quants.IQ3_XXS, ranks, lambda group, i: seven_signs(block.word(66 + 4 * group) >> 7 * i))
    return Decoded(quads, block.half(0) * 0.25, [odd(block.word(66 + 4 * group) >> 28) for group in range(8)])


def iq3_s(block: Fields) -> Decoded:
    """scale f16, 64 low bytes of indices, their 64 ninth bits, 32 bytes of signs, 8 four-bit factors."""
    ranks = look_up(quants.IQ3_S, lambda g: indices_of(block.words(2 + 8 * g, 2), group_byte(block, 66, g), 1, 1))
    quads = signed(quants.IQ3_S, ranks, lambda group, i: eight_signs(block.word(74 + 4 * group) >> 8 * i))
    return Decoded(quads, block.half(0), odd_nibbles(block, 106, 8))


def shifted(ranks: Callable[[Value, int], Value], is_below: Callable[[Value, int], Value]) -> Any:
    """IQ1's `quads`. The weights are -1, 0 or 1, all an eighth above or below that. So q counts eighths, from -9."""

    def quads(group: Value) -> Iterator[Value]:
        for i in range(4):
            found = ranks(group, i)
            shift = (is_below(group, i) & 1 ^ 1) * (2 * ONES)
            yield found << 3 & 24 * ONES | shift
            yield found >> 1 & 24 * ONES | shift

    return quads


def iq1_s(block: Fields) -> Decoded:
    """scale f16, 32 low bytes of indices, then for each group a short: four times 3 more bits, a factor, the shift."""
    ranks = look_up(quants.IQ1_S, lambda g: indices_of([block.word(2 + 4 * g)], block.short(34 + 2 * g), 3, 3))
    quads = shifted(ranks, lambda group, _: block.short(34 + 2 * group) >> 15)
    return Decoded(quads, block.half(0) * 0.125, [odd(block.short(34 + 2 * group) >> 12 & 7) for group in range(8)])


def iq1_m(block: Fields) -> Decoded:
    """32 low bytes of indices, 32 nibbles with 3 more bits and the shift, 4 shorts.

    Each short has four 3-bit factors, and on top a quarter of the f16 scale.
    """
    ranks = look_up(quants.IQ1_S, lambda g: indices_of([block.word(4 * g)], block.short(32 + 2 * g), 3, 4))
    quads = shifted(ranks, lambda group, i: block.short(32 + 2 * group) >> 4 * i + 3)
    shorts = [block.short(48 + 2 * i) for i in range(4)]
    scale = shorts[0] >> 12 | shorts[1] >> 8 & 0xF0 | shorts[2] >> 4 & 0xF00 | shorts[3] & 0xF000
    factors = [odd(short >> 3 * i & 7) for short in shorts for i in range(4)]
    return Decoded(quads, from_half(scale.to(i16)) * 0.125, factors)
