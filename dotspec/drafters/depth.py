"""The evidence that `draft_tokens="auto"` goes by.

One more draft is worth having if the tokens that it is expected to add exceed what the engine would produce anyway in
the time that it takes. So there are three things to measure: each drafter's record, the cost of its step and of a row
in the verify pass, and the current rate. None of this can change a token.

No verdict is final. Evidence fades toward a hopeful prior, and a drafter that has rested for a while is timed afresh.
"""

from __future__ import annotations

import statistics
from collections import deque

HOPE = 0.7  # the acceptance assumed without evidence
FADE_PER_ROUND, FADE_PER_GUESS = 0.988, 0.985
BANDS = 8  # of a drafter's confidence
# Rounds that a drafter rests before it is tried again. The rest doubles with each try, until tries take 1% of the time.
SHORTEST_REST, LONGEST_REST, TRYING_SHARE = 8, 512, 0.01


class _Mean:
    """A mean of fading evidence, which starts at a prior that has the weight of one sample."""

    def __init__(self) -> None:
        self.total = self.weight = 0.0

    def add(self, total: float, weight: float = 1) -> None:
        self.total += total
        self.weight += weight

    def fade(self, factor: float) -> None:
        self.total *= factor
        self.weight *= factor

    def value(self, prior: float, weight: float = 1) -> float:
        return (self.total + prior * weight) / (self.weight + weight)


class Record:
    """How often one drafter has been right, among guesses whose forerunners were all accepted."""

    def __init__(self) -> None:
        self.accepted = _Mean()
        self.claimed = _Mean()  # the same, per unit of the drafter's confidence
        self.bands = [_Mean() for _ in range(2 * BANDS)]  # by confidence, unopposed and then opposed

    @property
    def acceptance(self) -> float:
        return self.accepted.value(HOPE)

    def chance(self, confidence: float, opposed: bool) -> float:
        # Only a band's own evidence lifts it above the claim, or a good run would make every long match look certain.
        prior = confidence * min(1, self.claimed.value(1, 2))
        return self._band(confidence, opposed).value(prior**2 if opposed else prior, 6)

    def learn(self, verdicts: list[tuple[float, bool, bool]]) -> None:
        """A round's guesses, each as its confidence, whether it was opposed, and whether it was right."""
        for mean in (self.accepted, self.claimed, *self.bands):
            mean.fade(FADE_PER_ROUND * FADE_PER_GUESS ** len(verdicts))
        for confidence, opposed, right in verdicts:
            self.accepted.add(right)
            self.claimed.add(right, confidence)
            self._band(confidence, opposed).add(right)

    def _band(self, confidence: float, opposed: bool) -> _Mean:
        return self.bands[BANDS * opposed + min(int(confidence * BANDS), BANDS - 1)]


class StepCost:
    """One drafter's step at one batch size, for each sequence in it, as a share of a verify pass."""

    def __init__(self, sequences: int) -> None:
        self.prior = 0.05 / sequences**0.5
        self.shares: deque[float] = deque(maxlen=15)  # a median, as a step is short and easily disturbed
        self.rested, self.rest = 0, SHORTEST_REST

    @property
    def share(self) -> float:
        return statistics.median_low([self.prior, *self.shares] if len(self.shares) % 2 == 0 else self.shares)

    @property
    def is_due(self) -> bool:
        """Whether to try the drafter now, whatever the evidence says."""
        return self.rested >= self.rest

    def note(self, share: float | None, row: float) -> None:
        """A round has passed, with a step at this cost or with none."""
        if share is None:
            self.rested += 1
            return
        if self.is_due:  # the old times may be those of a busy moment
            self.shares.clear()
            self.rest = int(min(2 * self.rest, max(SHORTEST_REST, (share + row) / TRYING_SHARE), LONGEST_REST))
        elif not self.rested:
            self.rest = max(SHORTEST_REST, self.rest - 1)
        self.shares.append(share)
        self.rested = 0


class PassCost:
    """Verify passes at one batch size. A fuller batch has a higher rate and dearer rows, so it drafts less."""

    def __init__(self, sequences: int) -> None:
        self.sequences = sequences
        self._last: tuple[int, float] | None = None  # the last pass's rows and seconds
        self._seen: set[int] = set()  # row counts; the first pass with each is slow, as it records a tape
        self._row, self._rate = _Mean(), _Mean()

    @property
    def rate(self) -> float:
        """Tokens in the time of a pass: what a share of that time is worth."""
        # A batch seldom repeats its shape, so it records more tapes than are timed here. It must gain by a margin.
        return max(self.sequences, self._rate.value(self.sequences)) * (1.2 - 0.2 / self.sequences)

    @property
    def row(self) -> float:
        """One more row, as a share of the pass."""
        # The prior is near what a 2B model showed on an Ice Lake Xeon, where a pass of n rows took about
        # sqrt(6**2 + n**2). A few rounds outweigh it.
        rows = self.sequences + 1
        return min(max(self._row.value(rows / (6**2 + rows**2), 8), 0.01), 1 / self.sequences)

    def begin_reply(self) -> None:
        """New text may go slower than the last, whose rate would make its first drafts seem too dear."""
        self._rate.fade(0.1)

    def note(self, rows: int, tokens: int, drafting: float, verifying: float) -> None:
        """A round has passed: its totals over all sequences, and its seconds."""
        self._rate.fade(0.9)
        self._rate.add(tokens, 1 + min(drafting / verifying, 2))
        self._row.fade(0.985)
        if rows not in self._seen:
            return self._seen.add(rows)
        if self._last and (more := rows - self._last[0]):
            # A line through the differences of neighbouring passes, which a growing context does not tilt.
            growth = 2 * (verifying - self._last[1]) / (verifying + self._last[1])
            if abs(growth) < 0.3 + abs(more) / rows:  # or else something else had the core
                self._row.add(growth * more, more * more)
        self._last = rows, verifying
