"""One reply's statistics and trace, which are read off the records of its rounds."""

from __future__ import annotations

import contextlib
import math

from dotspec.drafters.draft import RoundRecord
from dotspec.errors import ModelError
from dotspec.results import Guess, Round, Stats
from dotspec.sampler import token_logprob


class ReplyLog:
    def __init__(self, mode: str, reason: str, prompt_tokens: int, trace: bool) -> None:
        self.stats = Stats(mode, reason, prompt_tokens)
        self.rounds: list[Round] | None = [] if trace else None

    def add_cached(self, tokens: int) -> None:
        self.stats.cached_tokens = tokens

    def add_prefill(self, seconds: float) -> None:
        self.stats.prompt_seconds += seconds

    def add_round(self, record: RoundRecord) -> None:
        stats = self.stats
        guesses = record.draft.chosen
        accepted = record.accepted
        stats.passes += record.passes
        stats.drafted += len(guesses)
        stats.accepted += accepted
        stats.drafted_per_round.append(len(guesses))
        stats.accepted_per_round.append(accepted)
        for guess in guesses[:accepted]:
            stats.accepted_by_source[guess.drafter.source] += 1
        stats.decode_seconds += record.seconds
        stats.draft_seconds += record.draft_seconds
        stats.verify_seconds += record.verify_seconds
        if self.rounds is not None:
            self.rounds.append(_traced(record))


def _traced(record: RoundRecord) -> Round:
    guesses = []
    for i, guess in enumerate(record.draft.chosen):
        probability = 0.0
        with contextlib.suppress(ModelError):  # a row that was never picked from may hold anything
            probability = math.exp(token_logprob(record.logits[i], guess.token, 0).logprob)
        accepted = i < record.accepted
        reached = i <= record.accepted
        guesses.append(Guess(guess.token, guess.drafter.source, guess.confidence, probability, accepted, reached))
    return Round(guesses, record.emitted, record.draft.stopped, record.seconds)
