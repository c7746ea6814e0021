"""Integer dot products: the one place where the matmul differs between instruction sets.

Each lane of a vector belongs to one output, and holds a *quad*: four of that output's weights, a byte each. All lanes
meet the same four int8 activations, so nothing is ever summed across lanes. The sums are exact.

A *run* is the quads that are summed before anything else is done. Its sum starts from -zero * sum(x), which the
activations bring along, so the weights are multiplied as they are stored.

x86 without VNNI can only add two products into an int16. So a lane there keeps two int16 sums, one of the first halves
of its quads and one of the second. They may wrap on the way but must end within range, so large weights make short
runs, and activations.py keeps the activations small enough.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dotspec.kernels.codegen import Value, by_register, constant, fma, pin, vector
from dotspec.kernels.fields import FLOAT_VECTOR, INT_VECTOR, TILE
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import f32, i8, i16, i32, i64

HAS_VNNI = ISA.name.endswith("vnni")
SUMS_SHORTS = ISA.is_x86 and not HAS_VNNI
_BYTE_PAIRS = "llvm.x86.avx512.pmaddubs.w.512" if ISA.register == 16 else "llvm.x86.avx2.pmadd.ub.sw"
_SHORT_PAIRS = "llvm.x86.avx512.pmaddw.d.512" if ISA.register == 16 else "llvm.x86.avx2.pmadd.wd"


def sum_run(starts: list[Value], quads: Iterator[Value], rows: Sequence[Value], run: range) -> list[Value]:
    """Each row's start plus its products with the next quads. `rows` point to the activations that `run` counts in."""
    if ISA.name == "i8mm" and len(rows) > 1:
        return _sum_run_by_pairs(starts, quads, rows, run)
    sums = starts
    for index in run:
        quad = next(quads)
        sums = [_multiply_add(total, quad, _activations(x, index)) for total, x in zip(sums, rows, strict=True)]
    return sums


def _activations(x: Value, index: int) -> Value:
    """Four activations in every lane."""
    if ISA.has_neon:  # its instruction takes any four from a register of sixteen
        return (x + 16 * (index // 4)).load(vector(i32, 4)).pick([index % 4] * TILE)
    return (x + 4 * index).load(i32).repeat(TILE)


def _multiply_add(total: Value, quad: Value, x: Value) -> Value:
    if HAS_VNNI:
        return by_register(f"llvm.x86.avx512.vpdpbusd.{32 * ISA.register}", i32, total, quad, x)
    if SUMS_SHORTS:  # Zen takes a tenth longer if multiplying and adding alternate, so both products come first
        products = pin(by_register(_BYTE_PAIRS, i16, quad.view(i8), x.view(i8)))
        return pin(total.view(i16) + products).view(i32)
    if ISA.has_neon:
        return by_register("llvm.aarch64.neon.sdot.v4i32.v16i8", i32, total, quad.view(i8), x.view(i8))
    low, high = _halves(_add_halves_products(quad.view(i16), x.view(i16)).view(i32))
    return total + low + high


def _sum_run_by_pairs(starts: list[Value], quads: Iterator[Value], rows: Sequence[Value], run: range) -> list[Value]:
    """Arm's i8mm multiplies eight activations of two rows with eight weights of two outputs, into four sums."""
    pairs = [(rows[i], rows[min(i + 1, len(rows) - 1)]) for i in range(0, len(rows), 2)]
    sums = [constant(0, vector(i32, 2 * TILE)) for _ in pairs]
    for index in run[::2]:
        first = next(quads)
        eights = first.pick((lane // 2 + lane % 2 * TILE for lane in range(2 * TILE)), next(quads)).view(i8)
        for i, pair in enumerate(pairs):
            upper, lower = ((x + 16 * (index // 4)).load(vector(i64, 2)) for x in pair)
            both = upper.pick([index // 2 % 2, 2 + index // 2 % 2] * (TILE // 2), lower).view(i8)
            sums[i] = by_register("llvm.aarch64.neon.smmla.v4i32.v16i8", i32, sums[i], both, eights)
    lanes = [4 * (output // 2) + output % 2 for output in range(TILE)]  # of a pair's first row; its second follows
    return [start + sums[i // 2].pick(lane + 2 * (i % 2) for lane in lanes) for i, start in enumerate(starts)]


def _halves(value: Value) -> tuple[Value, Value]:
    """The low and the high half of each lane, with their signs."""
    shift = value.element.width // 2
    return (value << shift).shift_signed(shift), value.shift_signed(shift)


def _add_halves_products(x: Value, y: Value) -> Value:
    (x_low, x_high), (y_low, y_high) = _halves(x), _halves(y)
    return x_low * y_low + x_high * y_high


def multiply_shorts(x: Value, y: Value) -> Value:
    """In each lane, the sum of the products of its two int16."""
    return by_register(_SHORT_PAIRS, i32, x.view(i16), y.view(i16)) if ISA.is_x86 else _add_halves_products(x, y)


def prepare_factor(factor: Value) -> Value:
    """From the signed byte at the bottom of each lane to the bits that `add_run` multiplies with."""
    if SUMS_SHORTS:
        return factor.view(i8).pick(byte & ~3 for byte in range(4 * TILE)).view(i16).shift_signed(8).view(i32)
    return (factor << 24).shift_signed(24).to(f32).view(i32)


def empty_total(has_factors: bool) -> Value:
    return constant(0.0, FLOAT_VECTOR) if has_factors and not SUMS_SHORTS else constant(0, INT_VECTOR)


def add_run(total: Value, run: Value, factor: Value | None) -> Value:
    """total + factor * run. Widening int16 sums applies a factor for free. Elsewhere floats do it quickest."""
    if SUMS_SHORTS:
        return pin(total + pin(multiply_shorts(run, constant(0x10001, INT_VECTOR) if factor is None else factor)))
    return total + run if factor is None else fma(run.to(f32), factor.view(f32), total)
