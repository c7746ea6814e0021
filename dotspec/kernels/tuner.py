"""Finding the settings of settings.py that suit this machine, by timing them.

CPUs of one name differ, and most are ones that we never see. So the real matmul is timed on the model's own weights.
Candidates take turns, and the slower half drops out after each heat. The choice is kept with the compiled kernels.
No setting changes a bit of any result, so a bad choice only costs time.
"""

from __future__ import annotations

import itertools
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dotspec.kernels import cache
from dotspec.kernels.fields import TILE
from dotspec.kernels.matmul import matmul
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.settings import Reading, Tuning
from dotspec.kernels.tape import Backend, Tape

T = TypeVar("T")

SMALLEST = 128 << 20  # bytes of weights; fewer may stay in the CPU's cache, and are not tuned for
PIECE = 6 << 20  # bytes in one timing, at most: about a matrix of a small model
MORE_ROWS = 4  # a round of three drafts
STREAMS = (1, 2, 4)
TASK_BYTES = (256 << 10, 1 << 20, 4 << 20)
PREFETCHES = ((512, 1), (1024, 1), (2048, 1), (4096, 1), (8192, 1), (2048, 2), (4096, 2), (4096, 3))  # ahead, tries
HEAT_SECONDS = 0.1
IDLE = 0.8  # the least share of their time for which the threads must have had a core
KEPT_SECONDS = 7 * 86400  # a neighbour that took memory bandwidth and no core goes unseen, so no choice lasts

on_tune: Callable[[], None] = lambda: None  # noqa: E731


def tune(backend: Backend, matrices: Sequence[Matrix]) -> None:
    """Set the backend's tuning for a loaded model, timing it unless a choice is kept."""
    alike = defaultdict(list)
    for matrix in matrices:
        if matrix.packed is not None:
            alike[matrix.format, matrix.columns].append(matrix)
    chosen = max(alike.values(), key=_size, default=[])
    if _size(chosen) < SMALLEST:
        return
    name = f"tuning_{chosen[0].format.type.name}_{backend.threads}"
    made, backend.tuning = _kept(name)
    if 0 <= time.time() - made < KEPT_SECONDS:
        return
    trial = Trial(backend, chosen)
    if trial.is_busy():  # timing would mislead; a later launch tries again
        return
    on_tune()
    share = _share_of_cores(backend.threads)
    best = trial.best()
    if share() >= IDLE:
        backend.tuning = best
        cache.write(name, json.dumps([time.time(), *best]).encode())


def _size(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.count * matrix.size for matrix in matrices)


def forget() -> None:
    """Have the next load time the settings again."""
    cache.remove("tuning_*")


def _kept(name: str) -> tuple[float, Tuning]:
    """When the kept choice was made, and the choice."""
    if (stored := cache.read(name)) is None:
        return 0, Tuning()
    made, one_row, more_rows, timed = json.loads(stored)
    return made, Tuning(Reading(*one_row), Reading(*more_rows), timed)


def _share_of_cores(threads: int) -> Callable[[], float]:
    """Waiting workers spin, so on an idle machine every thread uses all of its time."""
    used = time.process_time()
    started = time.perf_counter()
    return lambda: (time.process_time() - used) / threads / (time.perf_counter() - started)


class Trial:
    """Times matrices of one format and width, a piece at a time. Each timing takes the next, which no cache holds."""

    def __init__(self, backend: Backend, matrices: Sequence[Matrix]) -> None:
        self.backend = backend
        largest = max(matrices, key=lambda matrix: matrix.rows)
        rows = max(1, min(largest.size, PIECE) // largest.tile_size) * TILE
        self.piece = Matrix(replace(largest.tensor, shape=(rows, largest.columns), data=np.empty((rows, 0), np.uint8)))
        self.piece.packed = largest.packed  # in memory, at the address that `seconds` gives it
        size = self.piece.size
        starts = ((matrix, at) for matrix in matrices for at in range(0, matrix.count * matrix.size - size + 1, size))
        self.addresses = itertools.cycle([matrix.addresses[0] + at for matrix, at in starts])
        self.tapes: dict[tuple[Reading, int], Tape] = {}

    def best(self) -> Tuning:
        readings = [Reading(streams, *prefetch) for streams, prefetch in itertools.product(STREAMS, PREFETCHES)]
        return Tuning(self._best_reading(readings, 1), self._best_reading(readings, MORE_ROWS), timed=True)

    def is_busy(self) -> bool:
        self.seconds(Reading(), 1)
        share = _share_of_cores(self.backend.threads)
        end = time.perf_counter() + 0.05
        while time.perf_counter() < end:
            self.seconds(Reading(), 1)
        return share() < IDLE

    def seconds(self, reading: Reading, rows: int) -> float:
        if (reading, rows) not in self.tapes:
            tape = self.tapes[reading, rows] = Tape(self.backend)
            x = np.ones((rows, self.piece.columns), np.float32)
            matmul(tape, x, [self.piece], [tape.empty(rows, self.piece.rows)], reading=reading)
        self.piece.addresses[0] = next(self.addresses)
        started = time.perf_counter()
        self.tapes[reading, rows].run()
        return time.perf_counter() - started

    def _best_reading(self, readings: list[Reading], rows: int) -> Reading:
        best = _race(readings, lambda reading: self.seconds(reading, rows))
        return _race([best._replace(task_bytes=size) for size in TASK_BYTES], lambda each: self.seconds(each, rows))


def _race(candidates: Sequence[T], seconds: Callable[[T], float]) -> T:
    """Times are compared within a turn, as the machine's speed drifts, and by their median, as it stalls."""
    turns: list[dict[T, float]] = []  # those of earlier heats count too
    order = random.Random(0)
    left = list(candidates)
    while len(left) > 1:
        end = time.perf_counter() + HEAT_SECONDS
        fewest = len(turns) + 3
        while len(turns) < fewest or time.perf_counter() < end:
            turns.append({candidate: seconds(candidate) for candidate in order.sample(left, len(left))})
        middles = [statistics.median(turn[candidate] for candidate in left) for turn in turns]
        scores = {c: statistics.median(turn[c] / m for turn, m in zip(turns, middles, strict=True)) for c in left}
        left = sorted(left, key=scores.__getitem__)[: (len(left) + 1) // 2]
    return left[0]
