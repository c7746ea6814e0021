"""What a kernel is, and how it gets its arguments.

A kernel is `function(task, tasks, *arguments)`: it does part `task` of `tasks` of some job. Its annotations
say how each argument is laid out as 64-bit words, so that the thread pool can call every kernel the same way.
"""

import inspect
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from dotspec.kernels.compiler import compile_ahead, machine_code, to_llvm
from dotspec.kernels.simd import BYTES, FLOATS, WORDS, Builder, Floats, Value, f32, i8, i32, i64, jit, leaf, read


class Rows(NamedTuple):
    """A float32 array (rows, width) or (rows, heads, width), seen as `count` vectors that are each contiguous."""

    data: Floats
    size: int  # rows * heads
    width: int
    heads: int
    row_stride: int
    head_stride: int


@jit
def row(x: Rows, i: int) -> Floats:
    if x.heads == 1:
        return x.data + i * x.row_stride
    return x.data + (i // x.heads * x.row_stride + i % x.heads * x.head_stride)


@jit
def share(count: int, task: int, tasks: int) -> range:
    """This task's part of range(count)."""
    return range(count * task // tasks, count * (task + 1) // tasks)


# How a value of each annotation is read from words: its numba type and its LLVM type.
_SCALARS = {
    "int": (types.int64, i64),
    "float": (types.float32, f32),
    "Floats": (FLOATS, f32.as_pointer()),
    "Bytes": (BYTES, i8.as_pointer()),
    "Words": (WORDS, i64.as_pointer()),
}
ROWS_FIELDS = ["Floats", *["int"] * 5]


def reader(kinds: list[str], record: Any = None) -> Any:
    """A leaf that reads consecutive words as a tuple, or as the named tuple `record`."""

    def numba_type(kinds: list[str], record: Any) -> Any:
        members = [numba_type(ROWS_FIELDS, Rows) if kind == "Rows" else _SCALARS[kind][0] for kind in kinds]
        return types.BaseTuple.from_types(members, record)

    def emit(b: Builder, kinds: list[str], words: Iterator[Value]) -> Value:
        members = [emit(b, ROWS_FIELDS, words) if k == "Rows" else read(b, next(words), _SCALARS[k][1]) for k in kinds]
        alike = len(set(kinds)) == 1  # numba stores such a tuple as an array
        kind = ir.ArrayType(members[0].type, len(kinds)) if alike else ir.LiteralStructType([m.type for m in members])
        packed = kind(ir.Undefined)
        for index, member in enumerate(members):
            packed = b.insert_value(packed, member, index)
        return packed

    return leaf(numba_type(kinds, record))(lambda b, p: emit(b, kinds, (b.gep(p, [i32(i)]) for i in range(999))))


def _words(kind: str, value: Any) -> list[int]:
    if kind == "int":
        return [value]
    if kind == "float":
        return list(struct.unpack("i", struct.pack("f", value)))
    array = np.asarray(value)
    if kind != "Rows":
        assert array.flags.c_contiguous
        return [array.ctypes.data]
    assert array.dtype == np.float32 and (array.strides[-1] == 4 or array.shape[-1] == 1)
    array = array if array.ndim == 3 else array[:, None]
    rows, heads, width = array.shape
    return [array.ctypes.data, rows * heads, width, heads, array.strides[0] // 4, array.strides[1] // 4]


class Kernel:
    """A function to compile, and its `twin`: the same job in plain NumPy, given the same arguments."""

    def __init__(self, function: Callable[..., None], twin: Callable[..., None], variant: str = "") -> None:
        self.function = function
        self.twin = twin
        self.name = function.__name__.strip("_") + variant
        # Kernel modules postpone their annotations, so these are names.
        self.kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()][2:]

    def words(self, arguments: tuple[Any, ...]) -> list[int]:
        return [word for kind, value in zip(self.kinds, arguments, strict=True) for word in _words(kind, value)]

    def module(self) -> Any:
        """Its LLVM IR."""
        body = jit(self.function)
        arguments = reader(self.kinds)
        return to_llvm(self.name, lambda words, task, tasks: body(task, tasks, *arguments(words)))

    @property
    def address(self) -> int:
        return machine_code(self.name, self.module)


def start_compiling(kernels: Iterable[Kernel], cores: int) -> None:
    """With several cores, compile kernels in other processes. Generated ones, which are quick, are left to this one."""
    if cores > 1:
        compile_ahead({each.name: each.function for each in kernels if type(each) is Kernel}, cores)


def kernel(twin: Callable[..., None]) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, twin)
