"""The log-probabilities of given text."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import numpy as np

from dotspec.decoders.sequence import Sequence
from dotspec.kv_cache import State
from dotspec.models import Feed, Model
from dotspec.results import TokenLogprob
from dotspec.sampler import token_logprob

SCORED_ROWS = 32  # at a time; a row of logits can be a megabyte
CHOICES_TOGETHER = 8  # each has its own copy of the prompt's state


def scoring_bytes(model: Model, choices: list[list[int]]) -> int:
    """The state that `score_choices` holds beside the prompt's."""
    longest = max(map(len, choices), default=0)
    return min(len(choices), CHOICES_TOGETHER) * model.layout.bytes_for(longest)


def score_choices(model: Model, prompt: Sequence, choices: list[list[int]]) -> Generator[None, int, list[list[float]]]:
    """The log-probability of each token of each choice, after a prompt that has been prefilled.

    Before each pass it yields, and is sent the number of rows that the pass may have.
    """
    first_logits = model.logits(prompt.last_hidden)[0]
    scores: list[list[float]] = []
    for start in range(0, len(choices), CHOICES_TOGETHER):
        rows = yield
        group = choices[start : start + CHOICES_TOGETHER]
        known = [[token_logprob(first_logits, token, 0).logprob for token in choice[:1]] for choice in group]
        states: dict[int, State] = {}
        while unfinished := [i for i, choice in enumerate(group) if len(known[i]) < len(choice)]:
            if states:
                rows = yield
            states = states or {i: prompt.state.copy(prompt.state.length) for i in unfinished}
            # The last token that has a score, then those that get one now.
            runs = {i: group[i][len(known[i]) - 1 : len(known[i]) + rows // len(unfinished)] for i in unfinished}
            hidden = model.forward([Feed(states[i], run[:-1]) for i, run in runs.items()])
            entries = iter(logprobs_of(model, hidden, [token for run in runs.values() for token in run[1:]], 0))
            for i, run in runs.items():
                known[i] += [next(entries).logprob for _ in run[1:]]
        scores += known
    return scores


def logprobs_of(model: Model, hidden: np.ndarray, following: list[int], alternatives: int) -> list[TokenLogprob]:
    """`following[i]` comes after row i. Further rows are left out."""
    rows = logits_by_row(model, hidden[: len(following)])
    return [token_logprob(row, token, alternatives) for row, token in zip(rows, following, strict=True)]


def logits_by_row(model: Model, hidden: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(hidden), SCORED_ROWS):
        yield from model.logits(hidden[start : start + SCORED_ROWS])
