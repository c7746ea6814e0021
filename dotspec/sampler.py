"""From logits to a token, in a way that speculation cannot disturb.

Sampling is by Gumbel-max: the token with the highest `logit / temperature + noise` wins, which draws from the softmax.
The noise is a pure function of (seed, position, token id), so the pick depends on the logits alone, and not on how
many drafts were tried before it. A drafter uses the same noise, and therefore tends to make the same pick.
(Daliri, Musco and Suresh, arXiv 2408.07978.)
"""

from __future__ import annotations

import functools
import math
import secrets
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dotspec.errors import ModelError, RequestError
from dotspec.options import AUTO_DEPTH, Options
from dotspec.results import TokenLogprob

FEW = 1024  # tokens that are quicker to draw noise for than to rule out
MOST_USUAL_NOISE = math.log(256)  # the Gumbel noise of a token whose top bits are not all zero stays below this


class Noise:
    """32 random bits for each token id, at one position.

    The top 8 come from a stream that NumPy promises never to change, and rule out most tokens. The other 24 come from
    a hash, for the few that are left.
    """

    def __init__(self, seed: int, position: int) -> None:
        self._stream = np.random.PCG64([position, seed < 0, abs(seed)])
        self._key = np.uint64(self._stream.random_raw())
        self._top = np.empty(0, np.uint8)

    def top(self, count: int) -> np.ndarray:
        """The top bits of the first `count` ids. The stream is read only as far as anybody asks."""
        if (missing := count - len(self._top)) > 0:
            self._top = np.concatenate([self._top, self._stream.random_raw(-(-missing // 8)).view(np.uint8)])
        return self._top[:count]

    def bits(self, ids: np.ndarray) -> np.ndarray:
        mixed = (ids.astype(np.uint64) + self._key) * 0x9E3779B97F4A7C15
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93
        return self.top(int(ids.max()) + 1)[ids].astype(np.uint64) << 24 | mixed >> 40


def _exponential(bits: np.ndarray) -> np.ndarray:
    """Gumbel noise is minus the logarithm of this. It is never below bits / 2**32."""
    return -np.log1p((bits + 0.5) * -(2.0**-32))


def _gumbel_max(scores: np.ndarray, ids: np.ndarray | None, best: int, temperature: float, noise: Noise) -> int:
    """The index of the highest `score / temperature + noise`, where `best` is that of the highest score.

    Only one token in 256 has unusually high noise. The best of those sets a bar, which few of the others can reach.
    """

    def race(rivals: np.ndarray) -> tuple[int, float]:
        gaps = scores[rivals].astype(np.float64) - scores[best]
        noisy = gaps - temperature * np.log(_exponential(noise.bits(_narrow(ids, rivals))))
        first = noisy.argmax()
        return int(rivals[first]), noisy[first]

    if len(scores) <= FEW:
        return race(np.arange(len(scores)))[0] if len(scores) > 1 else 0
    top = noise.top(len(scores)) if ids is None else noise.top(int(ids.max()) + 1)[ids]
    leader, bar = race(np.append(np.flatnonzero(top == 0), best))
    least = np.float32(scores[best] + bar - temperature * MOST_USUAL_NOISE)
    rivals = np.flatnonzero(scores >= least)
    return leader if rivals.tolist() in ([], [leader]) else race(np.append(rivals, leader))[0]


def top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` highest scores are, best first; among equals, the first."""
    rivals = np.arange(len(scores)) if 4 * count > len(scores) else None
    if rivals is None:  # the maxima of `count` or more separate groups bound the answer from below, cheaply
        groups = min(max(1024, 4 * count), len(scores))
        maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(0)
        rivals = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
    return rivals[np.argsort(-scores[rivals], kind="stable")[:count]]


def require_numbers(highest_logit: float) -> None:
    if not math.isfinite(highest_logit):
        raise ModelError("The model's logits are not numbers, so its weights are damaged. Download it again.")


def token_logprob(logits: np.ndarray, token: int, alternatives: int) -> TokenLogprob:
    best = logits.max()
    require_numbers(best)
    total = float(best) + math.log(_weights(logits, best).sum())
    top = top_indices(logits, alternatives).tolist() if alternatives else []
    return TokenLogprob(token, float(logits[token]) - total, [(other, float(logits[other]) - total) for other in top])


class Sampler:
    """One request's way to pick. Picking changes nothing in it, so a rejected draft cannot leave a trace."""

    def __init__(self, options: Options, suppressed: Sequence[int] = ()) -> None:
        self.options = options
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        bias = {**options.logit_bias, **dict.fromkeys(suppressed, -math.inf)}
        self.biased = np.array(list(bias), np.int64)
        self.bias = np.array(list(bias.values()), np.float32)
        # The target wants the same noise as the drafter did.
        self._noise = functools.lru_cache(AUTO_DEPTH + 1)(functools.partial(Noise, self.seed))
        self._counts: Counter[int] = Counter()  # of the reply's tokens

    def count(self, token: int) -> None:
        """The reply has one more token."""
        self._counts[token] += 1

    def pick(self, logits: np.ndarray, text: Sequence[int], allowed: np.ndarray | None) -> int:
        """The target's token after `text`."""
        scores = self.adjust(logits, None, text, allowed)
        best = int(scores.argmax())  # the first NaN, if there is one
        if not math.isfinite(scores[best]):
            require_numbers(logits.max())
            raise RequestError("logit_bias and the constraint leave no token to choose.")
        temperature = self.options.temperature
        return self.draw(scores, None, best, len(text), temperature) if temperature else best

    def adjust(
        self,
        logits: np.ndarray,
        ids: np.ndarray | None,
        text: Sequence[int],
        allowed: np.ndarray | None,
        guesses: int = 0,
    ) -> np.ndarray:
        """Apply bias, penalties and the mask to the logits of the ascending `ids`, or of 0, 1, 2...

        So many of the text's last tokens are guesses, which have not been counted.
        """
        options = self.options
        penalises_repeats = options.repeat_penalty != 1 and options.repeat_last_n
        penalises_reply = options.presence_penalty or options.frequency_penalty
        scores = logits.copy() if penalises_repeats or penalises_reply or len(self.biased) else logits
        if len(self.biased):
            present, at = _locate(self.biased, ids, len(scores))
            scores[at] += self.bias[present]
        if penalises_repeats:  # llama.cpp's: over a window that includes the prompt
            window = text if options.repeat_last_n < 0 else text[-options.repeat_last_n :]
            _, at = _locate(np.array(window), ids, len(scores))
            seen = scores[at]
            scores[at] = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        if penalises_reply:  # OpenAI's: over the whole reply, and none of the prompt
            counts = self._counts.copy()
            counts.update(text[len(text) - guesses :])
            present, at = _locate(np.fromiter(counts, np.int64), ids, len(scores))
            times = np.fromiter(counts.values(), np.int64)[present]
            scores[at] = scores[at] - times * options.frequency_penalty - options.presence_penalty
        if allowed is not None:
            scores = np.where(allowed[: len(scores)] if ids is None else allowed[ids], scores, np.float32(-np.inf))
        return scores

    def draw(self, scores: np.ndarray, ids: np.ndarray | None, best: int, position: int, temperature: float) -> int:
        """Apply top-k, top-p, min-p and the temperature. Returns the winner's index in `scores`, as `best` is one."""
        options = self.options
        top = scores[best]
        # The indices that are still in the running; None for all.
        places = top_indices(scores, options.top_k) if 0 < options.top_k < len(scores) else None
        after_top_k = scores if places is None else scores[places]
        if options.min_p:
            places = _narrow(places, np.flatnonzero(after_top_k >= top + np.float32(math.log(options.min_p))))
        noise = self._noise(position)
        nucleus = None
        while True:
            running = scores if places is None else scores[places]
            highest = best if places is None else int(running.argmax())
            winner = _gumbel_max(running, ids if places is None else _narrow(ids, places), highest, temperature, noise)
            index = int(winner if places is None else places[winner])
            if options.top_p == 1 or index == best:
                return index
            # Top-p without a sort: the winner stands if the tokens ahead of it do not fill the nucleus.
            # Otherwise the nucleus lies among those, and they compete again, with the same noise.
            weights = _weights(running, top)
            if nucleus is None:
                nucleus = options.top_p * (weights if running is after_top_k else _weights(after_top_k, top)).sum()
            is_ahead = np.concatenate([running[:winner] >= running[winner], running[winner:] > running[winner]])
            if np.multiply(weights, is_ahead, out=weights).sum() < nucleus:
                return index
            places = _narrow(places, np.flatnonzero(is_ahead))


def _weights(scores: np.ndarray, best: float) -> np.ndarray:
    """Probabilities, as multiples of the best token's."""
    weights = scores - best
    return np.exp(weights, out=weights)


def _narrow(values: np.ndarray | None, kept: np.ndarray) -> np.ndarray:
    """values[kept], where None stands for 0, 1, 2..."""
    return kept if values is None else values[kept]


def _locate(tokens: np.ndarray, ids: np.ndarray | None, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of `tokens` are among the ids, and where those are."""
    at = tokens if ids is None else np.searchsorted(ids, tokens)
    present = at < count if ids is None else ids[np.minimum(at, count - 1)] == tokens
    return present, at[present]
