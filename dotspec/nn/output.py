"""The output matrix, and how a drafter avoids reading most of it.

In a small model the output matrix is a third of the file, so three drafts over the whole vocabulary cost more than
a trunk pass. A drafter need not be complete: it scores a *short list*, and a token that is missing costs only a
rejected draft. The target always scores everything.

Tokenizers number their tokens roughly by frequency, and keep a script together. So a list is made of *bands* of
consecutive ids: the first few, and those in which the text keeps finding new tokens. To these it adds single tokens
that the text has used, or that the trunk ranked near the top.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from dotspec.gguf_loader import Tensor
from dotspec.kernels.matmul import JOB_ROWS, make_jobs, matmul
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.tape import Backend, Recorded, Tape, aligned_zeros

Scores = tuple[np.ndarray | None, np.ndarray]  # ascending token ids (None for 0, 1, 2...) and their logits

BAND = 4096  # token ids
# In English and code, about 23% / n**0.85 of the tokens are new to the text and lie past the first n bands.
NEW_PAST_FIRST, FALL = 0.23, 0.85
PRIOR_TOKENS, MEMORY = 128, 256  # the weight of that prior, and how far back the text counts
PRICE = 2.0  # a round reads its list about three times, and is somewhat longer than a trunk pass
SINGLES = 2048  # single tokens kept; the oldest make way
RUNNERS_UP, MARGIN = 8, 5.0  # how many of the trunk's runners-up join per token, and how near its pick they must be


class Output:
    """Hidden states to logits."""

    def __init__(self, backend: Backend, matrix: Matrix) -> None:
        self.backend, self.matrix = backend, matrix
        self._whole = Recorded(backend, functools.partial(_first_logits, matrix, matrix.rows))
        self._by_band = Recorded(backend, self._record_bands)
        self._jobs = np.zeros((matrix.rows // BAND + JOB_ROWS, 3), np.int64)

    def __call__(self, hidden: np.ndarray) -> np.ndarray:
        return self._whole(hidden)

    def draft_scores(self, hidden: np.ndarray, lists: Sequence[ShortList | None]) -> list[Scores]:
        """Each row's scores over its own list. A band is read once for all the rows that list it."""
        short = {i: own for i, own in enumerate(lists) if own and own.is_short}
        whole = [i for i in range(len(lists)) if i not in short]
        scores: dict[int, Scores] = {}
        if whole:
            scores |= {i: (None, logits) for i, logits in zip(whole, self(hidden[whole]), strict=True)}
        if short:
            bands, rows = np.array(sorted((band, i) for i, own in short.items() for band in own.bands)).T
            logits = self._score_bands(hidden[rows], bands)
            scores |= {i: own.complete(self, hidden[i : i + 1], logits[rows == i]) for i, own in short.items()}
        return [scores[i] for i in range(len(lists))]

    def _score_bands(self, hidden: np.ndarray, bands: np.ndarray) -> np.ndarray:
        """Row i's logits for band `bands[i]`, which ascend. Bands go through the same matmul as experts do."""
        jobs = make_jobs(list(enumerate(np.bincount(bands).tolist())))
        with self.backend.lock:
            self._jobs[: len(jobs)], self._jobs[len(jobs) :] = jobs, 0
            return self._by_band(hidden)

    def _record_bands(self, tape: Tape, hidden: np.ndarray) -> np.ndarray:
        out = tape.empty(len(hidden), BAND)
        matmul(tape, hidden, [self.matrix.as_stack(BAND)], [out], jobs=self._jobs[: len(hidden)])
        return out


