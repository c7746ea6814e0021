"""The steps of a round, one at a time, as examples/one_round.py takes them.

Each checks that it comes in its turn, and then makes the call that `Decoder.run_round` makes.
"""

from __future__ import annotations

from time import perf_counter

import numpy as np

from dotspec.decoders.by_hand import ManualDraft, ManualSequence
from dotspec.drafters.draft import RoundRecord
from dotspec.errors import RequestError
from dotspec.models import Model


def verify(model: Model, drafts: list[ManualDraft]) -> list[tuple[np.ndarray, np.ndarray]]:
    """One trunk pass over [newest token, guesses] of every sequence. Returns each one's hidden states and logits."""
    if not isinstance(drafts, list | tuple) or not all(isinstance(draft, ManualDraft) for draft in drafts):
        raise RequestError("verify takes a list of the drafts that decoder.draft returns.")
    for draft in drafts:
        draft.sequence.require_between_rounds()
    started = perf_counter()
    outputs = model.verify([draft.sequence.feed(draft) for draft in drafts])
    seconds = perf_counter() - started
    for draft, (_, logits) in zip(drafts, outputs, strict=True):
        verified = draft.proposed.edited(draft)
        draft.sequence.open_round = RoundRecord(verified, [], logits, draft.seconds, seconds, draft.seconds + seconds)
    return outputs


def accept(sequence: ManualSequence, draft: list[int], logits: np.ndarray) -> list[int]:
    """Emit the trunk's picks, up to the first that differs from its guess."""
    record = sequence.open_round
    if not record or record.tokens or sequence.finished:
        raise RequestError("accept must come after verify, and only once.")
    was_verified = list(draft) == record.draft.tokens[: len(draft)]
    if not was_verified or np.shape(logits) != (len(draft) + 1, record.logits.shape[1]):
        raise RequestError("accept takes the draft that was verified, and the logits that verify returned for it.")
    tokens = sequence.accept(draft, logits)
    sequence.open_round = record._replace(draft=record.draft.edited(draft), tokens=list(tokens))
    sequence.log.add_round(sequence.open_round)
    return tokens


def commit(sequence: ManualSequence, hidden: np.ndarray, logits: np.ndarray) -> None:
    """Keep the rows that emitted a token, and let the drafter catch up on them."""
    record = sequence.open_round
    if not record or not record.tokens:
        raise RequestError("commit must come after accept, and only once.")
    model = sequence.decoder.model
    rows = len(record.tokens)
    if np.shape(hidden) != (rows, model.dim) or np.shape(logits) != (rows, model.vocab_size):
        raise RequestError(f"commit takes a row of hidden states and of logits for each accepted token: {rows} here.")
    sequence.open_round = None
    sequence.commit(hidden, logits)
    sequence.decoder.catch_up({sequence: hidden})
    sequence.raise_error()
