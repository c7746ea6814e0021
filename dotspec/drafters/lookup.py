"""Guesses without a model: find the text's last few tokens somewhere else, and guess that the same will follow.

Looking in the text itself pays on edits, quotations and code. Looking in a caller's `prediction` pays when it is good.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.options import Options
from dotspec.tokenizer import Tokenizer

LONGEST = 32  # tokens of a match; a longer one is no surer
PREDICTION_CHARACTERS = 1 << 18  # of a prediction that are used


@dataclass
class Haystack:
    tokens: np.ndarray
    doubt: int  # the length of a match that is right half of the time

    def follow(self, cursor: Cursor) -> Proposal | None:
        """What follows the longest match for the end of the text; among equals, the last."""
        tokens = self.tokens
        ending = cursor.text[: -LONGEST - 1 : -1]  # backwards
        places = np.flatnonzero(tokens[:-1] == ending[0]) + 1  # just after each match
        length = 1
        while len(places) > 1 and length < len(ending):
            longer = places[(places > length) & (tokens[places - length - 1] == ending[length])]
            if not len(longer):
                break
            places = longer
            length += 1
        if not len(places):
            return None
        before = tokens[: places[-1]][: -LONGEST - 1 : -1].tolist()
        length = [*(a == b for a, b in zip(before, ending, strict=False)), False].index(False)
        token = int(tokens[places[-1]])
        agreeing = np.count_nonzero(tokens[places] == token) / len(places)
        return cursor.offer(token, agreeing * length / (length + self.doubt))


class LookupDrafter(Drafter[Haystack]):
    source = "lookup"
    free = True

    def create_state(self, prompt: list[int], options: Options) -> Haystack:
        return Haystack(np.array(prompt, np.int32), doubt=3)

    def guess(self, states: list[Haystack], cursors: list[Cursor]) -> list[Proposal | None]:
        for state, cursor in zip(states, cursors, strict=True):
            if new := cursor.text[len(state.tokens) : len(cursor.text) - cursor.depth]:
                state.tokens = np.concatenate([state.tokens, np.array(new, np.int32)])
        return [state.follow(cursor) for state, cursor in zip(states, cursors, strict=True)]


class PredictionDrafter(Drafter[Haystack]):
    source = "lookup"
    free = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def create_state(self, prompt: list[int], options: Options) -> Haystack:
        """The prompt's end goes first, so that the reply starts out as a long match."""
        predicted = self.tokenizer.encode((options.prediction or "")[:PREDICTION_CHARACTERS])
        return Haystack(np.array(prompt[-LONGEST:] + predicted, np.int32), doubt=1)

    def guess(self, states: list[Haystack], cursors: list[Cursor]) -> list[Proposal | None]:
        return [state.follow(cursor) for state, cursor in zip(states, cursors, strict=True)]
