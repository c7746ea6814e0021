"""Vectors and pointers for numba, so that kernels can be ordinary Python loops.

A vector holds LANES floats or LANES 32-bit integers, and has the usual operators; a scalar operand is
repeated in every lane. A pointer can be indexed and added to, as in C. Everything else is a *leaf*: a few
lines that emit LLVM IR, and that jitted code calls like a function. frontend.py shows them to numba.
Nothing here checks bounds.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from dotspec.kernels.isa import ISA

LANES = ISA.lanes
HAS_HALVES = ISA.name != "portable"  # float16 conversion in hardware

# Names for annotations. mypy cannot follow the operators of the types that they have in a kernel.
Vector: TypeAlias = Any
Floats: TypeAlias = Any
Halves: TypeAlias = Any
Bytes: TypeAlias = Any
Words: TypeAlias = Any
Builder: TypeAlias = Any
IrValue: TypeAlias = Any

i1, i8, i16, i32, i64 = map(ir.IntType, (1, 8, 16, 32, 64))
f32 = ir.FloatType()
VOID = ir.VoidType()
F32, I32 = (ir.VectorType(element, LANES) for element in (f32, i32))
FLOATS, HALVES, BYTES, WORDS = (element.as_pointer() for element in (f32, i16, i8, i64))


class Members(NamedTuple):
    """The type of a tuple that a leaf returns."""

    types: list[Any]
    named_tuple: Any = None


@dataclass(eq=False)
class Helper:
    function: Callable[..., Any]


@dataclass(eq=False)
class Leaf:
    result: Any
    emit: Callable[..., IrValue]


def jit(function: Callable[..., Any]) -> Any:
    """A helper that kernels call. It raises nothing and allocates nothing, so its code needs no Python runtime."""
    return Helper(function)


def leaf(result: Any) -> Callable[[Callable[..., IrValue]], Any]:
    """Make `emit(builder, *values)` callable from kernels. `result` is the LLVM type that it returns."""
    return functools.partial(Leaf, result)


# IR helpers for writing leaves.


def call(b: Builder, name: str, result: ir.Type, *arguments: IrValue) -> IrValue:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), arguments)


def read(b: Builder, pointer: IrValue, kind: ir.Type) -> IrValue:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: Builder, pointer: IrValue, value: IrValue) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def pick(b: Builder, x: IrValue, y: IrValue, lanes: Sequence[int]) -> IrValue:
    return b.shuffle_vector(x, y, ir.VectorType(i32, len(lanes))(list(lanes)))


def repeat(b: Builder, value: IrValue, kind: ir.VectorType) -> IrValue:
    """A scalar in every lane, converted to the lanes' type. A vector passes through."""
    if isinstance(value.type, ir.VectorType):
        return value
    if value.type != kind.element:
        convert = b.trunc if kind.element != f32 else b.sitofp if isinstance(value.type, ir.IntType) else b.fptrunc
        value = convert(value, kind.element)
    first = b.insert_element(kind(ir.Undefined), value, i32(0))
    return pick(b, first, first, [0] * kind.count)


def cut(b: Builder, value: IrValue, count: int) -> list[IrValue]:
    return [pick(b, value, value, range(at, at + count)) for at in range(0, value.type.count, count)]


