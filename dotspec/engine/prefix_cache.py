"""Snapshots of sequences, so that a prompt which begins like an earlier text is not prefilled again.

Recurrent state cannot be rewound, so a snapshot serves only prompts that contain all of it. The scheduler therefore
takes them where later prompts are likely to branch off. A row's bits do not depend on how its prompt was cut into
passes, so a reply from a snapshot is the reply from a cold start.

How much was reused shows in `cached_tokens` and in the time. With `cache_reuse="block"` that length is always one that
the earlier request chose, or a multiple of BLOCK, so nobody can find out an earlier text token by token.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotspec.decoders.sequence import Sequence
from dotspec.drafters.base import SavedState
from dotspec.engine.disk_cache import DiskCache, Label
from dotspec.kv_cache import State

MOST_SNAPSHOTS = 64  # every new prompt is compared with each
BLOCK = 128  # tokens


@dataclass(eq=False)
class Snapshot:
    label: Label
    state: State
    last_hidden: np.ndarray
    drafter_state: SavedState | None
    used: int = 0  # the cache's clock at its last use
    ancestors: set[Snapshot] = field(default_factory=set)  # the kept snapshots whose texts begin this one's

    @property
    def gain(self) -> int:
        """The tokens of prefill that it saves over the next best snapshot."""
        return len(self.label.tokens) - max((len(other.label.tokens) for other in self.ancestors), default=0)

    def arrays(self) -> list[np.ndarray]:
        return [self.label.tokens, *self.state.arrays(), *(self.drafter_state.arrays() if self.drafter_state else [])]

    def parts(self) -> list[Any]:
        return [self.state.parts(), self.last_hidden, self.drafter_state.parts() if self.drafter_state else None]


class PrefixCache:
    def __init__(self, budget: int, disk: DiskCache | None = None, borrowed: int = 0) -> None:
        """`borrowed` bytes of the budget belong to running sequences, and are given back when those need them."""
        self.budget = budget
        self.disk = disk
        self.borrowed = borrowed
        self.snapshots: list[Snapshot] = []
        self.size = 0  # bytes, with each shared page counted once
        self._holders: Counter[int] = Counter()  # by an array's id, how many snapshots hold it
        self._owed = 0  # the part of `borrowed` that sequences need now
        self._clock = 0

    def restore(self, sequence: Sequence) -> int:
        """Give a new sequence the longest usable snapshot. Returns where its prompt parts from the nearest text."""
        prompt = np.array(sequence.tokens)
        salt = _salt(sequence)
        in_memory = {snapshot.label: snapshot for snapshot in self.snapshots}
        labels = [label for label in (*in_memory, *(self.disk.labels() if self.disk else ())) if label.salt == salt]
        shared = {label: _common_length(label.tokens, prompt) for label in labels}
        usable = {label: _usable_length(label, sequence, shared[label]) for label in labels}
        # Among equals, the one that rewinds least, and then one in memory.
        for label in sorted(labels, key=lambda label: (-usable[label], len(label.tokens))):
            if usable[label] and (best := in_memory.get(label) or self._load(label, sequence)):
                self._keep(best)
                drafter_state = best.drafter_state if sequence.saved_state else None
                sequence.restore(best.state.copy(usable[label]), best.last_hidden, drafter_state)
                break
        return _rounded(max(shared.values(), default=0), sequence)

    def save(self, sequence: Sequence) -> None:
        length = sequence.state.length
        if length == sequence.log.stats.cached_tokens:  # after a rewind, `last_hidden` is that of the longer text
            return
        if not self.disk and _size(sequence.state.arrays()) > self.budget:
            return
        tokens = np.array(sequence.committed)
        salt = _salt(sequence)
        for snapshot in self.snapshots:
            label = snapshot.label
            if label.salt == salt and _serves(label, sequence) and np.array_equal(label.tokens, tokens):
                return self._keep(snapshot)
        state = sequence.state.copy(length)
        drafter_state = sequence.saved_state.copy() if sequence.saved_state else None
        drafter_rewinds = bool(drafter_state and drafter_state.can_rewind)
        label = Label(tokens, salt, _mode(sequence), state.can_rewind, drafter_rewinds)
        self._keep(Snapshot(label, state, sequence.last_hidden.copy(), drafter_state))

    def make_room(self, unused: int) -> None:
        """Running sequences leave so many bytes of their budget unused."""
        self._owed = max(0, self.borrowed - unused)
        self._trim()

    def clear(self) -> None:
        for snapshot in list(self.snapshots):
            self.drop(snapshot)

    def drop(self, snapshot: Snapshot) -> None:
        self.snapshots.remove(snapshot)
        for other in self.snapshots:
            other.ancestors.discard(snapshot)
        for array in snapshot.arrays():
            self._holders[id(array)] -= 1
            if not self._holders[id(array)]:
                del self._holders[id(array)]
                self.size -= array.nbytes

    def _load(self, label: Label, sequence: Sequence) -> Snapshot | None:
        if not (parts := self.disk and self.disk.load(label)):
            return None
        state_parts, hidden, drafter_parts = parts
        state = sequence.state.with_parts(state_parts)
        if sequence.saved_state:
            return Snapshot(label, state, hidden, sequence.saved_state.with_parts(drafter_parts))
        # This sequence has no use for the drafter's state, and what remains serves as a plain snapshot.
        return Snapshot(Label(label.tokens, label.salt, "plain", label.trunk_rewinds, False), state, hidden, None)

    def _keep(self, snapshot: Snapshot) -> None:
        """As the most recently used, on the disk too."""
        self._clock += 1
        snapshot.used = self._clock
        if self.disk:
            self.disk.save(snapshot.label, snapshot.parts())
        if snapshot in self.snapshots or _size(snapshot.arrays()) > self.budget - self._owed:
            return  # one that is too large would push out all the others, and then itself
        for other in self.snapshots:
            shorter, longer = sorted((snapshot, other), key=lambda each: len(each.label.tokens))
            if _begins(longer.label, shorter.label):
                longer.ancestors.add(shorter)
        self.snapshots.append(snapshot)
        for array in snapshot.arrays():
            self._holders[id(array)] += 1
            self.size += array.nbytes if self._holders[id(array)] == 1 else 0
        self._trim()

    def _trim(self) -> None:
        """The snapshot that saves least for its age goes first.

        So a busy chat thins out its own earlier turns, and does not push out the last turn of an idle one.
        """
        while len(self.snapshots) > MOST_SNAPSHOTS or self.size > self.budget - self._owed:
            self.drop(min(self.snapshots, key=lambda each: each.gain / (self._clock - each.used + 1e-9)))


def _salt(sequence: Sequence) -> str:
    return hashlib.sha256(ascii(sequence.options.cache_salt).encode()).hexdigest()


def _mode(sequence: Sequence) -> str:
    return sequence.drafter.source if sequence.drafter and sequence.saved_state else "plain"


def _serves(label: Label, sequence: Sequence) -> bool:
    return _mode(sequence) in ("plain", label.mode)


def _begins(longer: Label, shorter: Label) -> bool:
    is_alike = (longer.salt, longer.mode) == (shorter.salt, shorter.mode)
    return is_alike and np.array_equal(longer.tokens[: len(shorter.tokens)], shorter.tokens)


def _usable_length(label: Label, sequence: Sequence, shared: int) -> int:
    if not _serves(label, sequence):
        return 0
    if shared == len(label.tokens):
        return shared
    if not label.trunk_rewinds or (sequence.saved_state and not label.drafter_rewinds):
        return 0
    return _rounded(min(shared, len(sequence.tokens) - 1), sequence)  # one row must give the first logits


def _rounded(length: int, sequence: Sequence) -> int:
    return length - length % BLOCK if sequence.options.cache_reuse == "block" else length


def _size(arrays: list[np.ndarray]) -> int:
    return sum({id(array): array.nbytes for array in arrays}.values())


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
