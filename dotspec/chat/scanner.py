"""Parsing text that has not all arrived.

A reader is written as if it had the whole text. It is a generator, and each step that it takes with `yield from` waits
until enough has come to decide that step. So the result cannot depend on where the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import AnyStr, TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Write = Callable[[str], object]

WHITESPACE = " \t\r\n"
BLANK = f"[{WHITESPACE}]"


class Scanner:
    """Text goes in through `feed`, and `read` takes it out. A step that meets the unexpected raises ValueError."""

    def __init__(self, read: "Callable[[Scanner], Parsing[object]]") -> None:
        self.text = ""  # all that has come
        self.position = 0  # of the next character to read; a reader may set it back
        self.cut = False  # a limit ended the text, not its writer
        self._closed = False
        self._parsing = read(self)

    def feed(self, new: str) -> None:
        self.text += new
        next(self._parsing, None)

    def close(self, cut: bool = False) -> None:
        self._closed = True
        self.cut = cut
        next(self._parsing, None)

    def unread(self, text: str) -> None:
        """Step back over `text`, which was the last to be read."""
        self.position -= len(text)

    def take(self, *options: str) -> Parsing[str]:
        """The option that comes next, or "". None may begin another."""
        while True:
            for option in options:
                if self.text.startswith(option, self.position):
                    self.position += len(option)
                    return option
            if self._closed or not any(option.startswith(self._next(len(option))) for option in options):
                return ""
            yield

    def accept(self, *options: str) -> Parsing[str]:
        """`take` after any whitespace, which stays unread if no option follows it."""
        blank = yield from self.run(BLANK)
        if not (option := (yield from self.take(*options))):
            self.unread(blank)
        return option

    def expect(self, *options: str) -> Parsing[str]:
        if option := (yield from self.accept(*options)):
            return option
        raise ValueError(f"expected one of {options}")

    def peek(self, *options: str) -> Parsing[str]:
        """What `accept` would return. Reads nothing."""
        start = self.position
        option = yield from self.accept(*options)
        self.position = start
        return option

    def ahead(self, *steps: tuple[str, ...]) -> Parsing[bool]:
        """Whether an option of each step comes next, as far as the writer chose to go on. Reads nothing."""
        start = self.position
        found = True
        for options in steps:
            yield from self.run(BLANK)
            if not self._next(1):
                found = not self.cut
                break
            if not (found := bool((yield from self.take(*options)))):
                break
        self.position = start
        return found

    def at_end(self) -> Parsing[bool]:
        """Whether the writer ended the text here, but for whitespace. Reads nothing."""
        return self.ahead(())

    def upcoming(self) -> Parsing[str]:
        """The next character, or "" at the end. Reads nothing."""
        while not self._next(1) and not self._closed:
            yield
        return self._next(1)

    def run(self, characters: str) -> Parsing[str]:
        """As many characters of a regex class as come next."""
        pattern = re.compile(characters + "*")
        start = self.position
        while match := pattern.match(self.text, self.position):
            self.position = match.end()
            if self._closed or self._next(1):
                break
            yield
        return self.text[start : self.position]

    def until(self, markers: tuple[str, ...], write: Write = len) -> Parsing[str]:
        """Write out all text up to the first marker, and return that; or "" if the text ends without one."""
        while True:
            start = self.position
            if match := _any_of(markers).search(self.text, start):
                end, self.position = match.span()
            else:
                held = 0 if self._closed else max((beginning_at_end(self.text, m) for m in markers), default=0)
                end = self.position = max(start, len(self.text) - held)
            if end > start:
                write(self.text[start:end])
            if match or self._closed:
                return match[0] if match else ""
            yield

    def _next(self, length: int) -> str:
        return self.text[self.position : self.position + length]


def read_whole(text: str, read: Callable[[Scanner], Parsing[object]]) -> None:
    """Run a reader on a text that must hold nothing else."""

    def read_all(scanner: Scanner) -> Parsing[None]:
        yield from read(scanner)
        if not (yield from scanner.at_end()):
            raise ValueError("more follows")

    scanner = Scanner(read_all)
    scanner.feed(text)
    scanner.close()


def beginning_at_end(text: AnyStr, marker: AnyStr) -> int:
    """The length of the longest ending of `text` that more text could complete into `marker`."""
    at = max(0, len(text) - len(marker) + 1)
    while (at := text.find(marker[:1], at)) >= 0:
        if marker.startswith(text[at:]):
            return len(text) - at
        at += 1
    return 0


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
