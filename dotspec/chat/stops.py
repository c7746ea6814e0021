"""Stop strings, found at a cost that follows the text, however many or long they are.

This is Aho and Corasick's automaton, with each state built when the text first reaches it. A state is a beginning
that some stops share: a slice of the sorted list, and a length.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class _State:
    low: int
    high: int
    length: int
    shorter: _State | None = None  # the longest proper ending that is a state too
    stop: str = ""  # the longest stop that ends here
    longer: dict[str, _State | None] = field(default_factory=dict)


class Stops:
    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = sorted(filter(None, stops))
        self._root = self._state = _State(0, len(self._stops), 0)

    @property
    def held(self) -> str:
        """The end of the text, which more text could complete into a stop."""
        return "" if self.found else self._start(self._state, self._state.length)

    def read(self, new: str) -> str:
        """The text that this settles: all before the earliest stop, or else all that cannot be part of one."""
        if not self._stops:
            return new
        before, starts = self._state, []
        for end, character in enumerate(new, before.length + 1):
            self._state = self._step(character)
            if self._state.stop:
                starts.append((end - len(self._state.stop), self._state.stop))
        settled, self.found = min(starts) if starts else (before.length + len(new) - self._state.length, None)
        return self._start(before, settled) + new[: max(0, settled - before.length)]

    def _start(self, state: _State, length: int) -> str:
        return self._stops[state.low][: min(length, state.length)] if state.length else ""

    def _step(self, character: str) -> _State:
        state: _State | None = self._state
        reached, new = self._root, []
        while state:  # through ever shorter endings, until one leads to a state that was built before
            if character not in state.longer:
                state.longer[character] = longer = self._extend(state, character)
                new += [longer] if longer else []
            elif known := state.longer[character]:
                reached = known
                break
            state = state.shorter
        for state in reversed(new):
            state.shorter, state.stop, reached = reached, state.stop or reached.stop, state
        return reached

    def _extend(self, state: _State, character: str) -> _State | None:
        stops, length = self._stops, state.length
        low, high = (
            bisect(stops, character, state.low, state.high, key=lambda stop: stop[length : length + 1])
            for bisect in (bisect_left, bisect_right)
        )
        if low == high:
            return None
        return _State(low, high, length + 1, stop=stops[low] if len(stops[low]) == length + 1 else "")
