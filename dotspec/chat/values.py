"""A value as a model writes it, passed on as JSON while it arrives.

One reader takes JSON, Python's literals and Gemma's syntax, where keys go bare and a string sits between two <|"|>
tokens with no escapes. Models mix the three. The output is laid out as `json.dumps` would have it.
"""

import json
import math
import re
from typing import Any

from dotspec.chat.scanner import Parsing, Scanner, Write

MAX_ARGUMENT_DEPTH = 48  # a call must fit the server's limit on nesting when it comes back in a history
GEMMA_QUOTE = '<|"|>'
QUOTES = (GEMMA_QUOTE, '"', "'")

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def as_json(value: Any) -> str:
    """Anything that a caller gave, for a prompt."""
    return json.dumps(value, ensure_ascii=False, default=str)


def dump(value: Any) -> str:
    """What a model wrote, as valid JSON or a ValueError."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # an escape may have spelled a lone surrogate
    return text


def load(text: str) -> Any:
    """JSON, or one of Python's three words."""
    return strict_json(_PYTHON_WORDS.get(text.strip(), text))


def strict_json(text: str | bytes) -> Any:
    """Python's parser also takes NaN, and numbers that no float can hold. Here they are a ValueError."""
    return json.loads(text, parse_int=_integer, parse_float=_finite, parse_constant=_finite)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)


def escaping(write: Write) -> Write:
    """Writes text as the inside of a JSON string."""
    return lambda text: write(dump(text)[1:-1])


def read_value(scanner: Scanner, write: Write, depth: int = 0, closer: str = "") -> Parsing[None]:
    start = yield from scanner.accept(*QUOTES, *_CLOSERS)
    if start in _CLOSERS:
        yield from read_items(scanner, write, start, depth)
    elif start:
        write('"')
        yield from _read_quoted(scanner, escaping(write), start)
        write('"')
    else:
        word = (yield from scanner.run(f"[^,<{re.escape(closer)}]")).strip()
        if (yield from scanner.take(GEMMA_QUOTE)) or _is_plain_word(word):  # a string that lost one quote, or both
            write(dump(word))
        else:
            write(dump(load(word)))


def read_items(scanner: Scanner, write: Write, opener: str, depth: int = 0, keyed: bool = False) -> Parsing[None]:
    """The rest of an object or a list. With `keyed`, parentheses hold an object too."""
    if depth >= MAX_ARGUMENT_DEPTH:
        raise ValueError("nested too deeply")
    keyed |= opener == "{"
    closer = _CLOSERS[opener]
    separator = ""
    write("{" if keyed else "[")
    while not (yield from scanner.accept(closer)):  # which allows a comma after the last
        write(separator)
        if keyed:
            write(dump((yield from _read_key(scanner))) + ": ")
        yield from read_value(scanner, write, depth + 1, closer)
        if (yield from scanner.expect(",", closer)) == closer:
            break
        separator = ", "
    write("}" if keyed else "]")


def read_string(scanner: Scanner, quote: str) -> Parsing[str]:
    """The rest of a string."""
    parts: list[str] = []
    yield from _read_quoted(scanner, parts.append, quote)
    return "".join(parts)


def _is_plain_word(word: str) -> bool:
    reserved = word in _PYTHON_WORDS or word in _PYTHON_WORDS.values() or word in ("NaN", "Infinity")
    return not reserved and bool(re.fullmatch(r"[^\W\d][\w./ -]*", word))


def _read_key(scanner: Scanner) -> Parsing[str]:
    if quote := (yield from scanner.accept(*QUOTES)):
        key = yield from read_string(scanner, quote)
    elif not (key := (yield from scanner.run('[^:=,{}<"]')).strip()):
        raise ValueError("expected a key")
    yield from scanner.expect(":", "=")
    return key


def _read_quoted(scanner: Scanner, write: Write, quote: str) -> Parsing[None]:
    markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while (marker := (yield from scanner.until(markers, write))) != quote:
        if not marker:
            raise ValueError("a string was left open")
        character = yield from _read_escape(scanner)
        if "\ud800" <= character < "\udc00" and (yield from scanner.take("\\")):
            pair = character + (yield from _read_escape(scanner))
            character = pair.encode("utf-16", "surrogatepass").decode("utf-16")
        write(character)


def _read_escape(scanner: Scanner) -> Parsing[str]:
    """What follows a backslash. One that escapes nothing, as in a regex or a Windows path, stays."""
    letter = yield from scanner.upcoming()
    scanner.position += len(letter)
    if length := _HEX_DIGITS.get(letter):
        digits = ""
        while len(digits) < length and (digit := (yield from scanner.take(*"0123456789abcdefABCDEF"))):
            digits += digit
        return chr(int(digits, 16)) if len(digits) == length and int(digits, 16) < 0x110000 else f"\\{letter}{digits}"
    return _ESCAPES.get(letter, "\\" + letter)
