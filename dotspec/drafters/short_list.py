"""How a drafter avoids reading most of the output matrix.

In a small model that matrix is a third of the file, so three drafts over the whole vocabulary cost more than a trunk
pass. A drafter need not be complete: it scores a *short list*, and a token that is missing costs only a rejected
draft. The target always scores everything.

Tokenizers number their tokens roughly by frequency, and keep a script together. So a list is made of *bands* of
consecutive ids: the first few, and those in which the text keeps finding new tokens. To these it adds single tokens
that the text has used, or that the trunk ranked near the top. A trained head brings its own *favourites*, which take
the place of the first bands.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from dotspec.models import Model
from dotspec.nn.output import BAND, Output, Scores, Subset
from dotspec.options import Options

# In English and code, about 23% / n**0.85 of the tokens are new to the text and lie past the first n bands.
NEW_PAST_FIRST = 0.23
FALL = 0.85
PRIOR_TOKENS = 128  # the weight of that prior
MEMORY = 256  # how far back the text counts, in tokens
PRICE = 2.0  # a round reads its list about three times, and is somewhat longer than a trunk pass
SINGLES = 2048  # single tokens kept; the oldest make way
RUNNERS_UP = 8  # how many of the trunk's runners-up may join in a round
MARGIN = 5.0  # and how near to its pick they must be
CROWD = 4096  # with more tokens that near, the trunk has no opinion worth the search


def draft_scores(output: Output, hidden: np.ndarray, lists: Sequence[ShortList | None]) -> list[Scores]:
    """Each row's scores over its own list. A band is read once for all the rows that list it."""
    scores: dict[int, Scores] = {}
    short: dict[int, ShortList] = {}
    whole: list[int] = []
    for i, own in enumerate(lists):
        if own and (narrowed := output.own_short_scores(hidden[i : i + 1])):
            scores[i] = narrowed
        elif own and own.is_short:
            short[i] = own
        else:
            whole.append(i)
    if whole:
        scores |= {i: (None, logits) for i, logits in zip(whole, output(hidden.take(whole, 0)), strict=True)}
    if short:
        listed = sorted((band, i) for i, own in short.items() for band in own.bands)
        rows = [i for _, i in listed]
        by_band = output.score_bands(hidden.take(rows, 0), [band for band, _ in listed])
        favourites = output.score_favourites(hidden.take(list(short), 0))
        for (i, own), own_favourites in zip(short.items(), favourites, strict=True):
            own_bands = by_band if len(short) == 1 else by_band[np.equal(rows, i)]
            scores[i] = own.complete(output, hidden[i : i + 1], [own_favourites, own_bands.ravel()])
    return [scores[i] for i in range(len(lists))]


