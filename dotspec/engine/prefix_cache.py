"""Snapshots of sequences, so that a prompt which begins like an earlier text is not read again.

Recurrent state cannot be rewound, so a snapshot serves only prompts that contain all of it. The scheduler therefore
takes them where later prompts are likely to branch off. A row's bits do not depend on how its prompt was cut into
passes, so a reply from a snapshot is the reply from a cold start.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dotspec.decoders.sequence import Sequence
from dotspec.drafters.base import Saved
from dotspec.kv_cache import State

MOST_SNAPSHOTS = 64  # every new prompt is compared with each


@dataclass(eq=False)
class Snapshot:
    tokens: np.ndarray
    state: State
    last_hidden: np.ndarray
    mode: str
    drafter_state: Saved | None  # None for a drafter whose state is not saved

    def serves(self, sequence: Sequence) -> bool:
        return _saved_state(sequence) is None or sequence.stats.mode == self.mode

    def arrays(self) -> list[np.ndarray]:
        return [self.tokens, *self.state.arrays(), *(self.drafter_state.arrays() if self.drafter_state else [])]


class PrefixCache:
    def __init__(self, budget: int) -> None:
        self.budget = budget  # bytes
        self.snapshots: list[Snapshot] = []  # the least recently used first

    def restore(self, sequence: Sequence) -> int:
        """Give a new sequence the longest usable snapshot. Returns how much of its prompt any earlier text shares."""
        if sequence.drafter and sequence.drafter.needs_every_row:
            return 0
        prompt, best, length, most_shared = np.array(sequence.tokens), None, 0, 0
        for snapshot in self.snapshots:
            shared = usable = _common_length(snapshot.tokens, prompt)
            if shared < len(snapshot.tokens):
                states = [snapshot.state, _saved_state(sequence) and snapshot.drafter_state]
                rewinds = snapshot.serves(sequence) and all(state.can_rewind for state in states if state)
                usable = min(shared, len(prompt) - 1) if rewinds else 0  # one row must give the first logits
            if usable > length and snapshot.serves(sequence):
                best, length = snapshot, usable
            most_shared = max(most_shared, shared)
        if best:
            self._touch(best)
            sequence.state, sequence.last_hidden = best.state.copy(length), best.last_hidden
            if sequence.drafter and _saved_state(sequence) and best.drafter_state:
                sequence.drafters[sequence.drafter] = best.drafter_state.copy(length)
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
        saved = _saved_state(sequence)
        assert not (saved and sequence.untold), "the drafter must have caught up"
        drafter_state = saved.copy(length) if saved else None
        state, hidden = sequence.state.copy(length), sequence.last_hidden.copy()
        snapshot = Snapshot(tokens, state, hidden, sequence.stats.mode, drafter_state)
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


def _saved_state(sequence: Sequence) -> Saved | None:
    return sequence.drafters[sequence.drafter] if sequence.drafter and sequence.drafter.saved else None


def _size(arrays: list[np.ndarray]) -> int:
    """Bytes, with each shared page counted once."""
    return sum({id(array): array.nbytes for array in arrays}.values())


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
