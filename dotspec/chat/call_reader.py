"""Tool calls, read by the spelling of their form in tools.py.

A slip that leaves no doubt about the call is forgiven: a missing tag, Python's literals, a relative's form, or a JSON
object in place of the form's own arguments.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from dotspec.chat.calls import Calls
from dotspec.chat.markdown import Markdown
from dotspec.chat.scanner import BLANK, Parsing, Scanner, Write, read_whole
from dotspec.chat.schemas import argument_types, typed
from dotspec.chat.tools import QWEN_JSON, ToolForm, is_tag, pieces
from dotspec.chat.values import QUOTES, dump, escaping, read_items, read_string, read_value

_NAME_KEYS = ("name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = [quote + key + quote for key in (*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id") for quote in "\"'"]


def openers(form: ToolForm) -> tuple[str, ...]:
    return tuple(dict.fromkeys(opener for each in (form, *form.relatives) for opener in each.openers))


def read_unquoted_calls(scanner: Scanner, opener: str, calls: Calls, markdown: Markdown) -> Parsing[tuple[str, str]]:
    """Go on from an opener that was just read. Returns the text of the whole calls, and what after them was none."""
    start = scanner.position - len(opener)
    quoted = markdown.in_block
    if quote_end := markdown.quote_end:
        scanner.position = start
        yield from _read_calls(scanner, Calls(calls.rules))  # to look past any quotes in the arguments
        quoted |= (yield from scanner.until((quote_end, "\n\n"))) == quote_end or scanner.cut
    scanner.position = start
    whole = yield from _read_calls(scanner, Calls(calls.rules) if quoted else calls)
    whole = "" if quoted else whole
    scanner.position = max(scanner.position, start + len(opener))
    return whole, scanner.text[start + len(whole) : scanner.position]


def read_lone_calls(scanner: Scanner, calls: Calls) -> Parsing[None]:
    """Read the rest of a reply if it is nothing but calls, which then may be bare or in code. Else read nothing."""
    start = scanner.position
    if (yield from scanner.peek(*"`~{[")) and not (yield from scanner.peek(*openers(calls.rules.form))):
        lone = yield from _read_only_calls(scanner, Calls(replace(calls.rules, parallel=True)))
        scanner.position = start
        if lone:
            yield from _read_only_calls(scanner, calls)


def _read_only_calls(scanner: Scanner, calls: Calls) -> Parsing[bool]:
    while True:
        fences = yield from scanner.run(r"[\s`~]")
        if fences.endswith(("```", "~~~")):
            yield from scanner.run(r"[\w+-]")  # the name of a language
        if (yield from scanner.at_end()):
            return bool(calls.whole)
        whole = yield from _read_calls(scanner, calls, (QWEN_JSON, *QWEN_JSON.relatives))
        if not whole or not scanner.text.endswith(whole, 0, scanner.position):
            return False


def _read_calls(scanner: Scanner, calls: Calls, others: Sequence[ToolForm] = ()) -> Parsing[str]:
    """Read on as long as the text looks like calls, and return the text of those that were whole."""
    start = furthest = scanner.position
    begun = calls.begun
    for form in (calls.rules.form, *calls.rules.form.relatives, *others):
        scanner.position = start
        reader = _CallReader(form, scanner, calls)
        try:
            yield from reader.read()
        except ValueError:
            calls.abandon()
        if calls.begun > begun:  # it was this form
            return scanner.text[start : reader.end]
        furthest = max(furthest, scanner.position)
    scanner.position = furthest
    return ""


def read_arguments(scanner: Scanner, write: Write) -> Parsing[None]:
    """An object, a string that holds one, or Python's keyword arguments."""
    start = yield from scanner.expect("{", "(", '"', "null")
    if start == "(" and (yield from scanner.accept("{")):
        yield from read_items(scanner, write, "{")
        yield from scanner.expect(")")
    elif start in ("{", "("):
        yield from read_items(scanner, write, start, keyed=True)
    elif start == '"' and (text := (yield from read_string(scanner, start))):
        read_whole(text, lambda inner: read_arguments(inner, write))
    else:
        write("{}")


