"""A model's tokens, read back into thinking, an answer and tool calls.

    tokens -> text -> the opening thought -> stop strings -> calls, later thoughts and stray markers -> the answer

The reader takes one token at a time, so nothing it decides can depend on how many tokens a round accepted. It works
on text, since a marker may be one token or several. What it has handed out it never takes back: an unfinished
character, an ending that may grow into a marker or a stop string, and text whose meaning depends on what follows are
held until later tokens settle them. The one exception is a thought that nothing announced; see `Reply.as_whole`.
"""

import codecs
import re
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dotspec.chat.call_reader import openers, read_arguments, read_lone_calls, read_unquoted_calls
from dotspec.chat.calls import Calls
from dotspec.chat.markdown import Markdown
from dotspec.chat.reply_form import GEMMA_THOUGHT, HARMONY_ANSWER, HARMONY_THOUGHT, ReplyForm
from dotspec.chat.scanner import BLANK, WHITESPACE, Parsing, Scanner, Write
from dotspec.chat.stops import Stops
from dotspec.chat.tools import HARMONY, pieces
from dotspec.results import CallDelta
from dotspec.tokenizer import Tokenizer

_MESSAGE_ENDS = ("<|end|>", "<|return|>", "<|call|>")
_RAW = ReplyForm()


class Reply:
    def __init__(self, tokenizer: Tokenizer, form: ReplyForm = _RAW, stop: Sequence[str] = ()) -> None:
        self.thinking_tokens = 0
        self._tokenizer = tokenizer
        self._form = form
        self._stop = [stop] if isinstance(stop, str) else stop
        self._tokens: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Stops(self._stop)
        self._whole = Scanner(self._read_messages if form.harmony else self._read_whole)
        self._answer = Scanner(self._read_answer)
        self._text = _Text()
        self._reasoning = _Text()
        self._markdown = Markdown()  # of the answer
        self._calls = form.calls and Calls(form.calls)
        self._openers = openers(form.calls.form) if form.calls and not form.harmony else ()
        self._thinking = form.opened
        self._fresh = not form.continued  # the answer has no words yet, or none since a call
        self._named_marker = False  # the answer has spoken of the opening marker
        self._had_thought = form.continued  # or the prompt wrote the beginning, which is where one would be
        self._began_in_thought = False  # a closing marker has shown that, too late
        self._finished = False

    def add(self, token: int) -> bool:
        """Read the next token. True means that a stop string, or the one call that was wanted, has ended the reply."""
        if not self._stopped:
            was_thinking = self._thinking
            self._tokens.append(token)
            self._whole.feed(self._decoder.decode(self._tokenizer.piece(token)))
            self.thinking_tokens += was_thinking or self._thinking
        return self._stopped

    def finish(self, cut: bool = False) -> None:
        """No more tokens will come: release what was held back. `cut` says that a limit ended the reply."""
        if self._finished:
            return
        if not self._stopped:
            self._whole.feed(self._decoder.decode(b"", final=True))
            self._whole.close(cut)
            self._answer.feed(self._stops.held)
        form = self._form.calls and self._form.calls.form
        if self._stops.found and form and form.has_tags:  # the stop may have come between two arguments
            cut = self._stops.found.strip() not in pieces(form.call.partition("$arguments")[2])
        self._answer.close(cut)
        self._finished = True

    def as_whole(self) -> "Reply":
        """This reply as it reads when its end is known.

        Any model may leave out the opening marker. To wait for a closing one in every reply would be the end of
        streaming, so such a thought has been handed out as the answer, and is read again here.
        """
        if not (self._began_in_thought and self._finished):
            return self
        again = Reply(self._tokenizer, replace(self._form, opened=True), self._stop)
        for token in self._tokens:
            again.add(token)
        again.finish(self._whole.cut)
        return again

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

    # The whole reply

    def _read_whole(self, scanner: Scanner) -> Parsing[None]:
        form = self._form
        closers: tuple[str, ...] = ()
        if form.thinking and (yield from self._begins_thinking(scanner)):
            self._answer.feed((yield from self._read_thought(scanner, form.thinking[1], trim=not form.continued)))
            self._fresh = True
            if form.answer and not form.verbatim:
                yield from scanner.accept(form.answer[0])
                closers = form.answer[1:]
            if form.trim_answer:
                yield from scanner.run(BLANK)
        while closer := (yield from scanner.until(closers, self._pass_on)):
            if not (yield from scanner.at_end()):
                self._pass_on(closer)

    def _read_messages(self, scanner: Scanner) -> Parsing[None]:
        """Harmony's `header<|message|>body<|end|>`. The header names a channel, and for a call a recipient."""
        form = self._form
        header = HARMONY_THOUGHT[0] if form.opened else HARMONY_ANSWER if form.continued else ""
        while header or (yield from scanner.upcoming()):
            start = scanner.position
            if not header and (yield from scanner.peek("<|start|>", "<|channel|>", "to=")):
                if not (yield from scanner.until(("<|message|>",))):
                    return self._pass_on("" if scanner.cut else scanner.text[start:])
                header = scanner.text[start : scanner.position]
            if recipient := re.search(r"to=(?!assistant\b)([^\s<]+)", header):
                if (yield from self._read_addressed(scanner, recipient[1])):
                    header = ""
                    continue
                scanner.position = start + recipient.start()  # what is no call stays text
            if not recipient and "<|channel|>analysis" in header:
                closer = HARMONY_THOUGHT[1] if form.verbatim else "<|end|>"  # a constraint knows only the first
                yield from self._read_thought(scanner, closer, trim=not form.continued)
            else:
                self._pass_on("\n\n" if self._answer.text else "")
                yield from scanner.until(() if form.verbatim else _MESSAGE_ENDS, self._pass_on)
            header = ""

    def _read_addressed(self, scanner: Scanner, recipient: str) -> Parsing[bool]:
        """The body of a message to a recipient. True if it was a call."""
        if not (calls := self._calls):
            return False
        try:
            calls.begin(recipient)
            yield from read_arguments(scanner, calls.write)
            if not (yield from scanner.ahead((*_MESSAGE_ENDS, "<|start|>", *HARMONY.openers))):
                raise ValueError("more follows the arguments")
            calls.end()
        except ValueError:
            calls.abandon()
            return False
        self._fresh = True
        yield from scanner.accept(*_MESSAGE_ENDS)
        return True

    def _pass_on(self, text: str) -> None:
        self._answer.feed(self._stops.read(text))

    # Thoughts

    def _begins_thinking(self, scanner: Scanner) -> Parsing[bool]:
        """Reads the opening marker, if a thought follows it. An answer may begin by naming the marker, too."""
        form = self._form
        assert form.thinking
        if form.continued:
            return form.opened
        start = scanner.position
        if not (yield from scanner.accept(form.thinking[0])):
            if form.opened or form.verbatim or not (form.unmarked or form.asked):
                return form.opened
            return (yield from self._is_closed_later(scanner, or_cut=form.unmarked))
        self._thinking = True
        if form.opened or form.verbatim or (yield from scanner.upcoming()) not in (" ", ",", ":", "."):
            return True
        if (yield from self._is_closed_later(scanner, or_cut=False)):
            return True
        scanner.position = start
        self.thinking_tokens = 0
        return False

    def _is_closed_later(self, scanner: Scanner, or_cut: bool) -> Parsing[bool]:
        """Whether a thought begins here, as its closing marker shows. With `or_cut`, a limit may end it as well."""
        assert self._form.thinking
        opener, closer = self._form.thinking
        start = scanner.position
        counted = self.thinking_tokens
        self._thinking = True
        marker = yield from _until_unquoted(scanner, (opener, closer), Markdown())
        scanner.position = start
        if marker != closer and not (or_cut and scanner.cut and not marker):
            self._thinking = False
            self.thinking_tokens = counted
        return self._thinking

    def _read_thought(self, scanner: Scanner, closer: str, trim: bool = True) -> Parsing[str]:
        """Calls in a thought are only drafts, unless the model ends its reply on them. Those are returned."""
        drafts: list[str] = []
        markdown = Markdown()

        def write(text: str) -> None:
            markdown.write(text)
            if drafts and not text.strip(WHITESPACE):
                return drafts.append(text)
            self._reasoning.write("".join(drafts) + text)
            drafts.clear()

        def read(thought: Scanner) -> Parsing[None]:
            if trim:
                yield from thought.run(BLANK)
            while opener := (yield from thought.until(self._openers, write)):
                assert self._form.calls
                whole, rest = yield from read_unquoted_calls(thought, opener, Calls(self._form.calls), markdown)
                drafts.extend(filter(None, [whole]))
                write(rest)

        thought = Scanner(read)
        self._thinking = True
        self._had_thought = True
        self._reasoning.blank = ["\n"] if self._reasoning.parts else []
        if self._form.verbatim or self._form.budget is not None:  # a constraint takes the first closing marker
            closed = yield from scanner.until((closer,), thought.feed)
        else:
            closed = yield from _until_thought_ends(scanner, closer, thought.feed)
        thought.close(scanner.cut)
        self._thinking = False
        if closed or scanner.cut:
            self._reasoning.write("".join(drafts))
            return ""
        return "".join(drafts)

    # The answer

    def _read_answer(self, scanner: Scanner) -> Parsing[None]:
        form = self._form
        calls = self._calls
        markers: tuple[str, ...] = () if form.verbatim or form.harmony or not form.thinking else form.thinking
        if markers == GEMMA_THOUGHT:  # the channel may come without its name
            markers = ("<|channel>", GEMMA_THOUGHT[1])
        while True:
            if calls and not (self._text.parts or calls.whole or form.verbatim or form.continued):
                yield from read_lone_calls(scanner, calls)
            if calls and calls.full:
                return
            if not (marker := (yield from scanner.until(self._openers + markers, self._write))):
                break
            if marker in markers:
                yield from self._read_marker(scanner, marker, opens=marker == markers[0])
            elif calls and (self._fresh or not form.verbatim):
                whole, rest = yield from read_unquoted_calls(scanner, marker, calls, self._markdown)
                if whole:
                    self._text.blank = []
                    self._fresh = True
                self._write("" if calls.full else rest)
            else:
                self._write(marker)
        if not (self._fresh and self.tool_calls):
            self._text.release()

    def _read_marker(self, scanner: Scanner, marker: str, opens: bool) -> Parsing[None]:
        """A later thought joins the reasoning, and a stray marker is dropped. An answer may also speak of them."""
        assert self._form.thinking
        opener, closer = self._form.thinking
        if opens and (yield from scanner.take(opener.removeprefix(marker))):
            marker = opener
        following = yield from scanner.upcoming()
        is_word = self._named_marker or not (self._fresh or self._markdown.between_sentences)
        if marker == opener:
            is_word = is_word or not (yield from self._is_closed_later(scanner, or_cut=following == "\n"))
        elif self._fresh and following == " ":
            is_word = True
        elif marker == closer and not is_word and not self._had_thought and (self._text.parts or self.tool_calls):
            self._began_in_thought = not (yield from scanner.at_end())
            self._had_thought = True
            is_word = self._began_in_thought  # in a stream it then shows where the answer begins
        if is_word:
            self._named_marker |= opens
            return self._write(marker)
        if marker == opener:
            scanner.unread((yield from self._read_thought(scanner, closer)))
        if self._fresh:
            self._text.blank = []
            yield from scanner.run(BLANK)

    def _write(self, text: str) -> None:
        self._text.write(text)
        if self._calls or self._form.thinking:
            self._markdown.write(text)
        self._fresh = self._fresh and not text.strip(WHITESPACE)
        if not (self._calls or (self._fresh and self._form.thinking)):  # whitespace before a call or a thought goes
            self._text.release()


