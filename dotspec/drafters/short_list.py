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
NEW_PAST_FIRST, FALL = 0.23, 0.85
PRIOR_TOKENS, MEMORY = 128, 256  # the weight of that prior, and how far back the text counts
PRICE = 2.0  # a round reads its list about three times, and is somewhat longer than a trunk pass
SINGLES = 2048  # single tokens kept; the oldest make way
RUNNERS_UP, MARGIN = 8, 5.0  # how many of the trunk's runners-up join per token, and how near its pick they must be
CROWD = 4096  # with more tokens that near, the trunk has no opinion worth the search


def draft_scores(output: Output, hidden: np.ndarray, lists: Sequence[ShortList | None]) -> list[Scores]:
    """Each row's scores over its own list. A band is read once for all the rows that list it."""
    scores = {i: own for i, short in enumerate(lists) if short and (own := output.own_short_scores(hidden[i : i + 1]))}
    short = {i: own for i, own in enumerate(lists) if own and own.is_short and i not in scores}
    if whole := [i for i in range(len(lists)) if i not in short and i not in scores]:
        scores |= {i: (None, logits) for i, logits in zip(whole, output(hidden[whole]), strict=True)}
    if short:
        listed = sorted((band, i) for i, own in short.items() for band in own.bands)
        logits = {i: [own] for i, own in zip(short, output.score_favourites(hidden.take(list(short), 0)), strict=True)}
        by_band = output.score_bands(hidden.take([i for _, i in listed], 0), [band for band, _ in listed])
        for (_, i), own_band in zip(listed, by_band, strict=True):
            logits[i].append(own_band)
        scores |= {i: own.complete(output, hidden[i : i + 1], logits[i]) for i, own in short.items()}
    return [scores[i] for i in range(len(lists))]


class ShortList:
    """One sequence's list. It depends only on that sequence's text, so caching and batching never change a draft."""

    def __init__(
        self, vocab_size: int, cost: float, always: Iterable[int] = (), favourites: Sequence[int] = ()
    ) -> None:
        """`cost` is the share of a trunk pass that scoring the whole vocabulary takes."""
        self.vocab_size, count = vocab_size, max(1, vocab_size // BAND)  # tokens past the last band can be singles
        self.price = PRICE * cost * BAND / vocab_size  # a band must hold this share of the tokens to pay its way
        self.prior = -np.diff(NEW_PAST_FIRST / np.arange(1, count + 1) ** FALL, prepend=np.inf)
        self.favourites = np.array(favourites, np.int64)
        self._fixed = np.zeros(vocab_size, bool)  # the tokens that are always listed
        self._fixed[self.favourites if len(favourites) else slice(BAND)] = True
        if len(favourites):
            self.prior[:] = 0
        self.new, self.tokens = np.zeros(count + 1), 0.0  # new tokens by band, and all tokens; both fade with age
        self.listed = np.ones(count + 1, bool)  # by band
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
        return not self.listed[-1]

    def __contains__(self, token: int) -> bool:
        return bool(self.listed[min(token // BAND, len(self.prior))]) or not self._is_new(token)

    def observe(self, tokens: Sequence[int], logits: Sequence[np.ndarray] = ()) -> None:
        """Take note of the text's next tokens, and of the trunk's logits for them."""
        for token in tokens:
            self.new *= 1 - 1 / MEMORY
            self.tokens += 1 - self.tokens / MEMORY
            if self._is_new(token):
                self.new[min(token // BAND, len(self.prior))] += 1
                self._learn([token])
        pays = (PRIOR_TOKENS * self.prior + self.new[:-1]) / (PRIOR_TOKENS + self.tokens) > self.price
        if (pays != self.listed[:-1]).any():
            self.listed, self.bands, self._order = np.append(pays, pays.all()), np.flatnonzero(pays).tolist(), None
        for token, scores in zip(tokens, logits if self.is_short else (), strict=False):
            is_near = scores[: self.vocab_size] > scores[token] - MARGIN
            if np.count_nonzero(is_near) > CROWD:
                continue
            near = np.flatnonzero(is_near)
            near = near[~self._fixed[near] & ~self.listed[np.minimum(near // BAND, len(self.prior))]]
            if len(near) > RUNNERS_UP:
                near = near[np.argpartition(scores[near], -RUNNERS_UP)[-RUNNERS_UP:]]
            self._learn(near.tolist())

    def _is_new(self, token: int) -> bool:
        return token not in self._known and not (token < self.vocab_size and self._fixed[token])

    def _learn(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token < self.vocab_size and self._is_new(token):
                slot = self.added % SINGLES
                self._known.difference_update(self.singles[slot : slot + 1])
                self._known.add(token)
                self.singles[slot : slot + 1] = [token]
                self.added, self._order = self.added + 1, None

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
