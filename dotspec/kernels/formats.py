"""Weight formats: how to decode each of GGUF's blocks.

Each function reads like the scalar decoder of its format, and works on a whole tile of rows (fields.py). It runs while
a kernel is generated, so its lists and loops cost nothing later.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from dotspec.kernels import codebooks
from dotspec.kernels.codegen import Value
from dotspec.kernels.fields import NIBBLES, ONES, Decoded, Fields, two_shorts
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import f32

TWO_BITS = 3 * ONES

# x86 multiplies unsigned weights, and the others signed ones. That matters only to values that fill a byte.
BIAS = 128 if ISA.is_x86 else 0
IQ4_VALUES = tuple(BIAS + v for v in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
DOUBLED_FP4_VALUES = tuple(12 + sign * v for sign in (1, -1) for v in (0, 1, 2, 3, 4, 6, 8, 12))


def nibbles(block: Fields, at: Any) -> list[Value]:
    """32 values in 16 bytes: the low halves come first."""
    return [word >> shift & NIBBLES for shift in (0, 4) for word in block.words(at, 4)]


def five_bits(block: Fields, at: int) -> list[Value]:
    """32 fifth bits in 4 bytes, then 16 bytes of nibbles. The product moves four bits each to a byte of its own."""
    fifths = block.word(at)
    return [low | (fifths >> 4 * i & 15) * 0x02040810 & 16 * ONES for i, low in enumerate(nibbles(block, at + 4))]


def q8_0(block: Fields) -> Decoded:
    """scale f16, 32 int8."""
    return Decoded(lambda _: [word ^ BIAS * ONES for word in block.words(2, 8)], block.half(0))


def q4_0(block: Fields) -> Decoded:
    """scale f16, 16 bytes of nibbles. IQ4_NL is the same, with a table."""
    return Decoded(lambda _: nibbles(block, 2), block.half(0))


def q4_1(block: Fields) -> Decoded:
    """scale f16, offset f16, 16 bytes of nibbles."""
    return Decoded(lambda _: nibbles(block, 4), block.half(0), offset=block.half(2))


def q5_0(block: Fields) -> Decoded:
    """scale f16, 32 fifth bits, 16 bytes of nibbles."""
    return Decoded(lambda _: five_bits(block, 2), block.half(0))


def q5_1(block: Fields) -> Decoded:
    """scale f16, offset f16, 32 fifth bits, 16 bytes of nibbles."""
    return Decoded(lambda _: five_bits(block, 4), block.half(0), offset=block.half(2))


def mxfp4(block: Fields) -> Decoded:
    """A float's exponent byte as the scale, 16 bytes of 4-bit floats."""
    return Decoded(lambda _: nibbles(block, 1), (block.byte(0) << 23).view(f32) * 0.5)


def bytes_of(quads: list[Value]) -> list[Value]:
    return [quad >> 8 * i for quad in quads for i in range(4)]


def shorts_of(quads: list[Value]) -> list[Value]:
    return [two_shorts(quad, first) for quad in quads for first in (0, 2)]


def k_scales(block: Fields) -> tuple[Value, list[Value], Value, list[Value]]:
    """scale f16, minimum f16, then 12 bytes with a 6-bit factor for each of the two in each of 8 groups."""
    first, second, rest = block.words(4, 3)
    factors = bytes_of([first & 63 * ONES, rest & NIBBLES | first >> 2 & 48 * ONES])
    minimums = shorts_of([second & 63 * ONES, rest >> 4 & NIBBLES | second >> 2 & 48 * ONES])
    return block.half(0), factors, 0.0 - block.half(2), minimums


def k_nibbles(block: Fields, at: int, group: Any) -> list[Value]:
    """256 nibbles in 128 bytes: each run of 32 bytes holds two groups."""
    return [word >> 4 * (group & 1) & NIBBLES for word in block.words(at + 32 * (group >> 1), 8)]


def k_bit_pairs(block: Fields, at: int, group: Any) -> list[Value]:
    """256 two-bit values in 64 bytes: each run of 32 bytes holds four groups."""
    return [word >> 2 * (group & 3) & TWO_BITS for word in block.words(at + 32 * (group >> 2), 8)]


def k_bits(block: Fields, at: int, group: Any) -> list[Value]:
    """256 bits in 32 bytes: each byte has one for every group."""
    return [word >> group & ONES for word in block.words(at, 8)]


def stacked(lows: list[Value], highs: list[Value], shift: int) -> list[Value]:
    return [low | high << shift for low, high in zip(lows, highs, strict=True)]


def q4_k(block: Fields) -> Decoded:
    """16 bytes of scales, 128 of nibbles."""
    return Decoded(lambda group: k_nibbles(block, 16, group), *k_scales(block))


def q5_k(block: Fields) -> Decoded:
    """16 bytes of scales, 32 of fifth bits, 128 of nibbles."""
    return Decoded(lambda group: stacked(k_nibbles(block, 48, group), k_bits(block, 16, group), 4), *k_scales(block))


def q6_k(block: Fields) -> Decoded:
    """128 bytes of nibbles, in which each run of 64 holds four groups, 64 of bit pairs, 16 int8 factors, scale f16."""

    def quads(group: Any) -> list[Value]:
        lows = [word >> 2 * (group & 2) & NIBBLES for word in block.words(16 * (group & 4) + 32 * (group & 1), 8)]
        return stacked(lows, k_bit_pairs(block, 128, group), 4)

    return Decoded(quads, block.half(208), bytes_of(block.words(192, 4)))


