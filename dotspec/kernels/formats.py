"""Weight formats: how to read each GGUF block, for LANES rows at once.

Weights keep GGUF's bits. Packing only interleaves them: a *tile* is LANES rows, and each field of a block is
followed by the same field of the tile's other rows. A field at byte `at` of the block is therefore one vector at
byte `at * LANES`, and an unpacker reads like the scalar decoder of its format.

A quantized block is one or more *groups* of 32 weights, and weight = scale * (q - zero) - minimum.
`unpack(block, group)` returns the group's q as quads of bytes, then its scale, then its minimum.

Some formats give each *half* of a group a small integer factor: weight = scale * factor * (q - zero) - minimum.
Their `unpack(block, half)` returns q, the factor, the scale, which is the same for both halves, and the minimum.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from dotspec.kernels import codebooks
from dotspec.kernels.fields import Group, Half, byte, byte_table, bytes4, bytes16, bytes32, join
from dotspec.kernels.simd import (
    LANES,
    Bytes,
    Vector,
    from_bits,
    jit,
    load,
    load_bytes,
    load_halves,
    load_shorts,
    to_floats,
)

NIBBLES, TWO_BITS, ONE_BIT = 0x0F0F0F0F, 0x03030303, 0x01010101  # masks for the four bytes of a quad

# Tables hold their values plus 128.
iq4_values = byte_table([128 + v for v in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)])
doubled_fp4_values = byte_table([128 + sign * v for sign in (1, -1) for v in (0, 1, 2, 3, 4, 6, 8, 12)])


@jit
def nibbles(field: Bytes) -> Vector:
    """32 values in 16 bytes: the low halves come first."""
    packed = bytes16(field)
    return join(packed & NIBBLES, packed >> 4 & NIBBLES)


@jit
def fifth_bits(field: Bytes) -> Vector:
    """32 bits in 4 bytes, each moved to bit 4 of a byte of its own."""
    bits = bytes4(field)
    bits = join(bits, bits >> 4)
    bits = join(bits, bits >> 8)
    return (join(bits, bits >> 16) & 15) * 0x02040810 & 0x10101010


def q8_0(block: Bytes, group: int) -> Group:
    """scale f16, 32 int8."""
    return bytes32(block + 2 * LANES) ^ 0x80808080, load_halves(block), 0


def q4_0(block: Bytes, group: int) -> Group:
    """scale f16, 16 bytes of nibbles."""
    return nibbles(block + 2 * LANES), load_halves(block), 0


def q4_1(block: Bytes, group: int) -> Group:
    """scale f16, offset f16, 16 bytes of nibbles."""
    return nibbles(block + 4 * LANES), load_halves(block), 0.0 - load_halves(block + 2 * LANES)


def q5_0(block: Bytes, group: int) -> Group:
    """scale f16, 32 fifth bits, 16 bytes of nibbles."""
    return nibbles(block + 6 * LANES) | fifth_bits(block + 2 * LANES), load_halves(block), 0


def q5_1(block: Bytes, group: int) -> Group:
    """scale f16, offset f16, 32 fifth bits, 16 bytes of nibbles."""
    q = nibbles(block + 8 * LANES) | fifth_bits(block + 4 * LANES)
    return q, load_halves(block), 0.0 - load_halves(block + 2 * LANES)


@jit
def k_scales(block: Bytes, group: int) -> tuple[Vector, Vector]:
    """Two f16 factors, then 12 bytes that hold a 6-bit scale and a 6-bit minimum for each of 8 groups."""
    scales, minimums, rest = bytes4(block + 4 * LANES), bytes4(block + 8 * LANES), bytes4(block + 12 * LANES)
    if group >= 4:
        scales = rest & NIBBLES | scales >> 2 & 0x30303030
        minimums = rest >> 4 & NIBBLES | minimums >> 2 & 0x30303030
    shift = 8 * (group & 3)
    scale, minimum = to_floats(scales >> shift & 63), to_floats(minimums >> shift & 63)
    return load_halves(block) * scale, load_halves(block + 2 * LANES) * minimum


def q4_k(block: Bytes, group: int) -> Group:
    """16 bytes of scales, then 128 of nibbles: each run of 32 bytes holds two groups."""
    scale, minimum = k_scales(block, group)
    return bytes32(block + (16 + 32 * (group >> 1)) * LANES) >> 4 * (group & 1) & NIBBLES, scale, minimum


def q5_k(block: Bytes, group: int) -> Group:
    """As Q4_K, with 32 bytes of fifth bits before the nibbles: one bit of each byte for each group."""
    scale, minimum = k_scales(block, group)
    low = bytes32(block + (48 + 32 * (group >> 1)) * LANES) >> 4 * (group & 1) & NIBBLES
    return low | (bytes32(block + 16 * LANES) >> group & ONE_BIT) << 4, scale, minimum


@jit
def bit_pairs(field: Bytes, half: int) -> Vector:
    """256 two-bit values in 64 bytes: each run of 32 bytes holds eight halves."""
    return bytes16(field + (32 * (half >> 3) + 16 * (half & 1)) * LANES) >> (half & 6) & TWO_BITS


def q6_k(block: Bytes, half: int) -> Half:
    """128 bytes of nibbles, 64 of upper bit pairs, 16 int8 factors, scale f16."""
    low = bytes16(block + (64 * (half >> 3) + 16 * (half & 3)) * LANES) >> (half & 4) & NIBBLES
    factor = (byte(block + 192 * LANES, half) ^ 128) - 128
    return low | bit_pairs(block + 128 * LANES, half) << 4, factor, load_halves(block + 208 * LANES), 0


def q2_k(block: Bytes, half: int) -> Half:
    """16 bytes with a 4-bit factor and minimum each, 64 of bit pairs, an f16 scale for each of the two."""
    both = byte(block, half)
    minimum = load_halves(block + 82 * LANES) * to_floats(both >> 4)
    return bit_pairs(block + 16 * LANES, half), both & 15, load_halves(block + 80 * LANES), minimum


def q3_k(block: Bytes, half: int) -> Half:
    """32 bytes of third bits, 64 of bit pairs, 12 that hold 16 six-bit factors, scale f16."""
    third = bytes16(block + 16 * (half & 1) * LANES) >> (half >> 1) & ONE_BIT
    low = byte(block + 96 * LANES, half & 7) >> 4 * (half >> 3) & 15
    high = byte(block + 104 * LANES, half & 3) >> 2 * (half >> 2) & 3
    q = bit_pairs(block + 32 * LANES, half) | third << 2
    return q, (low | high << 4) - 32, load_halves(block + 108 * LANES), 0


def iq4_nl(block: Bytes, group: int) -> Group:
    """scale f16, 16 bytes of table indices."""
    return iq4_values(nibbles(block + 2 * LANES)), load_halves(block), 0


def iq4_xs(block: Bytes, group: int) -> Group:
    """factor f16, the upper 2 bits and the lower 4 bits of 8 scales, 128 bytes of table indices."""
    scale = bytes4(block + 4 * LANES) >> 4 * group & 15 | (load_shorts(block + 2 * LANES) >> 2 * group & 3) << 4
    return iq4_values(nibbles(block + (8 + 16 * group) * LANES)), load_halves(block) * to_floats(scale - 32), 0


def mxfp4(block: Bytes, group: int) -> Group:
    """A float's exponent byte as the scale, 16 bytes of 4-bit floats."""
    return doubled_fp4_values(nibbles(block + LANES)), from_bits(load_bytes(block) << 23) * 0.5, 0


