"""Kernels that are generated from a description, for code whose shape depends on a format or a row count.

A generated kernel is a Python function that runs once, when it is compiled, and writes LLVM IR as it goes. A `Value`
stands for a number, vector or pointer that exists only at run time, and each operator on it writes one instruction.
So Python's own lists, `for` and `if` leave no trace: they unroll and specialize the code, and a list of Values is a
list of registers. `loop`, `fold` and `when` make the loops and branches that remain.

The IR goes to LLVM's back end as written, so instructions keep their order and compiling takes little time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from dotspec.kernels import simd
from dotspec.kernels.isa import ISA
from dotspec.kernels.kernel import ROWS_FIELDS, WORD_TYPES, Kernel, Rows
from dotspec.kernels.simd import VOID, f32, i32, i64

_builder: Any = None  # of the kernel being written; the compiler's lock allows one at a time

vector = ir.VectorType


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        x, y = _alike(other, self) if reflected else _alike(self, other)
        return Value(getattr(_builder, on_floats if x.element == f32 else on_integers)(x.ir, y.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: Value(_builder.icmp_signed(symbol, *(value.ir for value in _alike(self, other))))


class Value:
    """A scalar operand is repeated in every lane of a vector. Pointers are indexed and added to as in C."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.type = value.type
        self.lanes: int = getattr(self.type, "count", 0)  # 0 for a scalar
        self.element = self.type.element if self.lanes else self.type

    def __add__(self, other: Any) -> Value:
        if self.type.is_pointer:
            return Value(_builder.gep(self.ir, [constant(other).ir], inbounds=False))
        return self.__radd__(other)

    __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("udiv")
    __rfloordiv__ = _operator("udiv", reflected=True)
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")  # fills with zeros
    shift_signed = _operator("ashr")
    equals = _comparison("==")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")

    def __bool__(self) -> bool:
        raise TypeError("A Value is not known until run time: use `when` or `select`.")

    def __getitem__(self, index: Any) -> Value:
        return (self + index).load(self.type.pointee)

    def load(self, kind: Any) -> Value:
        return Value(simd.read(_builder, self.ir, kind))

    def store(self, value: Value) -> None:
        simd.write(_builder, self.ir, value.ir)

    def as_pointer(self, element: Any) -> Value:
        return Value(_builder.bitcast(self.ir, element.as_pointer()))

    def view(self, element: Any) -> Value:
        """The same bits as elements of another type."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return Value(_builder.bitcast(self.ir, vector(element, lanes) if lanes else element))

    def to(self, element: Any) -> Value:
        """The same numbers as another type. Integers widen with zeros, and are signed if they become floats."""
        kind = vector(element, self.lanes) if self.lanes else element
        if element == self.element:
            return self
        if element == f32:
            return Value(_builder.sitofp(self.ir, kind))
        return Value((_builder.zext if element.width > self.element.width else _builder.trunc)(self.ir, kind))

    def repeat(self, lanes: int) -> Value:
        return Value(simd.repeat(_builder, self.ir, vector(self.element, lanes)))

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The listed lanes. Those of `other` are numbered after this vector's."""
        return Value(simd.pick(_builder, self.ir, (self if other is None else other).ir, list(map(int, lanes))))

    def lane(self, index: int) -> Value:
        return Value(_builder.extract_element(self.ir, i32(index)))

    def split(self, parts: int) -> list[Value]:
        return list(map(Value, simd.cut(_builder, self.ir, self.lanes // parts)))


def _bits(element: Any) -> int:
    return 32 if element == f32 else element.width


def constant(value: Any, kind: Any = i64) -> Value:
    """A Python number or list as a Value. A Value passes through."""
    return value if isinstance(value, Value) else Value(kind(value))


def _alike(*operands: Any) -> list[Value]:
    """The operands in the type of the widest Value among them."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    values = [constant(x, widest.type) for x in operands]
    return [x if x.lanes == widest.lanes else x.to(widest.element).repeat(widest.lanes) for x in values]


def builder() -> Any:
    """For the few instructions that have no function here."""
    return _builder


def concatenate(parts: Sequence[Value]) -> Value:
    return Value(simd.concatenate(_builder, [part.ir for part in parts]))


def assemble(scalars: Sequence[Value]) -> Value:
    lanes = vector(scalars[0].type, len(scalars))(ir.Undefined)
    for i, scalar in enumerate(scalars):
        lanes = _builder.insert_element(lanes, scalar.ir, i32(i))
    return Value(lanes)


def select(condition: Value, then: Any, otherwise: Any) -> Value:
    return Value(_builder.select(condition.ir, *(value.ir for value in _alike(then, otherwise))))


def minimum(x: Value, y: Any) -> Value:
    return select(x < y, x, y)


def maximum(x: Value, y: Any) -> Value:
    return select(x > y, x, y)


def fma(x: Value, y: Value, z: Value) -> Value:
    """x * y + z, for vectors of floats."""
    return call(f"llvm.fmuladd.v{x.lanes}f32", x.type, *_alike(x, y, z))


def call(name: str, result: Any, *arguments: Value) -> Value:
    return Value(simd.call(_builder, name, result, *(argument.ir for argument in arguments)))


def by_register(name: str, element: Any, *arguments: Value) -> Value:
    """One of the CPU's instructions, on each register of longer vectors. Its result has lanes of `element`."""
    bits = 32 * ISA.register
    parts = (argument.split(argument.lanes * _bits(argument.element) // bits) for argument in arguments)
    return concatenate([call(name, vector(element, bits // element.width), *own) for own in zip(*parts, strict=True)])


def pin(value: Value) -> Value:
    """The same value, which must be in x86's registers at this point of the code.

    LLVM would otherwise regroup a chain of additions into a tree, whose partial sums do not fit in the registers.
    """
    kind = vector(value.element, 32 * ISA.register // _bits(value.element))
    parts = [part.ir for part in value.split(value.lanes // kind.count)]
    signature = ir.FunctionType(ir.LiteralStructType([kind] * len(parts)), [kind] * len(parts))
    constraints = ["=v"] * len(parts) + [str(i) for i in range(len(parts))]
    pinned = _builder.asm(signature, "", ",".join(constraints), parts, side_effect=True)
    return concatenate([Value(_builder.extract_value(pinned, i)) for i in range(len(parts))])


def prefetch(pointer: Value) -> None:
    """Start fetching a cache line into L2. Any address is safe."""
    call("llvm.prefetch.p0", VOID, pointer, *(constant(flag, i32) for flag in (0, 2, 1)))


def _first_lanes(lanes: int, count: Value) -> Value:
    return constant(list(range(lanes)), vector(i32, lanes)) < count


def load_some(pointer: Value, lanes: int, count: Value) -> Value:
    """Up to `count` floats, then zeros. Memory past them is not touched."""
    zeros = constant(0.0, vector(f32, lanes))
    mask = _first_lanes(lanes, count)
    return call(f"llvm.masked.load.v{lanes}f32.p0", zeros.type, pointer, constant(4, i32), mask, zeros)


def store_some(pointer: Value, value: Value, count: Value) -> None:
    mask = _first_lanes(value.lanes, count)
    call(f"llvm.masked.store.v{value.lanes}f32.p0", VOID, value, pointer, constant(4, i32), mask)


def stack(kind: Any, count: int) -> Value:
    """A pointer to working memory, unset, which lasts for the task."""
    entry = ir.IRBuilder(_builder.function.entry_basic_block)
    entry.position_at_start(entry.block)
    memory = entry.alloca(kind, count)
    memory.align = 64
    return Value(memory)


def table(name: str, entries: Sequence[int]) -> Value:
    """A pointer to constant 32-bit integers."""
    if name not in _builder.module.globals:
        array = ir.GlobalVariable(_builder.module, ir.ArrayType(i32, len(entries)), name)
        array.initializer = array.value_type(entries)
        array.global_constant = True
        array.linkage = "private"
    return Value(_builder.module.globals[name]).as_pointer(i32)


def row(x: Rows, i: Any) -> Value:
    return x.data + (i // x.heads * x.row_stride + i % x.heads * x.head_stride)


# Control flow.


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    return _builder.if_then(condition.ir)


def loop(count: Any) -> Iterator[Value]:
    """`for i in loop(count)` counts from 0 at run time. Python runs the body once, to write it."""
    with when(constant(count) > 0):
        for index, _ in _turns(count, []):
            yield index


def fold(count: Any, body: Callable[[Any, list[Value]], list[Value]], values: list[Value]) -> list[Value]:
    """A loop that carries values in registers: `values = body(i, values)`. The count must be at least 1."""
    if isinstance(count, int) and count == 1:
        return body(0, values)
    for index, carried in _turns(count, values):
        values = carried[:] = body(index, list(carried))
    return values


def _turns(count: Any, values: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
    """Yields once, for the caller to write the body and to leave the next turn's values in the list."""
    before = _builder.block
    body = _builder.append_basic_block()
    _builder.branch(body)
    _builder.position_at_end(body)
    starts = [constant(0), *values]
    phis = [_builder.phi(start.type) for start in starts]
    index, *carried = map(Value, phis)
    yield index, carried
    following = index + 1
    for phi, start, end in zip(phis, starts, [following, *carried], strict=True):
        phi.add_incoming(start.ir, before)
        phi.add_incoming(end.ir, _builder.block)
    after = _builder.append_basic_block()
    _builder.cbranch((following < count).ir, body, after)
    _builder.position_at_end(after)


def share(count: Any, task: Any, tasks: Any) -> Iterator[Value]:
    """A loop over this task's part of range(count)."""
    start = count * task // tasks
    return (start + i for i in loop(count * (task + 1) // tasks - start))


class GeneratedKernel(Kernel):
    """Its function's arguments are annotated like any kernel's, and are Values."""

    def module(self) -> Any:
        global _builder
        signature = ir.FunctionType(VOID, [i64.as_pointer(), i64, i64])
        function = ir.Function(ir.Module(), signature, f"dotspec_{self.name}")
        function.attributes.add("nounwind")
        entry = function.append_basic_block()  # for `stack` alone
        _builder = ir.IRBuilder(function.append_basic_block())
        ir.IRBuilder(entry).branch(_builder.block)
        words, task, tasks = map(Value, function.args)
        places = (words + i for i in range(999))

        def argument(kind: str) -> Any:
            return Rows(*map(argument, ROWS_FIELDS)) if kind == "Rows" else next(places).load(WORD_TYPES[kind])

        self.function(task, tasks, *map(argument, self.kinds))
        _builder.ret_void()
        return llvm.parse_assembly(str(function.module))