def q2_k(block: Fields) -> Decoded:
    """16 bytes with a 4-bit factor and minimum each, 64 of bit pairs, an f16 scale for each of the two."""
    both = block.words(0, 4)
    factors = bytes_of([word & NIBBLES for word in both])
    minimums = shorts_of([word >> 4 & NIBBLES for word in both])
    return Decoded(lambda group: k_bit_pairs(block, 16, group), block.half(80), factors, 0.0 - block.half(82), minimums)


def q3_k(block: Fields) -> Decoded:
    """32 bytes of third bits, 64 of bit pairs, 16 six-bit factors in 8 bytes of nibbles and 4 of pairs, scale f16."""
    lows = [word >> shift & NIBBLES for shift in (0, 4) for word in block.words(96, 2)]
    highs = [block.word(104) >> 2 * i & TWO_BITS for i in range(4)]
    factors = [factor - 32 for factor in bytes_of(stacked(lows, highs, 4))]
    return Decoded(lambda g: stacked(k_bit_pairs(block, 32, g), k_bits(block, 0, g), 2), block.half(108), factors)


def iq4_xs(block: Fields) -> Decoded:
    """scale f16, the upper 2 bits and the lower 4 bits of 8 factors, 128 bytes of table indices."""
    factors = [(block.word(4) >> 4 * i & 15 | (block.short(2) >> 2 * i & 3) << 4) - 32 for i in range(8)]
    return Decoded(lambda group: nibbles(block, 8 + 16 * group), block.half(0), factors)


@dataclass(frozen=True, eq=False)
class Format:
    type: Type
    decode: Callable[[Fields], Any]  # for a float format, whose block is one weight, it returns that weight
    words: range  # the bytes of a block that are interleaved 4 at a time; the others go 2 at a time, or alone
    codes: range = range(0)  # the bytes that hold the q, which packing rearranges. Codebook formats stay as they are.
    zero: int = 0
    values: tuple[int, ...] = ()  # if given, the block holds indices into this table of q
    has_offset: bool = False
    span: int = 32  # weights that share a factor

    @property
    def weights(self) -> int:
        """Weights in a block."""
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def size(self) -> int:
        """Bytes in a block."""
        return GGML_QUANT_SIZES[self.type][1]

    @property
    def is_quantized(self) -> bool:
        return self.weights > 1

    @property
    def bits(self) -> int:
        """Of each of the `codes`."""
        return 8 * len(self.codes) // self.weights

    @property
    def largest_q(self) -> int:
        return max(self.values) if self.values else 2**self.bits - 1 if self.codes else 2 * self.zero


FORMATS = {
    format.type: format
    for format in (
        Format(Type.F32, lambda block: block.word(0).view(f32), range(4)),
        Format(Type.F16, lambda block: block.half(0), range(0)),
        Format(Type.BF16, lambda block: (block.short(0) << 16).view(f32), range(0)),
        Format(Type.Q8_0, q8_0, range(2, 34), range(2, 34), zero=BIAS),
        Format(Type.Q4_0, q4_0, range(2, 18), range(2, 18), zero=8),
        Format(Type.Q4_1, q4_1, range(4, 20), range(4, 20), has_offset=True),
        Format(Type.Q5_0, q5_0, range(2, 22), range(2, 22), zero=16),
        Format(Type.Q5_1, q5_1, range(4, 24), range(4, 24), has_offset=True),
        Format(Type.Q2_K, q2_k, range(80), range(16, 80), has_offset=True, span=16),
        Format(Type.Q3_K, q3_k, range(108), range(96), zero=4, span=16),
        Format(Type.Q4_K, q4_k, range(4, 144), range(16, 144), has_offset=True),
        Format(Type.Q5_K, q5_k, range(4, 176), range(16, 176), has_offset=True),
        Format(Type.Q6_K, q6_k, range(208), range(192), zero=32, span=16),
        Format(Type.IQ4_NL, q4_0, range(2, 18), range(2, 18), zero=BIAS, values=IQ4_VALUES),
        Format(Type.IQ4_XS, iq4_xs, range(4, 136), range(8, 136), zero=BIAS, values=IQ4_VALUES),
        Format(Type.MXFP4, mxfp4, range(1, 17), range(1, 17), zero=12, values=DOUBLED_FP4_VALUES),
        Format(Type.IQ1_S, codebooks.iq1_s, range(2, 34), zero=9),
        Format(Type.IQ1_M, codebooks.iq1_m, range(32), zero=9, span=16),
        Format(Type.IQ2_XXS, codebooks.iq2_xxs, range(2, 66), zero=43),
        Format(Type.IQ2_XS, codebooks.iq2_xs, range(2, 74), zero=43, span=16),
        Format(Type.IQ2_S, codebooks.iq2_s, range(2, 82), zero=43, span=16),
        Format(Type.IQ3_XXS, codebooks.iq3_xxs, range(2, 98), zero=62),
        Format(Type.IQ3_S, codebooks.iq3_s, range(2, 110), zero=15),
    )
}
