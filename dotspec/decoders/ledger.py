"""A round's bookkeeping: statistics, the trace, what the planner learns, and the checks on steps taken by hand.

Each step of a round is entered as it happens, so the books are as true for a round that is driven by hand.
"""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from time import perf_counter

import numpy as np

from dotspec.decoders.interfaces import Draft, SpeculativeResult, Turn
from dotspec.decoders.sequence import Pass, Sequence
from dotspec.errors import RequestError
from dotspec.models import Feed
from dotspec.results import Guess, Round
from dotspec.sampler import token_logprob


def note_drafting(drafts: list[Draft], seconds: float) -> None:
    for draft in drafts:
        draft.draft_seconds = seconds


def note_pass(sequences: list[Sequence], feeds: list[Feed], seconds: float) -> None:
    for sequence, feed in zip(sequences, feeds, strict=True):
        sequence.last_pass = Pass(list(feed.tokens[1:]), seconds)
        sequence.stats.passes += 1
        sequence.stats.verify_seconds += seconds
        sequence.stats.decode_seconds += seconds


def note_verdict(sequence: Sequence, draft: list[int], tokens: list[int], logits: np.ndarray) -> None:
    """By hand, a draft may be a plain list, or have been edited. Such guesses are the caller's own."""
    assert sequence.last_pass
    accepted = sum(guess == token for guess, token in zip(draft, tokens, strict=False))
    chosen, stopped, drafting = [], "the caller made the draft", 0.0
    if isinstance(draft, Draft):
        draft.verify_seconds = sequence.last_pass.seconds
        chosen, stopped, drafting = draft.plan.chosen, draft.plan.stopped, draft.draft_seconds
    sequence.stats.draft_seconds += drafting
    sequence.stats.decode_seconds += drafting
    known = {(each.depth, each.token): (each.drafter.source, each.confidence) for each in chosen}
    origins = [known.get(place, ("custom", 1.0)) for place in enumerate(draft)]
    guesses = [
        Guess(token, *origins[i], math.exp(token_logprob(logits[i], token, 0).logprob), i < accepted)
        for i, token in enumerate(draft if sequence.options.trace else ())
    ]
    traced = Round(guesses, list(tokens), stopped, drafting + sequence.last_pass.seconds)
    _note_round(sequence, traced, len(draft), [source for source, _ in origins[:accepted]])


def _note_round(sequence: Sequence, traced: Round, drafted: int, accepted_from: list[str]) -> None:
    stats = sequence.stats
    stats.drafted += drafted
    stats.accepted += len(accepted_from)
    stats.drafted_per_round.append(drafted)
    stats.accepted_per_round.append(len(accepted_from))
    for source in accepted_from:
        stats.accepted_by_source[source] += 1
    if sequence.rounds is not None:
        sequence.rounds.append(traced)


class Page:
    """One whole round. It is opened before the round, and closed after it."""

    def __init__(self, turns: list[Turn]) -> None:
        self.turns, self.started = turns, perf_counter()
        self.before = [(len(sequence.tokens), copy.copy(sequence.stats)) for _, sequence, _ in turns]

    def close(self, drafts: list[Draft]) -> list[SpeculativeResult]:
        seconds, drafted, results = perf_counter() - self.started, {draft.sequence for draft in drafts}, []
        for (_, sequence, _), (length, old) in zip(self.turns, self.before, strict=True):
            stats, tokens = sequence.stats, sequence.tokens[length:]
            if tokens and sequence not in drafted:
                _note_round(sequence, Round([], tokens, "the reply ended in the catch-up", seconds), 0, [])
            if sequence.rounds and tokens:  # a separate catch-up's token belongs to the round too
                sequence.rounds[-1] = replace(sequence.rounds[-1], tokens=tokens, seconds=seconds)
            stats.decode_seconds = old.decode_seconds + seconds  # with the picks, and all else between the steps
            times = stats.draft_seconds - old.draft_seconds, stats.verify_seconds - old.verify_seconds
            results.append(
                SpeculativeResult(tokens, stats.accepted - old.accepted, stats.drafted - old.drafted, *times)
            )
        self._teach_planners([draft for draft in drafts if not draft.sequence.error])
        return results

    def _teach_planners(self, drafts: list[Draft]) -> None:
        planners = {sequence: decoder.planner for decoder, sequence, _ in self.turns}
        emitted = [draft.sequence.tokens[len(draft.plan.cursor.text) - len(draft) :] for draft in drafts]
        for draft, tokens in zip(drafts, emitted, strict=True):
            planners[draft.sequence].judge(draft.plan, tokens)
        rows, total = sum(1 + len(draft) for draft in drafts), sum(map(len, emitted))
        for planner in {planners[draft.sequence] for draft in drafts}:
            own = [draft.plan for draft in drafts if planners[draft.sequence] is planner]
            planner.bill(own, len(drafts), rows, total, drafts[0].verify_seconds)


# The engine cannot fail these checks. A caller who takes the steps in the wrong order can.


def check_verify(drafts: list[Draft]) -> None:
    if not isinstance(drafts, list | tuple) or not all(isinstance(draft, Draft) for draft in drafts):
        raise RequestError("verify takes a list of the drafts that decoder.draft returns.")
    for draft in drafts:
        draft.sequence.require_between_rounds()


def check_accept(sequence: Sequence, draft: list[int], logits: np.ndarray) -> None:
    if not sequence.last_pass or sequence.finished or sequence.state.length != len(sequence.tokens):
        raise RequestError("accept must come after verify, and only once.")
    if list(draft) != sequence.last_pass.drafts[: len(draft)] or np.shape(logits) != (
        len(draft) + 1,
        sequence.vocab_size,
    ):
        raise RequestError("accept takes the draft that was verified, and the logits that verify returned for it.")


def check_commit(sequence: Sequence, hidden: np.ndarray, logits: np.ndarray) -> None:
    rows = len(sequence.tokens) - sequence.state.length
    if not sequence.last_pass or not rows:
        raise RequestError("commit must come after accept, and only once.")
    if np.shape(hidden) != (rows, sequence.last_hidden.shape[1]) or np.shape(logits) != (rows, sequence.vocab_size):
        raise RequestError(f"commit takes a row of hidden states and of logits for each accepted token: {rows} here.")
