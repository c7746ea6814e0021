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

from dotspec.kernels.compiler import compile_ahead, machine_code, to_llvm
from dotspec.kernels.simd import (
    BYTES,
    FLOATS,
    WORDS,
    Builder,
    Floats,
    IrValue,
    Members,
    f32,
    i32,
    i64,
    jit,
    leaf,
    read,
)


class Rows(NamedTuple):
    """A float32 array (rows, width) or (rows, heads, width), seen as `size` vectors that are each contiguous."""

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


# The LLVM type of a word with each annotation.
WORD_TYPES = {"int": i64, "float": f32, "Floats": FLOATS, "Bytes": BYTES, "Words": WORDS}
ROWS_FIELDS = ["Floats", *["int"] * 5]


def reader(kinds: list[str], record: Any = None) -> Any:
    """A leaf that reads consecutive words as a tuple, or as the named tuple `record`."""

    def members(kinds: list[str], record: Any) -> Members:
        return Members([members(ROWS_FIELDS, Rows) if kind == "Rows" else WORD_TYPES[kind] for kind in kinds], record)

    def emit(b: Builder, kinds: list[str], words: Iterator[IrValue]) -> IrValue:
        values = [emit(b, ROWS_FIELDS, words) if k == "Rows" else read(b, next(words), WORD_TYPES[k]) for k in kinds]
        alike = len(set(kinds)) == 1  # numba stores such a tuple as an array
        kind = ir.ArrayType(values[0].type, len(kinds)) if alike else ir.LiteralStructType([v.type for v in values])
        packed = kind(ir.Undefined)
        for index, value in enumerate(values):
            packed = b.insert_value(packed, value, index)
        return packed

    return leaf(members(kinds, record))(lambda b, p: emit(b, kinds, (b.gep(p, [i32(i)]) for i in range(999))))


def _address(value: Any) -> int:
    array = np.asarray(value)
    assert array.flags.c_contiguous
    return array.ctypes.data


def _rows_words(array: np.ndarray) -> tuple[int, ...]:
    shape = array.shape
    strides = array.strides
    assert array.dtype.char == "f" and (strides[-1] == 4 or shape[-1] == 1)
    heads = shape[1] if len(shape) == 3 else 1
    return array.ctypes.data, shape[0] * heads, shape[-1], heads, strides[0] // 4, strides[-2] // 4


class Kernel:
    """A function to compile, and its `twin`: the same job in plain NumPy, given the same arguments."""

    def __init__(self, function: Callable[..., None], twin: Callable[..., None], variant: str = "") -> None:
        self.function = function
        self.twin = twin
        self.name = function.__name__.strip("_") + variant
        # Kernel modules postpone their annotations, so these are names.
        self.kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()][2:]

    def words(self, arguments: tuple[Any, ...]) -> list[int]:
        words: list[int] = []
        for kind, value in zip(self.kinds, arguments, strict=True):
            if kind == "int":
                words.append(value)
            elif kind == "Rows":
                words += _rows_words(value)
            elif kind == "float":
                words += struct.unpack("i", struct.pack("f", value))
            else:
                words.append(_address(value))
        return words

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
