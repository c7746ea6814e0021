"""Weight matrices, and moving them from the file into the layout of packing.py.

Packed weights are as large as they are in the file. Those that fit in memory are packed once, and their part of the
file is let go. The rest stay in the file and are packed whenever they are used, which gives the same bits, slowly.
A type with no format of its own is decoded by gguf and packed as Q8_0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import gguf
import numpy as np

from dotspec.gguf_loader import Tensor
from dotspec.kernels.fields import TILE
from dotspec.kernels.formats import FORMATS
from dotspec.kernels.packing import pack_kernel
from dotspec.kernels.tape import Backend, Tape, aligned_zeros

SLAB = 16 << 20  # bytes of the file that are mapped in at a time while packing
RESERVE = 1 << 30  # memory that weights leave free for caches and the interpreter
LEAST_RESERVE = 160 << 20


class Matrix:
    """A tensor (rows, columns), or a stack of them (count, rows, columns) such as a layer's experts."""

    def __init__(self, tensor: Tensor, active: int | None = None) -> None:
        self.tensor = tensor
        self.count, self.rows, self.columns = (1, *tensor.shape)[-3:]
        self.active = active or self.count  # how many of the stack one token uses
        self.format = FORMATS.get(tensor.type, FORMATS[gguf.GGMLQuantizationType.Q8_0])
        self.tile_size = TILE * self.columns // self.format.weights * self.format.size
        self.size = math.ceil(self.rows / TILE) * self.tile_size  # bytes of one packed matrix
        self.raw = tensor.data.reshape(self.count, self.rows, -1)
        self.packed: np.ndarray | None = None  # (count, size), if it lives in memory
        self.addresses = np.zeros(self.count, np.int64)  # where each packed matrix is now

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return self.addresses  # what a kernel is given

    def as_stack(self, rows: int) -> Matrix:
        """The same memory, once loaded, as a stack of matrices of so many rows. Any rows left over are left out."""
        count = self.rows // rows
        data = self.raw[0, : count * rows].reshape(count, rows, -1)
        stack = Matrix(Tensor(self.tensor.name, self.tensor.type, (count, rows, self.columns), data))
        assert rows % TILE == 0
        stack.packed = self.packed
        stack.addresses[:] = self.addresses[0] + stack.size * np.arange(count)
        return stack

    def pack(self, backend: Backend, raw: np.ndarray, target: np.ndarray, first_row: int = 0) -> None:
        """Write some of the file's rows into the packed matrix `target`, from `first_row` on, which starts a tile."""
        if self.format.type != self.tensor.type:
            raw = gguf.quantize(gguf.dequantize(raw, self.tensor.type), self.format.type)
        assert math.ceil((first_row + len(raw)) / TILE) * self.tile_size <= target.size
        tape = Tape(backend)
        tiles = target[first_row // TILE * self.tile_size :]
        tape.add(pack_kernel(self.format), tape.tasks(raw.size, len(raw)), tiles, raw, *raw.shape)
        tape.run()

    def place(self, backend: Backend, index: int, target: np.ndarray, release: bool = False) -> None:
        """Pack one matrix of the stack into `target`."""
        step = max(1, SLAB // self.tile_size) * TILE
        if self.format.type != self.tensor.type:  # decoding makes several float copies of the slab
            step = max(1, step // TILE // 8) * TILE
        for start in range(0, self.rows, step):
            self.tensor.check()
            slab = self.raw[index, start : start + step]
            self.pack(backend, slab, target, start)
            if release:
                self.tensor.check_finite(slab)
                self.tensor.release(slab)
        self.tensor.check()
        self.addresses[index] = target.ctypes.data


def resident(matrices: Sequence[Matrix], memory: int) -> list[Matrix]:
    """The matrices to keep packed, in so many bytes of memory.

    Every token reads all the dense ones, so as many are kept as fit. A token uses few experts, and the system's cache
    of the file finds the popular ones. So if they cannot all be in memory, it is left half of it.
    """
    chosen = []
    used = 0
    room = memory - min(max(memory // 8, LEAST_RESERVE), RESERVE, memory // 2)
    room_with_experts = room if sum(matrix.count * matrix.size for matrix in matrices) <= memory else memory // 2
    for matrix in sorted(matrices, key=lambda matrix: matrix.count):
        if used + matrix.count * matrix.size <= (room if matrix.count == 1 else room_with_experts):
            chosen.append(matrix)
            used += matrix.count * matrix.size
    return chosen


def load_matrices(backend: Backend, matrices: Sequence[Matrix], advance: Callable[[int], None]) -> None:
    """Pack matrices into one run of memory. `advance` is given the file's bytes as they are read."""
    if not backend.compiled:  # the twins read the file's own layout
        for matrix in matrices:
            matrix.tensor.check()
            matrix.raw = matrix.raw.copy()
            matrix.tensor.release()
            matrix.tensor.check()
            matrix.tensor.check_finite(matrix.raw)
            advance(matrix.raw.size)
        return
    sizes = [-(-matrix.count * matrix.size // 64) * 64 for matrix in matrices]
    memory = aligned_zeros((sum(sizes),), np.uint8)
    for matrix, size in zip(matrices, sizes, strict=True):
        matrix.packed = memory[: matrix.count * matrix.size].reshape(matrix.count, -1)
        memory = memory[size:]
        for index, target in enumerate(matrix.packed):
            matrix.place(backend, index, target, release=True)
        advance(matrix.raw.size)
