"""Snapshots of sequences, so that a prompt which begins like an earlier text is not read again.

Recurrent state cannot be rewound, so a snapshot serves only prompts that contain all of it. The scheduler therefore
takes them where later prompts are likely to branch off. A row's bits do not depend on how its prompt was cut into
passes, so a reply from a snapshot is the reply from a cold start.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dotspec.decoders.sequence import Sequence
from dotspec.kv_cache import State

MOST_SNAPSHOTS = 64  # every new prompt is compared with each


@dataclass(eq=False)
class Snapshot:
    tokens: np.ndarray
    state: State
    last_hidden: np.ndarray
    mode: str
    drafter_state: Any  # None for a drafter that has none

    def serves(self, sequence: Sequence) -> bool:
        return sequence.drafter_state is None or sequence.decoder.mode == self.mode

    def arrays(self) -> list[np.ndarray]:
        return [self.tokens, *self.state.arrays(), *(self.drafter_state.arrays() if self.drafter_state else [])]


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget  # bytes
        self.snapshots: list[Snapshot] = []  # the least recently used first

    def restore(self, sequence: Sequence) -> int:
        """Give a new sequence the longest usable snapshot. Returns how much of its prompt any earlier text shares."""
        if sequence.decoder.needs_every_row:
            return 0
        prompt, best, length, most_shared = np.array(sequence.tokens), None, 0, 0
        for snapshot in self.snapshots:
            shared = usable = _common_length(snapshot.tokens, prompt)
            if shared < len(snapshot.tokens):
                states = (
                    [snapshot.state] if sequence.drafter_state is None else [snapshot.state, snapshot.drafter_state]
                )
                rewinds = snapshot.serves(sequence) and all(state.can_rewind for state in states)
                usable = min(shared, len(prompt) - 1) if rewinds else 0  # one row must give the first logits
            if usable > length and snapshot.serves(sequence):
                best, length = snapshot, usable
            most_shared = max(most_shared, shared)
        if best:
            self._touch(best)
            sequence.state, sequence.last_hidden = best.state.copy(length), best.last_hidden
            if sequence.drafter_state is not None:
                sequence.drafter_state = best.drafter_state.copy(length)
            sequence.stats.cached_tokens = length
        return most_shared

    def save(self, sequence: Sequence) -> None:
        length = sequence.state.length
        # Nothing read, nothing to save: after a rewind, `last_hidden` would still be that of the longer text.
        if length == sequence.stats.cached_tokens or _size(sequence.state.arrays()) > self.budget:
            return
        tokens = np.array(sequence.tokens[:length])
        for snapshot in self.snapshots:
            if snapshot.serves(sequence) and np.array_equal(snapshot.tokens, tokens):
                return self._touch(snapshot)
        sequence.decoder.refresh([sequence])
        drafter_state = sequence.drafter_state and sequence.drafter_state.copy(length)
        state, hidden = sequence.state.copy(length), sequence.last_hidden.copy()
        snapshot = Snapshot(tokens, state, hidden, sequence.decoder.mode, drafter_state)
        if _size(snapshot.arrays()) <= self.budget:  # else it would push out all the others, and then itself
            self.snapshots.append(snapshot)
        while len(self.snapshots) > MOST_SNAPSHOTS or self.size > self.budget:
            del self.snapshots[0]

    @property
    def size(self) -> int:
        return _size([array for snapshot in self.snapshots for array in snapshot.arrays()])

    def _touch(self, snapshot: Snapshot) -> None:
        self.snapshots.remove(snapshot)
        self.snapshots.append(snapshot)


def _size(arrays: list[np.ndarray]) -> int:
    """Bytes, with each shared page counted once."""
    return sum({id(array): array.nbytes for array in arrays}.values())


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
