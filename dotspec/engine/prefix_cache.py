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
from dotspec.drafters.base import Saved
from dotspec.engine.disk_cache import DiskCache, Entry
from dotspec.kv_cache import State

MOST_SNAPSHOTS = 64  # every new prompt is compared with each


@dataclass(eq=False)
class Snapshot:
    tokens: np.ndarray
    state: State
    last_hidden: np.ndarray
    mode: str
    drafter_state: Saved | None  # None for a drafter whose state is not saved

    @property
    def can_rewind(self) -> tuple[bool, bool]:
        return self.state.can_rewind, bool(self.drafter_state and self.drafter_state.can_rewind)

    def arrays(self) -> list[np.ndarray]:
        return [self.tokens, *self.state.arrays(), *(self.drafter_state.arrays() if self.drafter_state else [])]

    def parts(self) -> list[Any]:
        return [self.state.parts(), self.last_hidden, self.drafter_state.parts() if self.drafter_state else None]


class PrefixCache:
    def __init__(self, budget: int, disk: DiskCache | None = None) -> None:
        self.budget, self.disk = budget, disk  # bytes
        self.snapshots: list[Snapshot] = []  # the least recently used first

    def restore(self, sequence: Sequence) -> int:
        """Give a new sequence the longest usable snapshot. Returns how much of its prompt any earlier text shares."""
        if sequence.drafter and sequence.drafter.needs_every_row:
            return 0
        prompt = np.array(sequence.tokens)
        candidates: list[Snapshot | Entry] = [*self.snapshots, *(self.disk.entries() if self.disk else ())]
        shared = {each: _common_length(each.tokens, prompt) for each in candidates}
        usable = {each: _usable_length(each, sequence, shared[each]) for each in candidates}
        for each in sorted(candidates, key=lambda each: -usable[each]):  # among equals, one in memory
            if (length := usable[each]) and (best := self._fetch(each, sequence)):
                sequence.state, sequence.last_hidden = best.state.copy(length), best.last_hidden
                if sequence.drafter and saved_state(sequence) and best.drafter_state:
                    sequence.drafters[sequence.drafter] = best.drafter_state.copy(length)
                sequence.stats.cached_tokens = length
                break
        return max(shared.values(), default=0)

    def save(self, sequence: Sequence) -> None:
        length = sequence.state.length
        # Nothing read, nothing to save: after a rewind, `last_hidden` would still be that of the longer text.
        if length == sequence.stats.cached_tokens or (not self.disk and _size(sequence.state.arrays()) > self.budget):
            return
        tokens = np.array(sequence.tokens[:length])
        for snapshot in self.snapshots:
            if _serves(snapshot, sequence) and np.array_equal(snapshot.tokens, tokens):
                return self._keep(snapshot)
        saved = saved_state(sequence)
        assert not (saved and sequence.untold), "the drafter must have caught up"
        drafter_state = saved.copy(length) if saved else None
        state, hidden = sequence.state.copy(length), sequence.last_hidden.copy()
        self._keep(Snapshot(tokens, state, hidden, sequence.stats.mode, drafter_state))

    @property
    def size(self) -> int:
        return _size([array for snapshot in self.snapshots for array in snapshot.arrays()])

    def _fetch(self, found: Snapshot | Entry, sequence: Sequence) -> Snapshot | None:
        if isinstance(found, Snapshot):
            self._keep(found)
            return found
        if not (parts := self.disk and self.disk.load(found)):
            return None
        (state, hidden, drafter_parts), empty = parts, saved_state(sequence)
        # A sequence with no use for the drafter's state leaves it out, and what remains serves as a plain snapshot.
        drafter = (found.mode, empty.with_parts(drafter_parts)) if empty else ("plain", None)
        self._keep(snapshot := Snapshot(found.tokens, sequence.state.with_parts(state), hidden, *drafter))
        return snapshot

    def _keep(self, snapshot: Snapshot) -> None:
        """As the most recently used, on the disk too."""
        if self.disk:
            self.disk.save(snapshot.tokens, snapshot.mode, snapshot.can_rewind, snapshot.parts())
        if snapshot in self.snapshots:
            self.snapshots = [*(other for other in self.snapshots if other is not snapshot), snapshot]
        elif _size(snapshot.arrays()) <= self.budget:  # else it would push out all the others, and then itself
            self.snapshots.append(snapshot)
            while len(self.snapshots) > MOST_SNAPSHOTS or self.size > self.budget:
                del self.snapshots[0]


def saved_state(sequence: Sequence) -> Saved | None:
    return sequence.drafters[sequence.drafter] if sequence.drafter and sequence.drafter.saved else None


def _serves(snapshot: Snapshot | Entry, sequence: Sequence) -> bool:
    return saved_state(sequence) is None or sequence.stats.mode == snapshot.mode


def _usable_length(snapshot: Snapshot | Entry, sequence: Sequence, shared: int) -> int:
    if not _serves(snapshot, sequence):
        return 0
    if shared == len(snapshot.tokens):
        return shared
    trunk_rewinds, drafter_rewinds = snapshot.can_rewind
    rewinds = trunk_rewinds and (drafter_rewinds or saved_state(sequence) is None)
    return min(shared, len(sequence.tokens) - 1) if rewinds else 0  # one row must give the first logits


def _size(arrays: list[np.ndarray]) -> int:
    """Bytes, with each shared page counted once."""
    return sum({id(array): array.nbytes for array in arrays}.values())


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
