"""A round: catch up, draft, verify, accept, commit. Every decoder and every batch goes through here.

Plain decoding is a round with no drafts. ledger.py keeps the counts and the times.
"""

from __future__ import annotations

from time import perf_counter

import numpy as np

from dotspec.decoders import ledger
from dotspec.decoders.interfaces import Draft, SpeculativeResult, Turn, feeds_on_states
from dotspec.decoders.sequence import Sequence, failing_alone
from dotspec.models import Feed, Model


def run_round(model: Model, turns: list[Turn]) -> list[SpeculativeResult]:
    page = ledger.Page(turns)
    read_newest(model, [s for _, s, depth in turns if depth and s.options.catchup == "separate"])
    catch_up(turns)
    drafts = draft(turns)
    for guesses, (hidden, logits) in zip(drafts, verify(model, drafts), strict=True):
        with failing_alone(guesses.sequence):
            tokens = accept(guesses.sequence, guesses, logits)
            commit(guesses.sequence, hidden[: len(tokens)], logits[: len(tokens)])
    catch_up([turn for turn in turns if turn.sequence.finished])  # these have no next round
    return page.close(drafts)


def read_newest(model: Model, sequences: list[Sequence]) -> None:
    """The trunk's catch-up as a pass of its own. Fused, which is the default, it is just the first row of `verify`."""
    for sequence, (hidden, logits) in zip(sequences, _read(model, sequences, [[]] * len(sequences)), strict=True):
        with failing_alone(sequence):
            sequence.emit(logits[0])
            commit(sequence, hidden, logits)


def catch_up(turns: list[Turn]) -> None:
    """Tell the drafters what the trunk has kept since they last heard, whoever had guessed it."""
    for decoder, sequence, _ in turns:
        if (hidden := sequence.take_untold()) is not None:
            kept = sequence.tokens[: sequence.state.length]
            with failing_alone(sequence):
                if feeds_on_states(decoder):
                    decoder.catch_up(sequence.drafters, kept, hidden)
                else:
                    decoder.catch_up(sequence.drafters, kept)


def draft(turns: list[Turn]) -> list[Draft]:
    """The guesses of each sequence that has not ended. Sequences of one decoder share its drafters' steps."""
    started, turns = perf_counter(), [turn for turn in turns if not turn.sequence.finished]
    plans = {sequence: sequence.plan(depth) for _, sequence, depth in turns}
    for decoder in {turn.decoder: None for turn in turns}:
        own = [turn.sequence for turn in turns if turn.decoder is decoder]
        with failing_alone(*own):
            decoder.propose([plans[sequence] for sequence in own], len(turns))
    drafts = [Draft(sequence, plan) for sequence, plan in plans.items() if not sequence.finished]
    ledger.note_drafting(drafts, perf_counter() - started)
    return drafts


def verify(model: Model, drafts: list[Draft]) -> list[tuple[np.ndarray, np.ndarray]]:
    """One trunk pass over [newest token, drafts] of every sequence. Returns each one's hidden states and logits.

    The first row is the trunk's catch-up: it reads the token that it picked last round. Row i judges draft i + 1.
    """
    ledger.check_verify(drafts)
    return _read(model, [guesses.sequence for guesses in drafts], drafts)


def accept(sequence: Sequence, draft: list[int], logits: np.ndarray) -> list[int]:
    """Emit the target's own pick from each row, for as long as the row before it was fed that very token.

    No draft is ever emitted. A right guess only means that the next row's logits are the ones plain decoding would see.
    """
    ledger.check_accept(sequence, draft, logits)
    tokens: list[int] = []
    for row, guess in zip(logits, [*draft, None], strict=True):
        tokens.append(sequence.emit(row))
        if tokens[-1] != guess or sequence.finished:
            break
    ledger.note_verdict(sequence, draft, tokens, logits)
    return tokens


def commit(sequence: Sequence, hidden: np.ndarray, logits: np.ndarray) -> None:
    """Keep the rows that emitted a token. The first was never tentative."""
    ledger.check_commit(sequence, hidden, logits)
    sequence.state.commit(len(hidden) - 1)
    sequence.keep(hidden)
    if sequence.short_list:
        sequence.short_list.observe(sequence.tokens[-len(logits) :], list(logits))


def _read(model: Model, sequences: list[Sequence], drafts: list) -> list[tuple[np.ndarray, np.ndarray]]:
    if not sequences:
        return []
    started = perf_counter()
    feeds = [Feed(s.state, [s.tokens[-1], *own], drafts=len(own)) for s, own in zip(sequences, drafts, strict=True)]
    hidden = model.forward(feeds)
    logits = model.logits(hidden)
    ledger.note_pass(sequences, feeds, perf_counter() - started)
    ends = np.cumsum([len(feed.tokens) for feed in feeds]).tolist()
    return [(hidden[start:end], logits[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