def concatenate(b: Builder, parts: Sequence[IrValue]) -> IrValue:
    while len(parts) > 1:
        parts = [pick(b, x, y, range(2 * x.type.count)) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _below(b: Builder, count: IrValue) -> IrValue:
    return b.icmp_signed("<", I32(list(range(LANES))), repeat(b, count, I32))


# Memory.

as_floats = leaf(FLOATS)(lambda b, address: b.inttoptr(address, f32.as_pointer()))
as_halves = leaf(HALVES)(lambda b, address: b.inttoptr(address, i16.as_pointer()))
as_words = leaf(WORDS)(lambda b, address: b.inttoptr(address, i64.as_pointer()))
address_of = leaf(i64)(lambda b, pointer: b.ptrtoint(pointer, i64))

load = leaf(F32)(lambda b, pointer: read(b, pointer, F32))
store = leaf(VOID)(lambda b, pointer, value: write(b, pointer, value))  # a vector or a scalar, of any type


@leaf(F32)
def _load_masked(b: Builder, pointer: IrValue, count: IrValue) -> IrValue:
    return call(b, f"llvm.masked.load.v{LANES}f32.p0", F32, pointer, i32(4), _below(b, count), F32(None))


@leaf(VOID)
def _store_masked(b: Builder, pointer: IrValue, value: IrValue, count: IrValue) -> None:
    call(b, f"llvm.masked.store.v{LANES}f32.p0", VOID, value, pointer, i32(4), _below(b, count))


@jit
def load_some(pointer: Floats, count: int) -> Vector:
    """Up to `count` floats, then zeros. Memory past them is not touched."""
    return load(pointer) if count >= LANES else _load_masked(pointer, count)


@jit
def store_some(pointer: Floats, value: Vector, count: int) -> None:
    if count >= LANES:
        store(pointer, value)
    else:
        _store_masked(pointer, value, count)


@leaf(FLOATS)
def scratch(b: Builder, count: IrValue) -> IrValue:
    """Floats on the thread's stack, unset. Call it outside loops, and for no more than some 200 KB."""
    memory = b.alloca(f32, count)
    memory.align = 64
    return memory


@leaf(VOID)
def prefetch(b: Builder, pointer: IrValue) -> None:
    """Start fetching a cache line into L2. Any address is safe."""
    call(b, "llvm.prefetch.p0", VOID, b.bitcast(pointer, i8.as_pointer()), i32(0), i32(2), i32(1))


# Arithmetic.

splat = leaf(F32)(lambda b, x: repeat(b, x, F32))
from_bits = leaf(F32)(lambda b, x: b.bitcast(x, F32))
to_bits = leaf(I32)(lambda b, x: b.bitcast(x, I32))
absolute = leaf(F32)(lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", F32, x))


@leaf(F32)
def fma(b: Builder, x: IrValue, y: IrValue, z: IrValue) -> IrValue:
    """x * y + z."""
    return call(b, f"llvm.fmuladd.v{LANES}f32", F32, *(repeat(b, v, F32) for v in (x, y, z)))


@leaf(F32)
def if_greater(b: Builder, x: IrValue, y: IrValue, then: IrValue, otherwise: IrValue) -> IrValue:
    x, y, then, otherwise = (repeat(b, v, F32) for v in (x, y, then, otherwise))
    return b.select(b.fcmp_ordered(">", x, y), then, otherwise)


@leaf(F32)
def keep_lanes(b: Builder, x: IrValue, start: IrValue, stop: IrValue, otherwise: IrValue) -> IrValue:
    """x in lanes start to stop - 1, and `otherwise` in the rest."""
    return b.select(b.and_(_below(b, stop), b.not_(_below(b, start))), x, repeat(b, otherwise, F32))


def _larger(b: Builder, x: IrValue, y: IrValue) -> IrValue:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _reduce(b: Builder, x: IrValue, merge: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
    while x.type.count > 1:  # a fixed tree, so a fixed rounding
        x = merge(*cut(b, x, x.type.count // 2))
    return b.extract_element(x, i32(0))


maximum = leaf(F32)(lambda b, x, y: _larger(b, x, repeat(b, y, F32)))
lane_sum = leaf(f32)(lambda b, x: _reduce(b, x, b.fadd))
lane_max = leaf(f32)(lambda b, x: _reduce(b, x, functools.partial(_larger, b)))
first_lane = leaf(f32)(lambda b, x: b.extract_element(x, i32(0)))

# Adding this rounds a small float to the nearest integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23


@jit
def exp(x: Vector) -> Vector:
    """e**x to about 2e-7: exactly 1 at 0, and 0 below -64, which keeps denormals out of sums. NaN stays NaN."""
    x = if_greater(x, 80.0, 80.0, x)
    rounded = fma(x, 1.4426950408889634, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # x - n ln 2, with ln 2 in two parts
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return if_greater(-64.0, x, 0.0, series * from_bits(to_bits(rounded) + 127 << 23))


@jit
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


# float16.

if HAS_HALVES:
    _HALF = ir.VectorType(ir.HalfType(), LANES)
    load_halves = leaf(F32)(lambda b, pointer: b.fpext(read(b, pointer, _HALF), F32))
    _store_halves = leaf(VOID)(lambda b, pointer, x: write(b, pointer, b.fptrunc(x, _HALF)))
else:
    _load_shorts = leaf(I32)(lambda b, pointer: b.zext(read(b, pointer, ir.VectorType(i16, LANES)), I32))
    _store_shorts = leaf(VOID)(lambda b, pointer, x: write(b, pointer, b.trunc(x, ir.VectorType(i16, LANES))))

    @jit
    def load_halves(pointer: Halves) -> Vector:
        bits = _load_shorts(pointer)
        x = from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 2.0**112  # the factor moves the exponent
        return if_greater(absolute(x), 65504.0, math.nan, x)

    @jit
    def _store_halves(pointer: Halves, x: Vector) -> None:
        bits = to_bits(absolute(x) * 2.0**-112)
        _store_shorts(pointer, (bits + 0xFFF + (bits >> 13 & 1)) >> 13 | to_bits(x) >> 16 & 0x8000)  # ties to even


@jit
def store_halves(pointer: Halves, x: Vector) -> None:
    """Always finite: a masked-out cache row is multiplied by zero, and must give zero."""
    _store_halves(pointer, maximum(if_greater(x, 65504.0, 65504.0, x), -65504.0))