# A float format's block is one weight, and `unpack(block)` returns it.


def f32(block: Bytes) -> Vector:
    return load(block)


def f16(block: Bytes) -> Vector:
    return load_halves(block)


def bf16(block: Bytes) -> Vector:
    return from_bits(load_shorts(block) << 16)


@dataclass(frozen=True)
class Format:
    type: Type
    unpack: Any
    words: range  # the bytes of a block that are interleaved 4 at a time; the others go 2 at a time, or alone
    bits: int = 0  # of q; 0 for floats
    zero: int = 0  # without one, the format has minimums
    halves: bool = False

    @property
    def weights(self) -> int:
        """Weights in a block."""
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def size(self) -> int:
        """Bytes in a block."""
        return GGML_QUANT_SIZES[self.type][1]


FORMATS = {
    format.type: format
    for format in (
        Format(Type.F32, f32, range(4)),
        Format(Type.F16, f16, range(0)),
        Format(Type.BF16, bf16, range(0)),
        Format(Type.Q8_0, q8_0, range(2, 34), bits=8, zero=128),
        Format(Type.Q4_0, q4_0, range(2, 18), bits=4, zero=8),
        Format(Type.Q4_1, q4_1, range(4, 20), bits=4),
        Format(Type.Q5_0, q5_0, range(2, 22), bits=5, zero=16),
        Format(Type.Q5_1, q5_1, range(4, 24), bits=5),
        Format(Type.Q2_K, q2_k, range(80), bits=2, halves=True),
        Format(Type.Q3_K, q3_k, range(108), bits=3, zero=4, halves=True),
        Format(Type.Q4_K, q4_k, range(4, 144), bits=4),
        Format(Type.Q5_K, q5_k, range(4, 176), bits=5),
        Format(Type.Q6_K, q6_k, range(208), bits=6, zero=32, halves=True),
        Format(Type.IQ4_NL, iq4_nl, range(2, 18), bits=8, zero=128),
        Format(Type.IQ4_XS, iq4_xs, range(4, 136), bits=8, zero=128),
        Format(Type.MXFP4, mxfp4, range(1, 17), bits=8, zero=128),
        Format(Type.IQ1_S, codebooks.iq1_s, range(2, 34), bits=5, zero=16),
        Format(Type.IQ1_M, codebooks.iq1_m, range(48), bits=5, zero=16, halves=True),
        Format(Type.IQ2_XXS, codebooks.iq2_xxs, range(2, 66), bits=7, zero=64),
        Format(Type.IQ2_XS, codebooks.iq2_xs, range(66, 74), bits=7, zero=64, halves=True),
        Format(Type.IQ2_S, codebooks.iq2_s, range(2, 82), bits=7, zero=64, halves=True),
        Format(Type.IQ3_XXS, codebooks.iq3_xxs, range(2, 98), bits=7, zero=64),
        Format(Type.IQ3_S, codebooks.iq3_s, range(2, 110), bits=5, zero=16),
    )
}
