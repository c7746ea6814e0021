"""The output matrix, which turns hidden states into logits: all of them, or just some for a drafter's short list."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dotspec.gguf_loader import Tensor
from dotspec.kernels.fields import TILE
from dotspec.kernels.matmul import JOB_ROWS, make_jobs, matmul
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.tape import Backend, Recorded, Tape, aligned_zeros

Scores = tuple[np.ndarray | None, np.ndarray]  # ascending token ids (None for 0, 1, 2...) and their logits

BAND = 4096  # consecutive token ids that can be scored on their own


class Output:
    def __init__(self, backend: Backend, matrix: Matrix, favourites: Sequence[int] = ()) -> None:
        self.backend = backend
        self.matrix = matrix
        self.favourites = favourites
        self._whole = Recorded(backend, self.record)
        self._jobs = np.zeros((matrix.rows // BAND + JOB_ROWS, 3), np.int64)
        self._by_band = Recorded(backend, functools.partial(_band_logits, matrix, self._jobs))

    def __call__(self, hidden: np.ndarray) -> np.ndarray:
        return self._whole(hidden)

    def record(self, tape: Tape, hidden: np.ndarray) -> np.ndarray:
        return _first_logits(self.matrix, self.matrix.rows, tape, hidden)

    def score_bands(self, hidden: np.ndarray, bands: list[int]) -> np.ndarray:
        """Row i's logits for band `bands[i]`, which ascend. Bands go through the same matmul as experts do."""
        if not bands:
            return np.empty((0, BAND), np.float32)
        jobs = make_jobs(list(Counter(bands).items()))
        with self.backend.lock:
            self._jobs[: len(jobs)] = jobs
            self._jobs[len(jobs) :] = 0
            return self._by_band(hidden)

    def score_favourites(self, hidden: np.ndarray) -> np.ndarray:
        return self._favourite_rows.scores(hidden, len(self.favourites)) if len(self.favourites) else hidden[:, :0]

    def own_short_scores(self, hidden: np.ndarray) -> Scores | None:
        """For a matrix that has its own way to narrow the vocabulary, the scores of one hidden state (1, dim)."""
        return None

    @functools.cached_property
    def _favourite_rows(self) -> Subset:
        subset = Subset(self, len(self.favourites))
        subset.put(0, np.array(self.favourites))
        return subset


class Subset:
    """Chosen rows of an output matrix, copied together so that scoring them reads nothing else."""

    def __init__(self, whole: Output, capacity: int, busy: bool = False) -> None:
        """One that is `busy` is refilled at every step, so it keeps the whole matrix's rows at hand in memory."""
        self.backend = whole.backend
        self.source = whole.matrix.tensor
        self._busy = busy
        self.raw = np.zeros((capacity, self.source.data.shape[-1]), np.uint8)
        self.matrix = Matrix(Tensor(self.source.name, self.source.type, (capacity, whole.matrix.columns), self.raw))
        self.packed = self.matrix.packed = aligned_zeros((self.matrix.size,), np.uint8)
        self.matrix.addresses[0] = self.packed.ctypes.data
        self._by_width: dict[int, Recorded] = {}

    def put(self, first: int, ids: np.ndarray) -> None:
        if self._busy and self.source.mapping:
            self.source = replace(self.source, data=self.source.take(range(self.source.shape[0])), mapping=None)
        self.raw[first : first + len(ids)] = self.source.take(ids)
        start = first // TILE * TILE
        stop = -(-(first + len(ids)) // TILE) * TILE
        self.matrix.pack(self.backend, self.raw[start:stop], self.packed, start)

    def scores(self, hidden: np.ndarray, count: int) -> np.ndarray:
        """The logits of the first `count` rows."""
        width = min(-(-count // 128) * 128, self.matrix.rows)  # few widths, so few tapes
        if width not in self._by_width:
            self._by_width[width] = Recorded(self.backend, functools.partial(_first_logits, self.matrix, width))
        return self._by_width[width](hidden)[:, :count]


def _first_logits(matrix: Matrix, width: int, tape: Tape, hidden: np.ndarray) -> np.ndarray:
    out = tape.result(len(hidden), width) if width > 16 * BAND else tape.empty(len(hidden), width)
    matmul(tape, hidden, [matrix], [out])
    return out


def _band_logits(matrix: Matrix, jobs: np.ndarray, tape: Tape, hidden: np.ndarray) -> np.ndarray:
    out = tape.empty(len(hidden), BAND)
    matmul(tape, hidden, [matrix.as_stack(BAND)], [out], jobs=jobs[: len(hidden)])
    return out