class Subset:
    """Chosen rows of an output matrix, copied together so that scoring them reads nothing else."""

    def __init__(self, whole: Output, capacity: int) -> None:
        self.backend, self.source = whole.backend, whole.matrix.tensor
        self.raw = np.zeros((capacity, self.source.data.shape[-1]), np.uint8)
        self.matrix = Matrix(Tensor(self.source.name, self.source.type, (capacity, whole.matrix.columns), self.raw))
        self.packed = self.matrix.packed = aligned_zeros((self.matrix.size,), np.uint8)
        self.matrix.addresses[0] = self.packed.ctypes.data
        self._by_width: dict[int, Recorded] = {}

    def put(self, first: int, ids: np.ndarray) -> None:
        rows = self.raw[first : first + len(ids)]
        rows[:] = self.source.data[ids]
        self.matrix.pack(self.backend, rows, self.packed, first)

    def scores(self, hidden: np.ndarray, count: int) -> np.ndarray:
        """The logits of the first `count` rows, for one hidden state (1, dim)."""
        width = min(-(-count // 128) * 128, self.matrix.rows)  # few widths, so few tapes
        if width not in self._by_width:
            self._by_width[width] = Recorded(self.backend, functools.partial(_first_logits, self.matrix, width))
        return self._by_width[width](hidden)[0, :count]


def _first_logits(matrix: Matrix, width: int, tape: Tape, hidden: np.ndarray) -> np.ndarray:
    out = tape.empty(len(hidden), width)
    matmul(tape, hidden, [matrix], [out])
    return out


class ShortList:
    """One sequence's list. It depends only on that sequence's text, so caching and batching never change a draft."""

    def __init__(self, vocab_size: int, cost: float, always: Iterable[int] = ()) -> None:
        """`cost` is the share of a trunk pass that scoring the whole vocabulary takes."""
        self.vocab_size, count = vocab_size, max(1, vocab_size // BAND)  # tokens past the last band can be singles
        self.price = PRICE * cost * BAND / vocab_size  # a band must hold this share of the tokens to pay its way
        self.prior = -np.diff(NEW_PAST_FIRST / np.arange(1, count + 1) ** FALL, prepend=np.inf)
        self.new, self.tokens = np.zeros(count + 1), 0.0  # new tokens by band, and all tokens; both fade with age
        self.listed = np.ones(count + 1, bool)  # by band
        self.singles: list[int] = []  # by slot
        self.added = 0  # ever; slot `added % SINGLES` is the next
        self._known: set[int] = set()
        self._copies: dict[Output, tuple[Subset, int]] = {}  # each with the value of `added` that it reflects
        self._order: tuple[np.ndarray, np.ndarray] | None = None
        self._learn(always)

    @property
    def bands(self) -> list[int]:
        return np.flatnonzero(self.listed[:-1]).tolist()

    @property
    def is_short(self) -> bool:
        return not self.listed[-1]

    def __contains__(self, token: int) -> bool:
        return bool(self.listed[min(token // BAND, len(self.prior))]) or token in self._known

    def observe(self, tokens: Sequence[int], logits: Sequence[np.ndarray] = ()) -> None:
        """Take note of the text's next tokens, and of the trunk's logits for them."""
        for token in tokens:
            self.new *= 1 - 1 / MEMORY
            self.tokens += 1 - self.tokens / MEMORY
            if token >= BAND and token not in self._known:
                self.new[min(token // BAND, len(self.prior))] += 1
                self._learn([token])
        pays = (PRIOR_TOKENS * self.prior + self.new[:-1]) / (PRIOR_TOKENS + self.tokens) > self.price
        self.listed, self._order = np.append(pays, pays.all()), None
        for token, scores in zip(tokens, logits if self.is_short else (), strict=False):
            near = np.flatnonzero(scores[: self.vocab_size] > scores[token] - MARGIN)
            near = near[~self.listed[np.minimum(near // BAND, len(self.prior))]]
            if len(near) > RUNNERS_UP:
                near = near[np.argpartition(scores[near], -RUNNERS_UP)[-RUNNERS_UP:]]
            self._learn(near.tolist())

    def _learn(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if BAND <= token < self.vocab_size and token not in self._known:
                slot = self.added % SINGLES
                self._known.difference_update(self.singles[slot : slot + 1])
                self._known.add(token)
                self.singles[slot : slot + 1] = [token]
                self.added += 1

    def complete(self, output: Output, hidden: np.ndarray, by_band: np.ndarray) -> Scores:
        """Score the single tokens, and merge them with the bands' logits."""
        logits = by_band.ravel()
        if self.singles:
            logits = np.concatenate([logits, self._copy(output).scores(hidden, len(self.singles))])
        if self._order is None:
            ids = np.append(np.array(self.bands)[:, None] * BAND + np.arange(BAND), np.array(self.singles, np.int64))
            order = ids.argsort(kind="stable")
            order = order[np.diff(ids[order], prepend=-1) > 0]  # a single may lie in a listed band
            self._order = ids[order], order
        return self._order[0], logits[self._order[1]]

    def _copy(self, output: Output) -> Subset:
        subset, done = self._copies.get(output) or (Subset(output, SINGLES), 0)
        done = max(done, self.added - SINGLES)
        while done < self.added:  # twice, if the new slots wrap around
            fresh = np.array(self.singles[done % SINGLES :][: self.added - done])
            subset.put(done % SINGLES, fresh)
            output.matrix.tensor.release()
            done += len(fresh)
        self._copies[output] = subset, done
        return subset
