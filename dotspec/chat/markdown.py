"""Whether a place in an answer is inside Markdown's code, where a marker or a call is only quoted."""

import re

_FENCE = re.compile(r"[\s>]*(?:(?:[-*+]|\d+[.)])\s+)?(`{3,}(?!.*`)|~{3,})")  # also in a list or a block quote


class Markdown:
    def __init__(self) -> None:
        self.line = ""  # the last one, as far as it has come
        self._fence = ""  # that was open before that line
        self._span = ""  # the same for the backticks of a span

    def write(self, text: str) -> None:
        *lines, self.line = (self.line + text).split("\n")
        for line in lines:
            self._fence, self._span = self._after(line) if line.strip() else (self._fence, "")

    @property
    def in_block(self) -> bool:
        """In a fence, which need not ever close, or in a block quote."""
        return bool(self._after(self.line)[0]) or self.line.lstrip().startswith(">")

    @property
    def span(self) -> str:
        """The backticks that have opened a span. It is one only if the same come again in its paragraph."""
        return self._after(self.line)[1]

    def _after(self, line: str) -> tuple[str, str]:
        """The open fence and span at the end of a line."""
        if self._fence:
            return "" if line.rstrip().endswith(self._fence) else self._fence, ""
        if fence := _FENCE.match(line):
            closes_span = fence[1] == self._span  # a fence that was opened in the middle of a line
            return "" if closes_span else fence[1], ""
        span = self._span
        for run in re.findall("`+", line):
            span = "" if run == span else span or run
        return "", span
