"""The estimates that `draft_tokens="auto"` goes by.

One more guess is worth having if the tokens that it is expected to add exceed what the engine would produce anyway in
the time that it takes. So there are three things to measure: each drafter's acceptance, the cost of its step, and the
cost and yield of a verify pass. None of this can change a token.

Old measurements decay toward a hopeful prior, and an idle drafter is tried again from time to time, so an estimate
that was wrong recovers.
"""

from __future__ import annotations

import statistics
from collections import deque

PRIOR_ACCEPTANCE = 0.7
DECAY_PER_ROUND = 0.988
DECAY_PER_GUESS = 0.985
BUCKETS = 8  # of a drafter's confidence
# Rounds that a drafter is left idle before it is tried again. That doubles each time, until tries take 1% of the time.
SHORTEST_IDLE = 8
LONGEST_IDLE = 512
EXPLORING_SHARE = 0.01


class _Mean:
    """An exponentially weighted mean, which starts at a prior."""

    def __init__(self) -> None:
        self.total = 0.0
        self.weight = 0.0

    def add(self, total: float, weight: float = 1) -> None:
        self.total += total
        self.weight += weight

    def decay(self, factor: float) -> None:
        self.total *= factor
        self.weight *= factor

    def value(self, prior: float, prior_weight: float = 1) -> float:
        return (self.total + prior * prior_weight) / (self.weight + prior_weight)


class Acceptance:
    """How often one drafter has been right, among guesses that were reached: those before them were all accepted."""

    def __init__(self) -> None:
        self._overall = _Mean()
        self._per_confidence = _Mean()  # right guesses over summed confidence: 1 for a drafter that is calibrated
        self._buckets = [_Mean() for _ in range(2 * BUCKETS)]  # by confidence, unopposed and then opposed

    @property
    def overall(self) -> float:
        return self._overall.value(PRIOR_ACCEPTANCE)

    def chance(self, confidence: float, opposed: bool) -> float:
        # A bucket's estimate starts at or below the drafter's confidence. Only acceptance measured in that bucket can
        # raise it: otherwise a run of good short matches would make every long match look certain.
        prior = confidence * min(1, self._per_confidence.value(1, 2))
        return self._bucket(confidence, opposed).value(prior**2 if opposed else prior, 6)

    def learn(self, guesses: list[tuple[float, bool, bool]]) -> None:
        """A round's guesses, each as its confidence, whether it was opposed, and whether it was right."""
        decay = DECAY_PER_ROUND * DECAY_PER_GUESS ** len(guesses)
        for mean in (self._overall, self._per_confidence, *self._buckets):
            mean.decay(decay)
        for confidence, opposed, right in guesses:
            self._overall.add(right)
            self._per_confidence.add(right, confidence)
            self._bucket(confidence, opposed).add(right)

    def _bucket(self, confidence: float, opposed: bool) -> _Mean:
        return self._buckets[BUCKETS * opposed + min(int(confidence * BUCKETS), BUCKETS - 1)]


class StepCost:
    """One drafter's step at one batch size, for each sequence in it, as a share of a verify pass."""

    def __init__(self, sequences: int) -> None:
        self._prior = 0.05 / sequences**0.5
        self._shares: deque[float] = deque(maxlen=15)
        self._idle = 0  # rounds since its last step
        self._idle_limit = SHORTEST_IDLE

    @property
    def share(self) -> float:
        """A median, as a step is short and easily disturbed. The prior breaks ties."""
        return statistics.median_low([self._prior, *self._shares] if len(self._shares) % 2 == 0 else self._shares)

    @property
    def is_due(self) -> bool:
        """Whether to try the drafter now, whatever the estimates say."""
        return self._idle >= self._idle_limit

    def note(self, share: float | None, row: float) -> None:
        """A round has passed, with a step at this cost or with none."""
        if share is None:
            self._idle += 1
            return
        if self.is_due:
            self._shares.clear()  # the old times may be those of a busy moment
            affordable = max(SHORTEST_IDLE, (share + row) / EXPLORING_SHARE)
            self._idle_limit = int(min(2 * self._idle_limit, affordable, LONGEST_IDLE))
        elif not self._idle:
            self._idle_limit = max(SHORTEST_IDLE, self._idle_limit - 1)
        self._shares.append(share)
        self._idle = 0


class PassCost:
    """Verify passes at one batch size. A fuller batch has a higher rate and more expensive rows, so it drafts less."""

    def __init__(self, sequences: int) -> None:
        self._sequences = sequences
        self._last: tuple[int, float] | None = None  # the last pass's rows and seconds
        self._seen: set[int] = set()  # row counts; the first pass with each is slow, as it records a tape
        self._row = _Mean()
        self._rate = _Mean()

    @property
    def rate(self) -> float:
        """Tokens in the time of a pass. A cost in passes, times this, is a cost in tokens."""
        # A batch seldom repeats its shape, so it records more tapes than are timed here. It must gain by a margin.
        margin = 1.2 - 0.2 / self._sequences
        return max(self._sequences, self._rate.value(self._sequences)) * margin

    @property
    def row(self) -> float:
        """One more row, as a share of the pass."""
        # The prior is that a pass of n rows takes sqrt(4**2 + n**2), which lies between a 2B model's on an Ice Lake
        # Xeon and on Zen 3. It is light, as a command's first reply is often its only one.
        rows = self._sequences + 1
        return min(max(self._row.value(rows / (4**2 + rows**2), 2), 0.01), 1 / self._sequences)

    def begin_reply(self) -> None:
        """New text may go slower than the last, whose rate would make its first drafts seem too expensive."""
        self._rate.decay(0.1)

    def note(self, rows: int, tokens: int, drafting: float, verifying: float) -> None:
        """A round has passed: its totals over all sequences, and its seconds."""
        self._rate.decay(0.9)
        self._rate.add(tokens, 1 + min(drafting / verifying, 2))
        self._row.decay(0.985)
        if rows not in self._seen:
            self._seen.add(rows)
            return
        if self._last and (more := rows - self._last[0]):
            # A line through the differences of neighbouring passes, which a growing context does not tilt.
            growth = 2 * (verifying - self._last[1]) / (verifying + self._last[1])
            if abs(growth) < 0.3 + abs(more) / rows:  # or else something else had the core
                self._row.add(growth * more, more * more)
        self._last = rows, verifying
