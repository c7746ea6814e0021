"""Finding the settings of settings.py that suit this machine, by timing them.

CPUs of one name differ, and most are ones that we never see. So the real matmul is timed on made-up weights, before
the model's own take the memory. Candidates take turns, and the slower half drops out after each heat. The choice is
kept with the compiled kernels. No setting changes a bit of any result, so a bad choice only costs time.
"""

from __future__ import annotations

import itertools
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from dotspec.gguf_loader import Tensor
from dotspec.kernels import cache
from dotspec.kernels.formats import Format
from dotspec.kernels.matmul import matmul
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.settings import Reading, Tuning
from dotspec.kernels.tape import Backend, Tape, aligned_zeros

T = TypeVar("T")

SMALLEST, LARGEST = 64 << 20, 512 << 20  # bytes of made-up weights. A model below twice the first is not tuned for.
SHAPES = ((6144, 2048), (2048, 6144), (2048, 2048))  # one timing is about a layer of a small model
MORE_ROWS = 4  # a round of three drafts
STREAMS, TASK_BYTES = (1, 2, 3, 4, 8), (256 << 10, 1 << 20, 4 << 20)
PREFETCHES = ((512, 1), (1024, 1), (2048, 1), (4096, 1), (8192, 1), (2048, 2), (4096, 2), (4096, 3))  # ahead, tries
HEAT_SECONDS = 0.2
IDLE = 0.8  # the least share of their time for which the threads must have had a core
KEPT_SECONDS = 7 * 86400  # a neighbour that took memory bandwidth and no core goes unseen, so no choice lasts

on_tune: Callable[[], None] = lambda: None  # noqa: E731


def tune(backend: Backend, matrices: Sequence[Matrix], memory: int) -> None:
    """Set the backend's tuning for a model, timing it unless a choice is kept. `memory` is the bytes free to use."""
    sizes: Counter[Format] = Counter()
    for matrix in matrices:
        sizes[matrix.format] += matrix.count * matrix.size
    size = min(sizes.total() // 2, memory // 4, LARGEST)
    if not backend.compiled or size < SMALLEST:
        return
    format, size = sizes.most_common(1)[0][0], 1 << size.bit_length() - 1
    name = f"tuning_{format.type.name}_{size >> 20}_{backend.threads}"
    made, backend.tuning = _kept(name)
    if 0 <= time.time() - made < KEPT_SECONDS:
        return
    trial = Trial(backend, format, size)
    if trial.is_busy():  # timing would mislead; a later launch tries again
        return
    on_tune()
    share = _share_of_cores(backend.threads)
    best = trial.best()
    if share() >= IDLE:
        backend.tuning = best
        cache.write(name, json.dumps([time.time(), *best]).encode())


def forget() -> None:
    """Have the next load time the settings again."""
    cache.remove("tuning_*")


def _kept(name: str) -> tuple[float, Tuning]:
    """When the kept choice was made, and the choice."""
    if (stored := cache.read(name)) is None:
        return 0, Tuning()
    made, one_row, more_rows, huge_pages, timed = json.loads(stored)
    return made, Tuning(Reading(*one_row), Reading(*more_rows), huge_pages, timed)


def _share_of_cores(threads: int) -> Callable[[], float]:
    """Waiting workers spin, so on an idle machine every thread uses all of its time."""
    used, started = time.process_time(), time.perf_counter()
    return lambda: (time.process_time() - used) / threads / (time.perf_counter() - started)


class Trial:
    """Made-up weights of one format. Each timing reads the next part of them, so none finds its weights in a cache."""

    def __init__(self, backend: Backend, format: Format, size: int) -> None:
        self.backend, self.size = backend, size
        self.matrices = [Matrix(Tensor("", format.type, shape, np.empty((shape[0], 0), np.uint8))) for shape in SHAPES]
        self.memory: dict[bool, np.ndarray] = {}  # with huge pages, and without
        self.tapes: dict[tuple[Reading, int], Tape] = {}
        self.at = 0

    def best(self) -> Tuning:
        readings = [Reading(streams, *prefetch) for streams, prefetch in itertools.product(STREAMS, PREFETCHES)]
        one_row, more_rows = self._best_reading(readings, 1), self._best_reading(readings, MORE_ROWS)
        # Huge pages cost nothing when they do not help, so they must lose clearly.
        pages = _race([True, False], lambda huge: self.seconds(one_row, 1, huge) * (1 if huge else 1.05))
        return Tuning(one_row, more_rows, pages, timed=True)

    def is_busy(self) -> bool:
        self.seconds(Reading(), 1)
        share, end = _share_of_cores(self.backend.threads), time.perf_counter() + 0.1
        while time.perf_counter() < end:
            self.seconds(Reading(), 1)
        return share() < IDLE

    def seconds(self, reading: Reading, rows: int, huge_pages: bool = True) -> float:
        if huge_pages not in self.memory:
            self.memory[huge_pages] = aligned_zeros((self.size,), np.uint8, huge_pages)
            self.memory[huge_pages].fill(0x3C)  # an ordinary number in every type of scale
        if (reading, rows) not in self.tapes:
            self.tapes[reading, rows] = self._record(reading, rows)
        for matrix in self.matrices:
            self.at = self.at if self.at + matrix.size <= self.size else 0
            matrix.packed = self.memory[huge_pages][self.at : self.at + matrix.size]
            matrix.addresses[0], self.at = matrix.packed.ctypes.data, self.at + matrix.size
        started = time.perf_counter()
        self.tapes[reading, rows].run()
        return time.perf_counter() - started

    def _best_reading(self, readings: list[Reading], rows: int) -> Reading:
        best = _race(readings, lambda reading: self.seconds(reading, rows))
        return _race([best._replace(task_bytes=size) for size in TASK_BYTES], lambda each: self.seconds(each, rows))

    def _record(self, reading: Reading, rows: int) -> Tape:
        tape = Tape(self.backend)
        for matrix in self.matrices:
            matrix.packed = matrix.raw  # in memory, at the address that `seconds` gives it
            x, out = np.ones((rows, matrix.columns), np.float32), tape.empty(rows, matrix.rows)
            matmul(tape, x, [matrix], [out], reading=reading)
        return tape


def _race(candidates: Sequence[T], seconds: Callable[[T], float]) -> T:
    """Times are compared within a turn, as the machine's speed drifts, and by their median, as it stalls."""
    turns: list[dict[T, float]] = []  # those of earlier heats count too
    order, left = random.Random(0), list(candidates)
    while len(left) > 1:
        end, fewest = time.perf_counter() + HEAT_SECONDS, len(turns) + 3
        while len(turns) < fewest or time.perf_counter() < end:
            turns.append({candidate: seconds(candidate) for candidate in order.sample(left, len(left))})
        middles = [statistics.median(turn[candidate] for candidate in left) for turn in turns]
        scores = {c: statistics.median(turn[c] / m for turn, m in zip(turns, middles, strict=True)) for c in left}
        left = sorted(left, key=scores.__getitem__)[: (len(left) + 1) // 2]
    return left[0]