class _CallReader:
    def __init__(self, form: ToolForm, scanner: Scanner, calls: Calls) -> None:
        self.end = scanner.position  # of the whole calls
        self._form = form
        self._scanner = scanner
        self._calls = calls
        self._marked = False  # a tag has said that this is a call
        head, _, tail = form.call.partition("$arguments")
        if form.is_object:  # its members are read in any order
            head = head[: head.index("{")]
            tail = tail[tail.index("}") + 1 :]
        self._head = pieces(head)
        self._closers = pieces(tail)

    def read(self) -> Parsing[None]:
        scanner = self._scanner
        yield from self._skip(pieces(self._form.start))
        while True:
            yield from self._read_object() if self._form.is_object else self._read_named()
            self._calls.end()
            self.end = scanner.position
            if not (yield from self._has_more()):
                break
        yield from self._skip(pieces(self._form.end))
        self.end = scanner.position

    def _has_more(self) -> Parsing[bool]:
        """Whether another call follows that has no opener of its own."""
        if separator := self._form.between.strip():
            found = yield from self._scanner.accept(separator)
            return bool(found) and not (yield from self._scanner.ahead(pieces(self._form.end)))
        first = pieces(self._form.call)[0]
        return first not in self._form.openers and bool((yield from self._scanner.peek(first)))

    def _skip(self, optional: Sequence[str]) -> Parsing[None]:
        for piece in optional:
            if piece == "$id":
                yield from self._scanner.run(r"[\w-]")
            elif (yield from self._scanner.accept(piece)):
                self._marked |= is_tag(piece)

    def _read_object(self) -> Parsing[None]:
        scanner = self._scanner
        yield from self._skip(self._head)
        yield from scanner.expect("{")
        has_arguments = yield from self._read_members()
        if not has_arguments:
            if not self._marked:  # it takes a name and arguments to tell a bare call from other JSON
                raise ValueError("no arguments")
            self._calls.write("{}")
        if self._marked and self._closers:  # a brace too many, or too few
            braces = yield from scanner.run(r"[\s}]")
            yield from self._close(complete=has_arguments or "}" in braces)
        else:
            yield from scanner.expect("}")

    def _read_members(self, wrapped: bool = False) -> Parsing[bool]:
        """From after an opening brace up to the closing one. True if arguments were among them."""
        scanner = self._scanner
        found = False
        while True:
            key = (yield from scanner.expect(*_KEYS))[1:-1]
            yield from scanner.expect(":")
            if key in _ARGUMENT_KEYS:
                if found:
                    raise ValueError("arguments twice")
                yield from read_arguments(scanner, self._calls.write)
                found = True
            elif key == "function" and not (wrapped or found) and (yield from scanner.accept("{")):
                found = yield from self._read_members(wrapped=True)
                yield from scanner.expect("}")
            elif key in _NAME_KEYS:
                quote = yield from scanner.expect(*QUOTES)
                self._calls.begin((yield from read_string(scanner, quote)))
            else:
                yield from read_value(scanner, len, closer="}")
            if not (yield from scanner.accept(",")):
                return found

    def _read_named(self) -> Parsing[None]:
        """A call whose name comes first. Of the tags before the name, the last is needed."""
        scanner = self._scanner
        at = self._head.index("$name")
        needed = [piece for piece in self._head[:at] if is_tag(piece)][-1:]
        for piece in self._head[:at]:
            yield from scanner.expect(piece) if piece in needed else self._skip([piece])
        after = self._head[at + 1 :]
        self._calls.begin((yield from self._read_word(after[:1])))
        yield from self._skip(after)
        if self._form.has_tags and not (yield from scanner.peek("{")):
            count = yield from self._read_pairs()
            yield from self._close(complete=count > 0 and len(self._closers) == 1)
        else:
            yield from read_arguments(scanner, self._calls.write)
            yield from self._close(complete=True)

    def _read_word(self, following: Sequence[str]) -> Parsing[str]:
        """A name or a key, up to a bracket or the piece that follows it."""
        ends = "".join(re.escape(piece[0]) for piece in following)
        yield from self._scanner.run(BLANK)
        return (yield from self._scanner.run(rf"[^\n<>\[{{({ends}]")).strip(" \t\r\"'")

    def _close(self, complete: bool) -> Parsing[None]:
        """The last closer may be missing before the next call or at the reply's end, if the call is surely complete."""
        found = ""
        for closer in self._closers:
            found = yield from self._scanner.accept(closer)
            complete |= bool(found)
        following = openers(self._form) + pieces(self._form.end)[:1]
        if self._closers and not found and not (complete and (yield from self._scanner.ahead(following))):
            raise ValueError("the call was left open")

    def _read_pairs(self) -> Parsing[int]:
        """Arguments between tags, where a string is written as it is and anything else as JSON. Returns how many."""
        scanner = self._scanner
        write = self._calls.write
        opener, *head = pieces(self._form.pair.partition("$value")[0])
        count = 0
        write("{")
        while (yield from scanner.accept(opener)):
            slots = {}
            for at, piece in enumerate(head):
                if piece.startswith("$"):
                    slots[piece] = yield from self._read_word(head[at + 1 : at + 2])
                else:
                    yield from scanner.expect(piece)
            types = argument_types(self._calls.parameters, slots["$key"])
            write(f"{', ' if count else ''}{dump(slots['$key'])}: ")
            if types == {str} or (slots.get("$string") == "true" and (str in types or not types)):
                write('"')
                yield from self._read_text(opener, escaping(write))
                write('"')
            else:
                parts: list[str] = []
                yield from self._read_text(opener, parts.append)
                write(typed("".join(parts), types))
            count += 1
        write("}")
        return count

    def _read_text(self, opener: str, write: Write) -> Parsing[None]:
        """A tag ends a value only if the rest of a call follows it, so a value may hold any of them."""
        scanner = self._scanner
        ending = self._form.pair.partition("$value")[2].rstrip()
        markers: tuple[str, ...] = (ending,)
        if self._form.verbatim and (yield from scanner.take(self._form.verbatim[0])):
            markers = (self._form.verbatim[1] + ending,)
        elif ending.startswith("\n"):  # a value on lines of its own may lack its closing tag
            yield from scanner.take("\n")
            markers = (ending, ending.lstrip(), "\n" + self._closers[0], "\n" + opener)
        while marker := (yield from scanner.until(markers, write)):
            if marker.endswith(ending.lstrip()):
                if (yield from self._call_goes_on(opener)):
                    return
            else:
                keys = tuple(f"{key}>" for key in self._calls.parameters.get("properties", ()))
                if (yield from scanner.ahead(keys if marker.endswith(opener) else self._after_closer)):
                    return scanner.unread(marker)
            write(marker)
        raise ValueError("a value was left open")

    def _call_goes_on(self, opener: str) -> Parsing[bool]:
        """Whether another pair or the end of the call comes next."""
        first, *later = self._closers
        if not later:
            return (yield from self._scanner.ahead((opener, first, *self._form.openers)))
        if (yield from self._scanner.ahead((opener, *later))):
            return True
        return (yield from self._scanner.ahead((first,), self._after_closer))

    @property
    def _after_closer(self) -> tuple[str, ...]:
        """What may follow the first of a call's closing tags."""
        return self._closers[1:] + self._form.openers