def _until_thought_ends(scanner: Scanner, closer: str, write: Write) -> Parsing[str]:
    """As `scanner.until`. A thought may speak of its closing marker, so one that looks quoted waits for a better."""
    start = scanner.position
    if not (yield from scanner.until((closer,), write)):
        return ""
    scanner.unread(closer)
    first = scanner.position
    markdown = Markdown()
    markdown.write(scanner.text[start:first])
    found = yield from _until_unquoted(scanner, (closer,), markdown)
    if not found and not scanner.cut:
        scanner.position = first
        return (yield from scanner.take(closer))
    write(scanner.text[first : scanner.position - len(found)])
    return found


def _until_unquoted(scanner: Scanner, markers: tuple[str, ...], markdown: Markdown) -> Parsing[str]:
    """Read on to the first of the markers that is not in code, between quotes, or a word of a sentence."""
    while marker := (yield from scanner.until(markers, markdown.write)):
        before = markdown.line[-2:]
        if before[-1:] in ("`", '"', "'"):
            is_quoted = (yield from scanner.upcoming()) == before[-1]
        elif re.fullmatch(r"[^.!?\s] ", before):  # after a word, unless a new sentence follows on its line
            is_quoted = (yield from scanner.upcoming()) != " " or not (yield from scanner.peek(*string.ascii_uppercase))
        else:
            is_quoted = False
        if not is_quoted and not markdown.in_block:
            break
        markdown.write(marker)
    return marker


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
        new = self.parts[self._taken :]
        self._taken = len(self.parts)
        return "".join(new)
