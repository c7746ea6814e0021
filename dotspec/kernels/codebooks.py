"""The IQ1, IQ2 and IQ3 formats, which store four or eight weights as one index into a codebook.

The codebooks are the gguf package's. Their entries hold only a few distinct magnitudes, so each fits in 16 bits as
*codes*, which are ranks among those. A code and its sign then index a table of bytes. formats.py explains the rest.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gguf import quants

from dotspec.kernels.fields import Group, Half, byte, byte_table, bytes4, join, short_table
from dotspec.kernels.simd import LANES, Bytes, Vector, from_half_bits, jit, load_halves, load_shorts, to_floats


def _codebook(kind: Any) -> Any:
    """From indices to quads of codes. With eight weights to an entry, the second quad lies two bits above the first."""
    kind.init_grid()
    codes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    places = np.array([0, 8, 4, 12, 2, 10, 6, 14])  # so that one shift brings a nibble to the bottom of every byte
    entry = short_table(kind.__name__, (codes << places[: codes.shape[1]]).sum(1).tolist())

    def quads(index: Vector) -> Vector:
        nibbles = entry(index)
        return nibbles | nibbles << 12

    return jit(quads)


def _signed_values(kind: Any, zero: int) -> Any:
    """From two quads of codes and their `signs` to two quads of q."""
    magnitudes = np.resize(kind.grid_map, 8)
    values = byte_table((zero + np.concatenate([magnitudes, -magnitudes])).tolist())
    mask = 0x03030303 if len(kind.grid_map) <= 4 else 0x07070707

    def q(first: Vector, second: Vector, signs: Vector) -> Vector:
        return values(join(first & mask | signs << 3 & 0x08080808, second & mask | signs >> 1 & 0x08080808))

    return jit(q)


book_iq1, book_iq2_xxs, book_iq2_xs, book_iq2_s, book_iq3_xxs, book_iq3_s = map(
    _codebook, (quants.IQ1_S, quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S)
)
iq2_values, iq3_xxs_values = _signed_values(quants.IQ2_XS, 64), _signed_values(quants.IQ3_XXS, 64)
iq3_s_values = _signed_values(quants.IQ3_S, 16)


@jit
def spread(bits: Vector) -> Vector:
    """Seven signs: the first four to bit 0 of each byte, the next to bit 4."""
    return (bits & 127) * 0x00204081 & 0x11111111


@jit
def eight_signs(bits: Vector) -> Vector:
    return spread(bits) | (bits & 128) << 21


@jit
def seven_signs(bits: Vector) -> Vector:
    """The eighth makes their sum even. The product adds them all up in the top nibble."""
    return spread(bits) | spread(bits) * 0x11111111 & 0x10000000


@jit
def odd(bits: Vector) -> Vector:
    return bits << 1 | 1


@jit
def iq2_eight(codes: Vector, signs: Vector) -> Vector:
    return iq2_values(codes, codes >> 2, signs)


@jit
def iq2_xxs_eight(indices: Vector, signs: Vector, i: int) -> Vector:
    return iq2_eight(book_iq2_xxs(indices >> 8 * i & 255), seven_signs(signs >> 7 * i))


def iq2_xxs(block: Bytes, group: int) -> Group:
    """scale f16, then for each group four indices, and a word with four times 7 signs and a 4-bit factor."""
    indices, rest = bytes4(block + (2 + 8 * group) * LANES), bytes4(block + (6 + 8 * group) * LANES)
    first = join(iq2_xxs_eight(indices, rest, 0), iq2_xxs_eight(indices, rest, 1))
    second = join(iq2_xxs_eight(indices, rest, 2), iq2_xxs_eight(indices, rest, 3))
    return join(first, second), load_halves(block) * 0.125 * to_floats(odd(rest >> 28)), 0


@jit
def nibble(field: Bytes, i: int) -> Vector:
    return bytes4(field + (i >> 3) * 4 * LANES) >> 4 * (i & 7) & 15


@jit
def iq2_xs_eight(block: Bytes, i: int) -> Vector:
    both = load_shorts(block + (2 + 2 * i) * LANES)
    return iq2_eight(book_iq2_xs(both & 511), seven_signs(both >> 9))


def iq2_xs(block: Bytes, half: int) -> Half:
    """scale f16, 32 shorts with a 9-bit index and 7 signs each, 16 four-bit factors."""
    q = join(iq2_xs_eight(block, 2 * half), iq2_xs_eight(block, 2 * half + 1))
    return q, odd(nibble(block + 66 * LANES, half)), load_halves(block) * 0.125, 0


@jit
def iq2_s_eight(block: Bytes, i: int) -> Vector:
    index = byte(block + 2 * LANES, i) | (byte(block + 66 * LANES, i >> 2) >> 2 * (i & 3) & 3) << 8
    return iq2_eight(book_iq2_s(index), eight_signs(byte(block + 34 * LANES, i)))


def iq2_s(block: Bytes, half: int) -> Half:
    """scale f16, 32 low bytes of indices, 32 bytes of signs, 8 with the indices' upper bit pairs, 16 4-bit factors."""
    q = join(iq2_s_eight(block, 2 * half), iq2_s_eight(block, 2 * half + 1))
    return q, odd(nibble(block + 74 * LANES, half)), load_halves(block) * 0.125, 0


