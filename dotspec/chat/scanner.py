"""Reading text that has not all arrived.

A reader is written as if it had the whole text. It is a generator, and each step that it takes with `yield from` waits
until enough has come to decide that step. So the result cannot depend on where the text was split, and no character
is looked at more than a few times.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import AnyStr, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

WHITESPACE = " \t\r\n"
BLANK = f"[{WHITESPACE}]"


class Scanner:
    """Text goes in through `feed`, and `read` takes it out. A step that meets the unexpected raises ValueError."""

    def __init__(self, read: "Callable[[Scanner], Reading[object]]") -> None:
        self.cut = False  # a limit ended the text, not its writer
        self._text, self._at, self._fed, self._closed = "", 0, 0, False
        self._record: list[str] | None = None
        self._reading = read(self)

    def feed(self, new: str) -> None:
        self._text, self._at, self._fed = self._text[self._at :] + new, 0, self._fed + len(new)
        if self._record is not None:
            self._record.append(new)
        next(self._reading, None)

    def close(self, cut: bool = False) -> None:
        self._closed, self.cut = True, cut
        next(self._reading, None)

    @property
    def position(self) -> int:
        return self._fed - len(self._text) + self._at

    def unread(self, text: str) -> None:
        """Step back over `text`, which was the last to be read."""
        if text:
            self._text, self._at = text + self._text[self._at :], 0

    def record(self) -> None:
        self._record = [self._text[self._at :]]

    def recorded(self) -> str:
        """What has been read since `record`."""
        text, self._record = "".join(self._record or ()), None
        return text[: len(text) - len(self._text) + self._at]

    def take(self, *options: str) -> Reading[str]:
        """The option that comes next, or "". None may begin another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._at):
                    self._at += len(option)
                    return option
            if self._closed or not any(option.startswith(self._next(len(option))) for option in options):
                return ""
            yield

    def accept(self, *options: str) -> Reading[str]:
        """`take` after any whitespace, which stays unread if no option follows it."""
        blank = yield from self.run(BLANK)
        if not (option := (yield from self.take(*options))):
            self.unread(blank)
        return option

    def expect(self, *options: str) -> Reading[str]:
        if option := (yield from self.accept(*options)):
            return option
        raise ValueError(f"expected one of {options}")

    def ahead(self, *steps: tuple[str, ...]) -> Reading[bool]:
        """Whether an option of each step comes next, as far as the writer chose to go on. Reads nothing."""
        passed, found = "", True
        for options in steps:
            passed += yield from self.run(BLANK)
            if not self._next(1):
                found = not self.cut
                break
            option = yield from self.take(*options)
            passed, found = passed + option, bool(option)
            if not found:
                break
        self.unread(passed)
        return found

    def count(self, length: int) -> Reading[str]:
        """So many characters, or all that are left."""
        while len(text := self._next(length)) < length and not self._closed:
            yield
        self._at += len(text)
        return text

    def run(self, characters: str) -> Reading[str]:
        """As many characters of a regex class as come next."""
        pattern, parts = re.compile(characters + "*"), []
        while match := pattern.match(self._text, self._at):
            parts.append(match[0])
            self._at = match.end()
            if self._closed or self._next(1):
                break
            yield
        return "".join(parts)

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Write out all text up to the first marker, and return that; or "" if the text ends without one."""
        while True:
            if match := _any_of(markers).search(self._text, self._at):
                end, after = match.span()
            else:
                held = 0 if self._closed else max((beginning_at_end(self._text, m) for m in markers), default=0)
                end = after = max(self._at, len(self._text) - held)
            text, self._at = self._text[self._at : end], after
            if text:
                write(text)
            if match or self._closed:
                return match[0] if match else ""
            yield

    def _next(self, length: int) -> str:
        return self._text[self._at : self._at + length]


def read_whole(text: str, read: Callable[[Scanner], Reading[object]]) -> None:
    """Run a reader on a text that must hold nothing else."""

    def read_all(scanner: Scanner) -> Reading[None]:
        yield from read(scanner)
        if not (yield from scanner.ahead(())):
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
