"""What a place in a model's text is part of: code, where a marker or a call is only quoted, or a sentence."""

import re

_FENCE = re.compile(r"[\s>]*(?:(?:[-*+]|\d+[.)])\s+)?(`{3,}(?!.*`)|~{3,})")  # also in a list or a block quote
_BEFORE_CLOSING_FENCE = re.compile(r"[\s>]*|.*[^\s'\"]")  # models also close a fence straight after its code
_QUOTES = {' "': '"', " '": "'", "“": "”", "«": "»", "<code>": "</code>", "<pre>": "</pre>"}  # each with its end
_BETWEEN_SENTENCES = re.compile(
    r"""( [.!?。！？]\s*                # after a sentence
        | (\d|[^\w\s:,：，])\s*\n\s*   # after a line that leads to no more
        | [\w,]                       # straight after a word, where no other word could stand
        )\Z""",
    re.VERBOSE,
)


class Markdown:
    def __init__(self) -> None:
        self.line = ""  # the last one, as far as it has come
        self._previous = ""  # the last whole line that is not blank
        self._fence = ""  # that was open before `line`
        self._span = ""  # the same for the backticks of a span
        self._indent_is_code = False  # as it is after a blank line

    def write(self, text: str) -> None:
        *lines, self.line = (self.line + text).split("\n")
        for line in lines:
            if line.strip():
                self._fence, self._span = self._after(line)
                self._indent_is_code = self._is_indented_code(line)
                self._previous = line
            else:
                self._span = ""
                self._indent_is_code = bool(self._previous)

    @property
    def in_block(self) -> bool:
        """In a fence, which need not ever close, in indented code, or in a block quote."""
        line = self.line
        return bool(self._after(line)[0]) or self._is_indented_code(line) or line.lstrip().startswith(">")

    @property
    def span(self) -> str:
        """The backticks that have opened a span. It is one only if the same come again in its paragraph."""
        return self._after(self.line)[1]

    @property
    def quote_end(self) -> str:
        """What would end the span, or the quotation that opens just before this place."""
        before = self.line or self._previous
        return self.span or next((end for start, end in _QUOTES.items() if before.endswith(start)), "")

    @property
    def between_sentences(self) -> bool:
        """What comes here is neither code nor a word of a sentence."""
        ending = f"{self._previous}\n{self.line}"[-100:]
        return not self.in_block and not self.span and bool(_BETWEEN_SENTENCES.search(ending))

    def _is_indented_code(self, line: str) -> bool:
        return self._indent_is_code and line.startswith(("    ", "\t"))

    def _after(self, line: str) -> tuple[str, str]:
        """The open fence and span at the end of a line."""
        if self._fence:
            line = line.rstrip()
            closes = line.endswith(self._fence) and _BEFORE_CLOSING_FENCE.fullmatch(line.rstrip(self._fence[0]))
            return "" if closes else self._fence, ""
        if fence := _FENCE.match(line):
            closes_span = fence[1] == self._span  # a fence that was opened in the middle of a line
            return "" if closes_span else fence[1], ""
        span = self._span
        for run in re.findall("`+", line):
            span = "" if run == span else span or run
        return "", span