@jit
def iq3_xxs_eight(block: Bytes, i: int, signs: Vector) -> Vector:
    first, second = byte(block + 2 * LANES, 2 * i), byte(block + 2 * LANES, 2 * i + 1)
    return iq3_xxs_values(book_iq3_xxs(first), book_iq3_xxs(second), seven_signs(signs >> 7 * (i & 3)))


def iq3_xxs(block: Bytes, group: int) -> Group:
    """scale f16, 64 indices, then for each group a word with four times 7 signs and a 4-bit factor."""
    rest, i = bytes4(block + (66 + 4 * group) * LANES), 4 * group
    first = join(iq3_xxs_eight(block, i, rest), iq3_xxs_eight(block, i + 1, rest))
    second = join(iq3_xxs_eight(block, i + 2, rest), iq3_xxs_eight(block, i + 3, rest))
    return join(first, second), load_halves(block) * 0.25 * to_floats(odd(rest >> 28)), 0


@jit
def iq3_s_eight(block: Bytes, i: int) -> Vector:
    ninth = byte(block + 66 * LANES, i >> 2) >> 2 * (i & 3)
    first = byte(block + 2 * LANES, 2 * i) | ninth << 8 & 256
    second = byte(block + 2 * LANES, 2 * i + 1) | ninth << 7 & 256
    return iq3_s_values(book_iq3_s(first), book_iq3_s(second), eight_signs(byte(block + 74 * LANES, i)))


def iq3_s(block: Bytes, group: int) -> Group:
    """scale f16, 64 low bytes of indices, their 64 ninth bits, 32 bytes of signs, 8 four-bit factors."""
    first = join(iq3_s_eight(block, 4 * group), iq3_s_eight(block, 4 * group + 1))
    second = join(iq3_s_eight(block, 4 * group + 2), iq3_s_eight(block, 4 * group + 3))
    return join(first, second), load_halves(block) * to_floats(odd(nibble(block + 106 * LANES, group))), 0


@jit
def iq1_eight(low: Vector, high: Vector, is_below: Vector) -> Vector:
    """The weights are -1, 0 or 1, all an eighth above or below that. So q counts eighths, and 16 is zero."""
    codes, shift = book_iq1(low | (high & 7) << 8), 0x09090909 - (is_below & 1) * 0x02020202
    return join((codes << 3 & 0x18181818) + shift, (codes << 1 & 0x18181818) + shift)


def iq1_s(block: Bytes, group: int) -> Group:
    """scale f16, 32 low bytes of indices, then for each group a short: four times 3 more bits, a factor, the shift."""
    low, rest = bytes4(block + (2 + 4 * group) * LANES), load_shorts(block + (34 + 2 * group) * LANES)
    first = join(iq1_eight(low & 255, rest, rest >> 15), iq1_eight(low >> 8 & 255, rest >> 3, rest >> 15))
    second = join(iq1_eight(low >> 16 & 255, rest >> 6, rest >> 15), iq1_eight(low >> 24, rest >> 9, rest >> 15))
    return join(first, second), load_halves(block) * 0.125 * to_floats(odd(rest >> 12 & 7)), 0


def iq1_m(block: Bytes, half: int) -> Half:
    """32 low bytes of indices, 32 nibbles with 3 more bits and the shift, 4 shorts.

    Each short has four 3-bit factors, and on top a quarter of the f16 scale.
    """
    high, shorts = byte(block + 32 * LANES, half), block + 48 * LANES
    first = iq1_eight(byte(block, 2 * half), high, high >> 3)
    second = iq1_eight(byte(block, 2 * half + 1), high >> 4, high >> 7)
    factor = load_shorts(shorts + (half >> 2) * 2 * LANES) >> 3 * (half & 3) & 7
    scale = load_shorts(shorts) >> 12 | load_shorts(shorts + 2 * LANES) >> 8 & 0xF0
    scale |= load_shorts(shorts + 4 * LANES) >> 4 & 0xF00 | load_shorts(shorts + 6 * LANES) & 0xF000
    return join(first, second), odd(factor), from_half_bits(scale) * 0.125, 0
