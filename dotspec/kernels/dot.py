"""Integer dot products: the one place where instruction sets differ.

Each lane of a vector belongs to one output row, and holds a *quad*: four of that row's weights, a byte each.
All lanes meet the same four int8 activations, so nothing is ever summed across lanes. The sums are exact.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import (
    F32,
    I32,
    LANES,
    Builder,
    Value,
    call,
    concatenate,
    cut,
    i8,
    i16,
    i32,
    leaf,
    pick,
    read,
    repeat,
)

INTS, SHORTS, BYTES = (ir.VectorType(kind, ISA.register * 32 // kind.width) for kind in (i32, i16, i8))
_X86 = {
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
}
_BYTE_PAIRS, _SHORT_PAIRS = _X86.get(ISA.register, ("", ""))
_HAS_VNNI = ISA.name.endswith("vnni")
# Without VNNI, x86 adds two neighbouring products in an int16, which 255 * (127 + 127) would overflow. So there a block
# of activations is scaled until the sum of each such pair fits in an int8 too. That costs a fraction of a bit, and
# saves moving each weight's sign onto its activation.
SUMS_PAIRS = bool(_BYTE_PAIRS) and not _HAS_VNNI

Pairs = list[tuple[Value, Value]]  # registers of weight bytes, each with its activation bytes


def _vnni(b: Builder, total: Value, pairs: Pairs) -> Value:
    for unsigned, x in pairs:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * ISA.register}"
        total = call(b, name, INTS, total, b.bitcast(unsigned, INTS), b.bitcast(x, INTS))
    return total


def _short_sums(b: Builder, pairs: Pairs, *start: Value) -> Value:
    """Two int16 sums in each lane: of the first two products of its quads, and of the last two. They may wrap."""
    return functools.reduce(b.add, [*start, *(call(b, _BYTE_PAIRS, SHORTS, unsigned, x) for unsigned, x in pairs)])


def _pairwise(b: Builder, total: Value, pairs: Pairs, top: int) -> Value:
    """x86 without VNNI: products are summed in int16 for as long as weights up to `top` cannot overflow it."""
    run = 32767 // (top * 128)  # no pair of products exceeds top * 128: see SUMS_PAIRS
    for start in range(0, len(pairs), run):
        total = b.add(total, call(b, _SHORT_PAIRS, INTS, _short_sums(b, pairs[start : start + run]), SHORTS(1)))
    return total


def _neon(b: Builder, total: Value, pairs: Pairs) -> Value:
    for signed, x in pairs:
        total = call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, signed, x)
    return total


def _portable(b: Builder, total: Value, pairs: Pairs) -> Value:
    def halves(value: Value, kind: ir.VectorType) -> tuple[Value, Value]:
        value, shift = b.bitcast(value, kind), kind(kind.element.width // 2)
        return b.ashr(b.shl(value, shift), shift), b.ashr(value, shift)

    for signed, x in pairs:
        shorts = b.add(*map(b.mul, halves(signed, SHORTS), halves(x, SHORTS)))
        total = b.add(total, b.add(*halves(shorts, INTS)))
    return total


def _signed(b: Builder, pairs: Pairs, zero: int) -> Value:
    signed = [(b.sub(q, BYTES(zero)), x) for q, x in pairs]
    return (_neon if ISA.has_neon else _portable)(b, INTS(0), signed)


def _by_register(b: Builder, quads: Value, x: Value) -> list[Pairs]:
    """The work for each register of a vector."""
    weights = [b.bitcast(part, BYTES) for part in cut(b, quads, ISA.register)]
    fours = (read(b, b.gep(x, [i32(4 * i)]), i32) for i in range(quads.type.count // LANES))
    inputs = [b.bitcast(repeat(b, four, INTS), BYTES) for four in fours]
    step = LANES // ISA.register
    return [list(zip(weights[i::step], inputs, strict=True)) for i in range(step)]


def dot_product(top: int, zero: int) -> Any:
    """A leaf for sum((q - zero) * x) over 32 weights, where each q is 0 to `top` and `zero` is 0 or a power of two.

    Its arguments are eight quads, a pointer to their activations, and a record's `offset`. Instructions that want
    unsigned weights take q as it is, and start from -zero * sum(x).
    """

    def register(b: Builder, pairs: Pairs, offset: Value) -> Value:
        start = b.ashr(repeat(b, offset, INTS), INTS(8 - zero.bit_length())) if zero else INTS(0)
        if _HAS_VNNI:
            return _vnni(b, start, pairs)
        return _pairwise(b, start, pairs, top) if SUMS_PAIRS else _signed(b, pairs, zero)

    @leaf(I32)
    def dot(b: Builder, quads: Value, x: Value, offset: Value) -> Value:
        return concatenate(b, [register(b, pairs, offset) for pairs in _by_register(b, quads, x)])

    return dot


def halved_dot_product(top: int, zero: int) -> Any:
    """The same, where each half of the sum has an integer factor of its own, and `zero` is at most 64.

    Its arguments are eight quads, pointers to their activations and to a record's `pairs`, and the two factors.
    It returns floats. They are exact, as nothing reaches 2**24.
    """
    stays_short = SUMS_PAIRS and top < 64

    def half(b: Builder, pairs: Pairs, offsets: Value, factor: Value) -> Value:
        if not _BYTE_PAIRS:
            return _signed(b, pairs, zero)
        start = b.bitcast(repeat(b, offsets, INTS), SHORTS)  # as for a zero of 32
        start = b.ashr(start, SHORTS(max(0, 6 - zero.bit_length()))) if zero else SHORTS(0)
        if not stays_short:
            start = call(b, _SHORT_PAIRS, INTS, start, SHORTS(max(1, zero // 32)))
            return _vnni(b, start, pairs) if _HAS_VNNI else _pairwise(b, start, pairs, top)
        # The short sums may wrap on the way, but they end within 8 * 32 * 127. Widening them applies the factor too.
        factor = b.bitcast(factor, SHORTS)
        twice = pick(b, factor, factor, [i & ~1 for i in range(SHORTS.count)])
        return call(b, _SHORT_PAIRS, INTS, _short_sums(b, pairs, start), twice)

    @leaf(F32)
    def dot(b: Builder, quads: Value, x: Value, offsets: Value, factor0: Value, factor1: Value) -> Value:
        sums, factors = [], (factor0, factor1)
        for i, factor in enumerate(factors):
            own = read(b, b.gep(offsets, [i32(4 * i)]), i32)
            work = zip(_by_register(b, quads, x), cut(b, factor, ISA.register), strict=True)
            sums.append(concatenate(b, [half(b, pairs[4 * i : 4 * i + 4], own, part) for pairs, part in work]))
        if stays_short:
            return b.sitofp(b.add(*sums), F32.llvm)
        first, second, factor0, factor1 = (b.sitofp(value, F32.llvm) for value in (*sums, *factors))
        return call(b, f"llvm.fmuladd.v{LANES}f32", F32.llvm, second, factor1, b.fmul(first, factor0))

    return dot


def two_row_dot_product(zero: int) -> Any:
    """Arm's i8mm: a leaf for the sums of `dot_product` for two rows, given eight quads and a pointer for each row.

    One instruction multiplies two rows of eight activations with two lanes' eight weights.
    """
    eight = ir.VectorType(i8, 8)

    def register(b: Builder, quads: list[Value], rows: list[Value]) -> list[Value]:
        sums = []  # each is [first row's lane 0, its lane 1, second row's lane 0, its lane 1]
        for lanes in ([0, 4, 1, 5], [2, 6, 3, 7]):
            total = INTS(0)
            for i, x in enumerate(rows):
                signed = b.sub(b.bitcast(pick(b, quads[2 * i], quads[2 * i + 1], lanes), BYTES), BYTES(zero))
                total = call(b, "llvm.aarch64.neon.smmla.v4i32.v16i8", INTS, total, x, signed)
            sums.append(total)
        return [pick(b, sums[0], sums[1], lanes) for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])]

    @leaf(types.UniTuple(I32, 2))
    def dot(b: Builder, quads: Value, first: Value, second: Value) -> Value:
        rows = [concatenate(b, [read(b, b.gep(x, [i32(8 * i)]), eight) for x in (first, second)]) for i in range(4)]
        registers, step = cut(b, quads, ISA.register), LANES // ISA.register
        sums = [register(b, registers[i::step], rows) for i in range(step)]
        return cgutils.pack_array(b, [concatenate(b, row) for row in zip(*sums, strict=True)])

    return dot