class ShortList:
    """One sequence's list. It depends on nothing but that sequence, so caching and batching never change a draft."""

    def __init__(
        self, vocab_size: int, cost: float, always: Iterable[int] = (), favourites: Sequence[int] = ()
    ) -> None:
        """`cost` is the share of a trunk pass that scoring the whole vocabulary takes."""
        count = max(1, vocab_size // BAND)  # tokens past the last band can be singles
        self.vocab_size = vocab_size
        self.price = PRICE * cost * BAND / vocab_size  # a band must hold this share of the tokens to pay its way
        prior = -np.diff(NEW_PAST_FIRST / np.arange(1, count + 1) ** FALL, prepend=np.inf)
        self.prior = [0.0] * count if len(favourites) else prior.tolist()  # by band
        self.favourites = np.array(favourites, np.int64)
        self._fixed = np.zeros(vocab_size, bool)  # the tokens that are always listed
        self._fixed[self.favourites if len(favourites) else slice(BAND)] = True
        self.new = [0.0] * (count + 1)  # by band, the tokens that were new to the text; decays with age
        self.tokens = 0.0  # all tokens, with the same decay
        self.bands = list(range(count))  # the listed ones
        self.singles: list[int] = []  # by slot
        self.added = 0  # ever; slot `added % SINGLES` is the next
        self._known: set[int] = set()
        self._copies: dict[Output, tuple[Subset, int]] = {}  # each with the value of `added` that it reflects
        self._order: tuple[np.ndarray, np.ndarray] | None = None
        self._learn(always)

    @classmethod
    def create(cls, output: Output, target: Model, options: Options) -> ShortList | None:
        """The list for a drafter that scores with `output`."""
        if options.draft_vocab == "full":
            return None
        size = min(output.matrix.rows, target.vocab_size)
        cost = output.matrix.size / target.pass_bytes
        return cls(size, cost, sorted(target.tokenizer.end_tokens), output.favourites)

    @property
    def is_short(self) -> bool:
        return len(self.bands) < len(self.prior)

    def __contains__(self, token: int) -> bool:
        return not self.is_short or token // BAND in self.bands or not self._is_new(token)

    def observe(self, tokens: Sequence[int], logits: np.ndarray | None = None) -> None:
        """Take note of the text's next tokens, and of the trunk's logits for the last of them."""
        decay = (1 - 1 / MEMORY) ** len(tokens)
        self.new = [count * decay for count in self.new]
        self.tokens = MEMORY - (MEMORY - self.tokens) * decay
        for age, token in zip(reversed(range(len(tokens))), tokens, strict=True):
            if self._is_new(token):
                self.new[min(token // BAND, len(self.prior))] += (1 - 1 / MEMORY) ** age
                self._learn([token])
        least = self.price * (PRIOR_TOKENS + self.tokens)
        bands = [band for band, prior in enumerate(self.prior) if PRIOR_TOKENS * prior + self.new[band] > least]
        if bands != self.bands:
            self.bands = bands
            self._order = None
        if logits is not None and self.is_short:
            self._learn_runners_up(logits, logits[tokens[-1]] - MARGIN)

    def _learn_runners_up(self, logits: np.ndarray, least: float) -> None:
        near = np.flatnonzero(logits[: self.vocab_size] > least)
        if len(near) <= CROWD:
            unlisted = [token for token in near[~self._fixed[near]].tolist() if token // BAND not in self.bands]
            self._learn(sorted(unlisted, key=logits.item)[-RUNNERS_UP:])

    def _is_new(self, token: int) -> bool:
        return token not in self._known and not (token < self.vocab_size and self._fixed[token])

    def _learn(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token < self.vocab_size and self._is_new(token):
                slot = self.added % SINGLES
                self._known.difference_update(self.singles[slot : slot + 1])
                self._known.add(token)
                self.singles[slot : slot + 1] = [token]
                self.added += 1
                self._order = None

    def complete(self, output: Output, hidden: np.ndarray, logits: list[np.ndarray]) -> Scores:
        """Score the single tokens, and merge them with the logits of the favourites and the bands."""
        if self.singles:
            logits = [*logits, self._copy(output).scores(hidden, len(self.singles))[0]]
        if self._order is None:
            in_bands = np.array(self.bands, np.int64)[:, None] * BAND + np.arange(BAND)
            ids = np.concatenate([self.favourites, in_bands.ravel(), np.array(self.singles, np.int64)])
            order = ids.argsort(kind="stable")
            order = order[np.diff(ids[order], prepend=-1) > 0]  # a token may lie in a listed band too
            self._order = ids[order], order
        return self._order[0], np.concatenate(logits).take(self._order[1])

    def _copy(self, output: Output) -> Subset:
        subset, done = self._copies.get(output) or (Subset(output, SINGLES), 0)
        done = max(done, self.added - SINGLES)
        while done < self.added:  # twice, if the new slots wrap around
            fresh = np.array(self.singles[done % SINGLES :][: self.added - done])
            subset.put(done % SINGLES, fresh)
            done += len(fresh)
        self._copies[output] = subset, done
        return subset
