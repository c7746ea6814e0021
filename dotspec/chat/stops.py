"""Stop strings, found in text that comes a piece at a time."""

from collections.abc import Iterable

from dotspec.chat.scanner import beginning_at_end
from dotspec.errors import RequestError

MAX_STOPS = 1024  # each costs a search for every token


class Stops:
    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self.held = ""  # the end of the text, which more text could complete into a stop
        self._stops = set(stops) - {""}
        if len(self._stops) > MAX_STOPS:
            raise RequestError(f"stop may hold at most {MAX_STOPS:,} strings.")

    def read(self, new: str) -> str:
        """The text that this settles: all before the earliest stop, or else all that cannot be part of one."""
        if self.found or not self._stops:
            return "" if self.found else new
        text = self.held + new
        starts = [(text.find(stop, max(0, len(self.held) - len(stop))), stop) for stop in self._stops]
        if found := [(start, stop) for start, stop in starts if start >= 0]:
            settled, self.found = min(found)
            self.held = ""
        else:
            settled = len(text) - max(beginning_at_end(text, stop) for stop in self._stops)
            self.held = text[settled:]
        return text[:settled]
