"""Record a pass once, then replay it with no Python between the kernels.

A layer's Python code does not compute: it writes kernel calls on a tape. The tape for each shape of input is
recorded once, and from then on a whole pass is one call to the thread pool. So code that records must never look
inside an activation; work that has to, such as routing to experts, goes on the tape as a `host` step.
With the NumPy backend every call is a host step: the kernel's twin.
"""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from dotspec.kernels.kernel import Kernel
from dotspec.kernels.settings import Tuning
from dotspec.kernels.shelter import sheltered
from dotspec.kernels.spans import Span, Spans
from dotspec.kernels.threads import COLUMNS, JOINED, STAGE, Pool


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Zeros that start on a cache line.

    Large arrays are mapped, so they take no memory until written, and give it all back when dropped: malloc would keep
    a heap of them for every thread. Without huge pages, streaming is often bound by the TLB.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 1 << 16:
        memory = np.zeros(size + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
    private = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, size, **private)
    except OSError as error:
        raise MemoryError(f"Cannot map {size:,} bytes: {error}") from None
    if size >= 1 << 22:
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype).reshape(shape)


class Backend:
    """What the tapes of one engine share: threads, working memory, and the lock that lets one run at a time."""

    def __init__(self, threads: int = 1, compiled: bool = True) -> None:
        self.threads = threads
        self.compiled = compiled  # if not, the twins do the work
        self.tuning = Tuning()
        self.lock = threading.RLock()
        # By size, the blocks that no recording is using. Tapes own them, so a block goes with the last that has it.
        self.spare: dict[int, list[weakref.ref[np.ndarray]]] = defaultdict(list)
        self.close: Callable[[], object] = lambda: None

    @functools.cached_property
    def pool(self) -> Pool:
        def start() -> Pool:
            pool = Pool(self.threads)
            self.close = weakref.finalize(self, pool.close)
            return pool

        return sheltered(start, "dotspec-pool")

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        if "pool" in vars(self):
            self.pool.after_fork()


class _Lease:
    """A block of working memory, which is spare again when the last array that views it is dropped.

    A tape replays in the order that it was recorded, so from that point of the tape on the block is free.
    """

    def __init__(self, backend: Backend, size: int) -> None:
        self.spare = backend.spare[size]
        block = None
        while block is None:
            block = self.spare.pop()() if self.spare else aligned_zeros((size,), np.uint8)
        self.block = block
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        if hasattr(self, "block"):  # or else there was no memory for it
            self.spare.append(weakref.ref(self.block))


def _is_leased(value: Any) -> bool:
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, _Lease)


def _unleased(value: Any) -> Any:
    """The same memory without the lease, for a tape to keep. The block lives as long as the tape."""
    return np.asarray(SimpleNamespace(__array_interface__=value.__array_interface__)) if _is_leased(value) else value


