"""Before the first round: reading prompts, and picking each reply's first token."""

from __future__ import annotations

from time import perf_counter

import numpy as np

from dotspec.decoders.interfaces import Turn
from dotspec.decoders.sequence import Sequence, failing_alone
from dotspec.decoders.verify import catch_up
from dotspec.models import Feed, Model


def read_prompts(model: Model, turns: list[Turn], counts: list[int]) -> list[np.ndarray]:
    """One trunk pass over the next so many tokens of each prompt. Returns their hidden states."""
    started, sequences = perf_counter(), [turn.sequence for turn in turns]
    feeds = [
        Feed(s.state, s.tokens[s.state.length : s.state.length + count])
        for s, count in zip(sequences, counts, strict=True)
    ]
    states = np.split(model.forward(feeds), np.cumsum(counts)[:-1])
    for sequence, hidden in zip(sequences, states, strict=True):
        sequence.keep(hidden)
    catch_up(turns)
    for sequence in sequences:
        sequence.stats.prompt_seconds += perf_counter() - started
    return states


def first_tokens(model: Model, sequences: list[Sequence]) -> None:
    """Pick each reply's first token from the last row of its prompt."""
    started = perf_counter()
    logits = model.logits(np.concatenate([sequence.last_hidden for sequence in sequences]))
    for sequence, row in zip(sequences, logits, strict=True):
        with failing_alone(sequence):
            sequence.emit(row)
            if sequence.short_list:
                sequence.short_list.observe(sequence.tokens[:-1])
                sequence.short_list.observe(sequence.tokens[-1:], [row])
        sequence.stats.prompt_seconds += perf_counter() - started
