"""One tensor of a GGUF file, in the file's own encoding, and the memory-mapped file that it lies in."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from dotspec.errors import ModelError

FEW_ROWS = 8  # a read of at most so many rows goes through a cache
RECENT_BYTES = 8 << 20  # the size of that cache

# os.pread would give up the GIL for each row, and beside a busy thread wait 5 ms to get it back.
_PREAD = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)
_pread = _PREAD(("pread", ctypes.PyDLL(None))) if hasattr(os, "pread") else None

_PLAIN_TYPES = {
    GGMLQuantizationType.F16: np.float16,
    GGMLQuantizationType.F32: np.float32,
    GGMLQuantizationType.F64: np.float64,
    GGMLQuantizationType.I8: np.int8,
    GGMLQuantizationType.I16: np.int16,
    GGMLQuantizationType.I32: np.int32,
    GGMLQuantizationType.I64: np.int64,
}

# Where each type's block holds floats: the width of an unsigned word, the bits of its exponent, and its byte offsets.
# A float is NaN or infinite exactly if all bits of its exponent are set. The rest of a block is small integers.
_HALF_EXPONENT = 0x7C00
_FLOAT_FIELDS = {
    name: fields
    for names, fields in {
        "F32": (4, 0x7F800000, [0]),
        "BF16": (2, 0x7F80, [0]),
        "MXFP4": (1, 0xFF, [0]),
        "F16 Q4_0 Q5_0 Q8_0 IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS": (2, _HALF_EXPONENT, [0]),
        "Q4_1 Q5_1 Q4_K Q5_K": (2, _HALF_EXPONENT, [0, 2]),
        "Q2_K": (2, _HALF_EXPONENT, [80, 82]),
        "Q3_K": (2, _HALF_EXPONENT, [108]),
        "Q6_K": (2, _HALF_EXPONENT, [208]),
        "TQ1_0": (2, _HALF_EXPONENT, [52]),
        "TQ2_0": (2, _HALF_EXPONENT, [64]),
        "IQ1_M": (4, 0x7000C000, [52]),  # its scale is spread over the top four bits of four 16-bit words
    }.items()
    for name in names.split()
}
_LARGEST_FAULT = 2 << 20  # reading one byte may map in so many around it
_SCAN_BYTES = 1 << 20  # of the file at a time, so that the temporary arrays stay in cache


class Mapping:
    """A file in memory. `cp` or `curl -o` over the file changes these bytes, and touching one past its new end kills
    the process. So a loaded model, whose matrices are copies, reads the rest only through `take`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.status = os.fstat(self._descriptor)
        self.content = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._address = np.frombuffer(self.content, np.uint8).ctypes.data

    def check(self) -> None:
        """A write sets the file's time before it changes a byte, so whatever was read before this passed is sound."""
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise self._changed()

    def take(self, data: np.ndarray, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Rows of a matrix that is a view of this file."""
        if _pread is None:  # Windows, where a mapped file cannot be cut short
            rows = data.take(ids, axis=0)
        else:
            size = data.shape[1]
            rows = np.empty((len(ids), size), np.uint8)
            address = rows.ctypes.data
            start = data.ctypes.data - self._address
            stride = data.strides[0]
            offsets = range(start, start + len(data) * stride, stride)
            for i, row in enumerate(ids):
                if _pread(self._descriptor, address + i * size, size, offsets[row]) != size:
                    raise self._changed()
        self.check()
        return rows

    def release(self, part: np.ndarray) -> None:
        start = part.ctypes.data - self._address
        if hasattr(mmap, "MADV_DONTNEED") and 0 <= start < len(self.content):
            slack = start % _LARGEST_FAULT
            self.content.madvise(mmap.MADV_DONTNEED, start - slack, slack + part.nbytes)

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was loaded, or can no longer be read. Load it again.")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in the file's own encoding."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # NumPy order: a matrix is (out, in), and experts are (expert, out, in)
    data: np.ndarray = field(repr=False)  # uint8, (*shape[:-1], bytes per row)
    mapping: Mapping | None = field(default=None, repr=False)  # what `data` is a view of, if it lies in a file

    def floats(self) -> np.ndarray:
        """A float32 copy, in `shape`."""
        self.check()
        self.check_finite(self.data)
        return _decode(self.data, self.type)

    def rows(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Rows of a matrix as float32 (len(ids), in). Only those rows are read."""
        if len(ids) == 0:
            return np.empty((0, self.shape[-1]), np.float32)
        if len(ids) > FEW_ROWS:
            return _decode(self.take(ids), self.type)
        self.check()
        return np.concatenate([self._recent_row(int(i)) for i in ids])

    @cached_property
    def _recent_row(self) -> Callable[[int], np.ndarray]:
        """A round embeds each of its tokens up to three times, and decoding a row takes longer than copying it."""
        twin = replace(self)  # a reference to self would keep the file open until a garbage collection
        return lru_cache(RECENT_BYTES // (4 * self.shape[-1]))(lambda i: _decode(twin.take([i]), twin.type))

    def take(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """The same rows in the file's encoding. They are the file's as it was opened, or this raises."""
        return self.mapping.take(self.data, ids) if self.mapping else self.data.take(ids, axis=0)

    def check(self) -> None:
        """Raise if the file has changed since it was opened."""
        if self.mapping:
            self.mapping.check()

    def check_finite(self, part: np.ndarray) -> None:
        """Raise if `part`, some whole rows of `data`, holds NaN or infinity. Only the blocks' scales are read."""
        if self.type.name not in _FLOAT_FIELDS:
            return
        width, exponent, offsets = _FLOAT_FIELDS[self.type.name]
        block_bytes = gguf.GGML_QUANT_SIZES[self.type][1]
        blocks = part.reshape(-1, block_bytes).view(f"<u{width}")
        step = _SCAN_BYTES // block_bytes
        for start in range(0, len(blocks), step):
            if any((blocks[start : start + step, at // width] & exponent).max() == exponent for at in offsets):
                where = self.mapping.path if self.mapping else "The model"
                raise ModelError(
                    f"{where} is damaged: tensor {self.name!r} holds NaN or infinity. Download or convert it again."
                )

    def release(self, part: np.ndarray | None = None) -> None:
        """Let the OS drop the pages under `part`, a contiguous view of `data`. They come back if read again."""
        if self.mapping:
            self.mapping.release(self.data if part is None else part)


def _decode(data: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
    if kind in _PLAIN_TYPES:
        return data.view(_PLAIN_TYPES[kind]).astype(np.float32)
    return gguf.dequantize(data, kind)


@cache
def can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        _decode(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