class Tape:
    def __init__(self, backend: Backend, sequences: int = 0) -> None:
        self.backend = backend
        self.spans = Spans(sequences)  # where each sequence's rows and state are
        self.shared: dict[Any, np.ndarray] = {}  # results that several layers use, by a key of theirs
        self._steps: list[Callable[[], None]] = []
        self._calls: list[list[int]] = []  # rows of the pool program being recorded
        self._stage = 0  # the row where its last stage starts
        self._in_use: list[Any] = []  # that stage's arguments: calls that run together must not share a block
        self._kept: list[Any] = []  # whatever the programs point to
        self._result: np.ndarray | None = None  # a stand-in, whose memory is never touched
        self._result_pointers: list[tuple[array[int], int]] = []  # kernels' words, and which points to it

    def empty(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        """Working memory. Its contents last only for one run of the tape."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        lease = _Lease(self.backend, 1 << (size - 1).bit_length())
        self._kept.append(lease.block)
        return np.asarray(lease)[:size].view(dtype).reshape(shape)

    def result(self, *shape: int) -> np.ndarray:
        """Room for a large result, which kernels must take whole. Each run writes a new array, which saves a copy."""
        if not self.backend.compiled:
            return self.empty(*shape)
        self._result = aligned_zeros(shape)
        return self._result

    def tasks(self, floats: int, parts: int) -> int:
        """How many tasks to make of light work on so many floats, which can be cut into at most `parts`."""
        return 1 if floats < 16384 else min(parts, self.backend.threads * (1 if floats < 1 << 18 else 4))

    def add(self, kernel: Kernel, tasks: int, *arguments: Any, joined: bool = False) -> None:
        """Call a kernel. If `joined`, it may run at the same time as the call before it."""
        if not self.backend.compiled:
            return self.host(kernel.twin, *arguments)
        words = array("q", kernel.words(arguments))
        self._kept.append(words)
        for value in arguments:
            if isinstance(value, int) or _is_leased(value):
                continue
            self._kept.append(value)
            if self._result is not None and value is self._result:
                address = self._result.ctypes.data
                self._result_pointers += [(words, i) for i, word in enumerate(words) if word == address]
        if joined and self._calls:
            self._calls[self._stage][STAGE] += tasks
        else:
            self._stage = len(self._calls)
            self._in_use = []
            joined = False
        self._in_use.append(arguments)
        self._calls.append([kernel.address, words.buffer_info()[0], tasks, JOINED if joined else tasks])

    def host(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a Python function at this point of every run."""
        self._end_program()
        self._steps.append(functools.partial(function, *map(_unleased, arguments)))

    def run(self) -> None:
        with self.backend.lock:
            self._end_program()
            for step in self._steps:
                step()

    def run_for(self, output: np.ndarray) -> np.ndarray:
        """Run, and return what is written to `output` as an array that no later run changes."""
        if output is not self._result:
            self.run()
            return output.copy()
        fresh = np.empty_like(output)
        for words, place in self._result_pointers:
            words[place] = fresh.ctypes.data
        self.run()
        return fresh

    def _end_program(self) -> None:
        if self._calls:
            program = np.array([*self._calls, [0] * COLUMNS], np.int64)
            self._kept.append(program)
            self._steps.append(functools.partial(self.backend.pool.run, program.ctypes.data))
            self._calls = []
            self._in_use = []


class KernelList(Tape):
    """A tape that only notes which kernels are called, and so compiles none."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, sequences=1)
        self.kernels: dict[str, Kernel] = {}

    def add(self, kernel: Kernel, tasks: int, *arguments: Any, joined: bool = False) -> None:
        self.kernels[kernel.name] = kernel


class Recorded:
    """`function(tape, *arrays) -> array`, callable on real arrays. It is recorded once for each shape of input."""

    KEEP = 128  # tapes; recording a 2B model's pass again takes some 10 ms
    LARGEST = 64 << 20  # bytes of output. A larger pass is rare, so it keeps neither its tape nor its memory.

    def __init__(self, backend: Backend, function: Callable[..., np.ndarray]) -> None:
        self.backend = backend
        # A method's owner keeps this object. A strong reference back would keep its weights until a garbage collection.
        self._function: Any = weakref.WeakMethod(function) if isinstance(function, MethodType) else lambda: function
        self._tapes: dict[Any, tuple[Tape, list[np.ndarray], np.ndarray]] = {}

    def __call__(self, *arrays: np.ndarray, spans: Sequence[Span] = ()) -> np.ndarray:
        key = (len(spans), *(each.shape for each in arrays))
        with self.backend.lock:
            recording = self._tapes.pop(key) if key in self._tapes else self._record(arrays, len(spans))
            tape, inputs, output = recording
            if output.nbytes <= self.LARGEST:
                self._tapes[key] = recording
            if len(self._tapes) > self.KEEP:
                del self._tapes[next(iter(self._tapes))]  # the least recently used
            for buffer, given in zip(inputs, arrays, strict=True):
                buffer[...] = given
            if spans:
                tape.spans.fill(spans)
            result = tape.run_for(output)
            tape.spans.clear()  # or the tape would keep those sequences' memory alive
            return result

    def _record(self, arrays: Sequence[np.ndarray], sequences: int) -> tuple[Tape, list[np.ndarray], np.ndarray]:
        tape = Tape(self.backend, sequences)
        inputs = [tape.empty(*each.shape) for each in arrays]
        output = self._function()(tape, *inputs)
        tape.shared.clear()
        return tape, list(map(_unleased, inputs)), _unleased(output)
