"""A model's tokens, read back into thinking, an answer and tool calls.

    tokens -> text -> the opening thought -> stop strings -> calls, later thoughts and stray markers -> the answer

The reader takes one token at a time, so nothing it decides can depend on how many tokens a round accepted. It works
on text, since a marker may be one token or several. What it has handed out it never takes back: an unfinished
character, or an ending that may grow into a marker or a stop string, is held until later tokens settle it.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dotspec.chat.calls import CallRules, Calls
from dotspec.chat.scanner import BLANK, WHITESPACE, Reading, Scanner
from dotspec.chat.stops import Stops
from dotspec.results import CallDelta
from dotspec.tokenizer import Tokenizer

CHANNEL = ("<|channel>thought", "<channel|>")
THINKING_MARKERS = (CHANNEL, ("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ReplyForm:
    """How to read a reply. The default is raw text."""

    thinking: tuple[str, str] | None = None  # the markers that open and close it, if the model has them
    opened: bool = False  # the prompt wrote the opening marker already
    closed: bool = False  # the prompt is past the thinking, though a model may think all the same
    continued: bool = False  # the prompt wrote the first words
    budget: int | None = None  # tokens of thinking
    calls: CallRules | None = None
    verbatim: bool = False  # a grammar matched the answer, so unless it is calls, nothing is taken out of it
    trim_answer: bool = True  # drop whitespace between the thinking and the answer


RAW = ReplyForm()


class Reply:
    def __init__(self, tokenizer: Tokenizer, form: ReplyForm = RAW, stop: Sequence[str] = ()) -> None:
        self.thinking_tokens = 0
        self._piece, self._form = tokenizer.piece, form
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Stops([stop] if isinstance(stop, str) else stop)
        self._text, self._reasoning = _Text(), _Text()
        self._whole, self._answer = Scanner(self._read_whole), Scanner(self._read_answer)
        self._calls = form.calls and Calls(form.calls, self._answer)
        self._thinking = form.opened
        self._in_code = self._finished = False
        self._fresh = not form.continued  # the answer has no words yet, or none since a call

    def add(self, token: int) -> bool:
        """Read the next token. True means that a stop string, or the one call that was wanted, has ended the reply."""
        if not self._stopped:
            was_thinking = self._thinking
            self._whole.feed(self._decoder.decode(self._piece(token)))
            self.thinking_tokens += was_thinking or self._thinking
        return self._stopped

    def finish(self, cut: bool = False) -> None:
        """No more tokens will come: release what was held back. `cut` says that a limit ended the reply."""
        if not self._finished:
            if not self._stopped:
                self._whole.feed(self._decoder.decode(b"", final=True))
                self._whole.close(cut)
                self._answer.feed(self._stops.held)
            self._answer.close(cut)
            self._finished = True

    def take(self) -> tuple[str, str]:
        """The text and the reasoning that have settled since the last call."""
        return self._text.take(), self._reasoning.take()

    def take_calls(self) -> list[CallDelta]:
        """The same for tool calls."""
        return self._calls.take() if self._calls else []

    @property
    def text(self) -> str:
        return "".join(self._text.parts)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning.parts)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self._calls.whole if self._calls else []

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def _stopped(self) -> bool:
        return bool(self._stops.found or (self._calls and self._calls.full))

    def _read_whole(self, scanner: Scanner) -> Reading[None]:
        form = self._form
        if form.thinking and (form.opened or (not form.continued and (yield from scanner.accept(form.thinking[0])))):
            self._answer.feed((yield from self._read_thought(scanner, form.thinking[1], trim=not form.continued)))
            self._fresh = True
            if form.trim_answer:
                yield from scanner.run(BLANK)
        yield from scanner.until((), lambda text: self._answer.feed(self._stops.read(text)))

    def _read_thought(self, scanner: Scanner, closer: str, trim: bool = True) -> Reading[str]:
        """Calls in a thought are only drafts, unless the model ends its reply on them. Those are returned."""
        drafts: list[str] = []

        def write(text: str) -> None:
            if drafts and not text.strip(WHITESPACE):
                return drafts.append(text)
            self._reasoning.write("".join(drafts) + text)
            drafts.clear()

        def read(thought: Scanner) -> Reading[None]:
            rules = self._form.calls
            if trim:
                yield from thought.run(BLANK)
            while opener := (yield from thought.until(rules.form.openers if rules else (), write)):
                assert rules
                whole, rest = yield from Calls(rules, thought).read(opener)
                drafts.extend(filter(None, [whole]))
                write(rest)

        self._thinking, thought = True, Scanner(read)
        self._reasoning.blank = ["\n"] if self._reasoning.parts else []
        closed = yield from scanner.until((closer,), thought.feed)
        thought.close(scanner.cut)
        self._thinking = False
        if closed or scanner.cut:
            self._reasoning.write("".join(drafts))
            return ""
        return "".join(drafts)

    def _read_answer(self, scanner: Scanner) -> Reading[None]:
        form, calls = self._form, self._calls
        openers = form.calls.form.openers if form.calls else ()
        markers: tuple[str, ...] = () if form.verbatim or not form.thinking else form.thinking
        if markers == CHANNEL:  # it may come without its name
            markers = ("<|channel>", CHANNEL[1])
        quoted = False  # the answer has spoken of the opening marker
        while marker := (yield from scanner.until(openers + markers, self._write)):
            if marker in markers:
                opens = markers.index(marker) == 0
                if not quoted and (yield from self._is_marker(scanner)):
                    yield from self._read_marker(scanner, opens)
                else:
                    self._write(marker)
                    quoted = quoted or opens
            elif calls and (self._fresh or not form.verbatim):
                whole, rest = yield from calls.read(marker)
                if whole:
                    self._text.blank, self._fresh = [], True
                if calls.full:
                    return
                self._write(rest)
            else:
                self._write(marker)
        if not (self._fresh and self.tool_calls):
            self._text.release()

    def _is_marker(self, scanner: Scanner) -> Reading[bool]:
        """An answer may speak of <think>, in a sentence or as code. Gemma's markers are never text."""
        if self._fresh or self._form.thinking == CHANNEL:
            return True
        following = yield from scanner.count(1)
        scanner.unread(following)
        return following in "\r\n" and not self._in_code

    def _read_marker(self, scanner: Scanner, opens: bool) -> Reading[None]:
        """A later thought joins the reasoning, and a marker that opens none is dropped."""
        assert self._form.thinking
        if opens and (self._form.thinking != CHANNEL or (yield from scanner.take("thought"))):
            scanner.unread((yield from self._read_thought(scanner, self._form.thinking[1])))
        if self._fresh:
            self._text.blank = []
            yield from scanner.run(BLANK)

    def _write(self, text: str) -> None:
        self._text.write(text)
        self._fresh = self._fresh and not text.strip(WHITESPACE)
        self._in_code ^= text.count("`") % 2 == 1
        if not (self._calls or (self._fresh and self._form.thinking)):  # whitespace before a call or a thought goes
            self._text.release()


class _Text:
    """Text that is handed out in pieces. Whitespace at its end waits for more words."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.blank: list[str] = []
        self._taken = 0

    def write(self, text: str) -> None:
        if words := text.rstrip(WHITESPACE):
            self.release()
            self.parts.append(words)
        if len(words) < len(text):
            self.blank.append(text[len(words) :])

    def release(self) -> None:
        self.parts += self.blank
        self.blank = []

    def take(self) -> str:
        new, self._taken = self.parts[self._taken :], len(self.parts)
        return "".join(new)
