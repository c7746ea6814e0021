"""GBNF, llama.cpp's grammar format, read into a graph of groups.

Whatever llama.cpp reads means the same here. So do some spellings that it refuses: a rule over several lines,
underscores in names, single quotes, `{,n}`, a backslash before any punctuation, and `\\d`, `\\s` and `\\w` in a class.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dotspec.constraints.budget import ITEMS, PATTERN_SIZE, RULES, Budget, Walk, run
from dotspec.constraints.patterns import count
from dotspec.errors import RequestError


@dataclass(frozen=True)
class Chars:
    """One character from these ranges of code points, which are sorted and include their ends."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Tokens:
    """One whole token, by its id."""

    ids: str  # as in "5,10-20", after a "^" for all the others


@dataclass(eq=False)
class Group:
    """A rule, a parenthesis or a repeat. A reference to a rule is its group, so the graph may have cycles."""

    options: list[list["Symbol"]] = field(default_factory=list)
    least: int = 1
    most: int | None = 1


Symbol = str | Chars | Tokens | Group
Alternatives = list[list[Symbol]]

_TOKEN = re.compile(
    r"""\s+ | \#[^\r\n]*
      | (?P<rule>[\w-]+)\s*::=
      | (?P<name>[\w-]+)
      | (?P<text>"(?:[^"\\]+(?=["\\])|\\.)*" | '(?:[^'\\]+(?=['\\])|\\.)*')
      | (?P<chars>\[(?:[^\]\\]+(?=[\]\\])|\\.)*\] | \.)
      | (?P<token>!?<[^>]+>)
      | (?P<repeat>[?*+] | \{\s*(?:[0-9]+\s*)?(?:,\s*(?:[0-9]+\s*)?)?\})
      | (?P<sign>[()|])
      | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.", re.DOTALL)
_MEMBER = re.compile(rf"\\([dsw])|({_ESCAPE.pattern}|.)(?:-({_ESCAPE.pattern}|.))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "b": "\b", "v": "\v", "0": "\0"}
_SHORTHANDS = {"d": ["09"], "s": ["\t\r", "  "], "w": ["09", "AZ", "__", "az"]}
_UNICODE = (0, 0xD7FF), (0xE000, 0x10FFFF)  # without the surrogates, which UTF-8 cannot spell


def is_gbnf(text: str) -> bool:
    first = next(_tokens(text), None)
    return first is not None and first.lastgroup == "rule"


def read_gbnf(text: str, budget: Budget, vocabulary: Any) -> Group:
    """The root rule. `vocabulary`, llguidance's tokenizer or None, finds a token that is named as `<think>` is."""
    return _GbnfReader(text, budget, vocabulary).root()


def _tokens(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _TOKEN.finditer(text) if match.lastgroup)


class _GbnfReader:
    def __init__(self, text: str, budget: Budget, vocabulary: Any) -> None:
        self._text = text
        self._budget = budget
        self._vocabulary = vocabulary
        self._tokens = _tokens(text)
        self._token: re.Match[str] | None = None  # the one being read, or None at the end
        self._rules: dict[str, Group] = {}

    def root(self) -> Group:
        self._next()
        while self._token:
            if self._token.lastgroup != "rule":
                raise self._error(f"did not expect {self._token[0]!r:.40}")
            self._budget.spend(RULES)
            rule = self._rules.setdefault(self._token["rule"], Group())
            rule.options = run(self._options())  # of two rules with one name, the last counts
        root = self._rules.setdefault("root", Group())
        named = set(self._rules.values())
        for name, rule in self._rules.items():
            if not rule.options:
                raise RequestError(f"the rule {name!r:.100} is not defined.")
            loops, ends = run(_tails(rule.options, rule, named))
            if loops and ends:  # as a loop it needs no parser, whose work would grow with each turn
                rule.options = [[Group(loops, 0, None), Group(ends)]]
        return root

    def _next(self) -> re.Match[str] | None:
        self._budget.spend(ITEMS)
        self._token = next(self._tokens, None)
        return self._token

    def _options(self) -> Walk[Alternatives]:
        """The alternatives up to a ")", the next rule, or the end."""
        options: Alternatives = [[]]
        while (token := self._next()) and token.lastgroup != "rule" and token[0] != ")":
            if token[0] == "|":
                options.append([])
            elif token[0] == "(":
                options[-1].append(Group((yield self._options())))
                if not self._token or self._token[0] != ")":
                    raise self._error('a "(" is not closed', token)
            elif token.lastgroup == "repeat" and options[-1]:
                options[-1].append(Group([[options[-1].pop()]], *self._bounds(token[0])))
            else:
                options[-1].append(self._item(token.lastgroup, token[0]))
        return [_gathered(option) for option in options]

    def _item(self, kind: str | None, text: str) -> Symbol:
        match kind:
            case "name":
                return self._rules.setdefault(text, Group())
            case "text":
                self._budget.spend(PATTERN_SIZE, len(text) - 2)
                spelled = _ESCAPE.sub(lambda match: self._character(match[0]), text[1:-1])
                try:  # a pair of surrogates is one character, as in JSON
                    return spelled.encode("utf-16", "surrogatepass").decode("utf-16")
                except UnicodeDecodeError:
                    raise self._error("half of a surrogate pair is no character") from None
            case "chars":
                return Chars(_UNICODE) if text == "." else self._chars(text[1:-1])
            case "token":
                return self._whole_token(text)
        raise self._error(f"{text!r} is not closed" if text in "\"'[" else f"did not expect {text!r:.40}")

    def _chars(self, inside: str) -> Symbol:
        self._budget.spend(ITEMS, len(inside) // 2)
        ranges: list[tuple[int, int]] = []
        for shorthand, low, high in _MEMBER.findall(inside.removeprefix("^")):
            pairs = _SHORTHANDS[shorthand] if shorthand else [self._character(low) + self._character(high or low)]
            ranges += [(ord(pair[0]), ord(pair[1])) for pair in pairs]
        if not ranges:
            return ""  # as llama.cpp reads [] and [^]
        others = _without(ranges)
        return Chars(others if inside[0] == "^" else _without(list(others)))

    def _character(self, spelling: str) -> str:
        if len(spelling) == 1:
            return spelling
        if len(spelling) > 2:
            return chr(min(int(spelling[2:], 16), 0x10FFFF))  # a range may end at \UFFFFFFFF
        if spelling[1].isalnum() and spelling[1] not in _ESCAPES:
            raise self._error(f"the escape {spelling} is unknown or incomplete")
        return _ESCAPES.get(spelling[1], spelling[1])

    def _bounds(self, text: str) -> tuple[int, int | None]:
        low, comma, high = re.sub(r"[{}\s]", "", {"?": "0,1", "*": "0,", "+": "1,"}.get(text, text)).partition(",")
        least = count(low)
        most = count(high if comma else low)
        if (comma and not high) or most >= 2**31 - 1:
            return least, None
        if least > most or not (low or high):
            raise self._error(f"no count lies in {text!r:.40}")
        return least, most

    def _whole_token(self, text: str) -> Tokens:
        negation, name = ("^", text[1:]) if text[0] == "!" else ("", text)
        if re.fullmatch(r"<\[[0-9,-]+\]>", name):
            return Tokens(negation + name[2:-2])
        if name.encode() not in self._ids:
            raise self._error(f'{name!r:.40} is not one token of this model; put text in "quotes"')
        return Tokens(f"{negation}{self._ids[name.encode()]}")

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        size = self._vocabulary.vocab_size if self._vocabulary else 0
        return {self._vocabulary.decode_bytes([token]): token for token in range(size)}

    def _error(self, problem: str, token: re.Match[str] | None = None) -> RequestError:
        token = token or self._token
        line = 1 + self._text.count("\n", 0, token.start() if token else None)
        return RequestError(f"in line {line}, {problem}.")


def _without(ranges: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The characters that are in none of the ranges. A range that runs backwards is empty."""
    rest = []
    start = 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
        if low <= high:
            if start < low:
                rest.append((start, low - 1))
            start = max(start, high + 1)
    return tuple(rest)


def _tails(options: Alternatives, rule: Group, named: set[Group]) -> Walk[tuple[Alternatives, Alternatives]]:
    """What comes before the rule in the options that end with it, and the other options."""
    loops = []
    ends = []
    for option in options:
        before = option[:-1]
        last = option[-1] if option else ""
        inner_loops = []
        inner_ends = []
        if isinstance(last, Group) and last not in named and last.most == 1:
            inner_loops, inner_ends = yield _tails(last.options + [[]] * (not last.least), rule, named)
        if last is rule:
            loops.append(before)
        elif inner_loops:
            loops.append([*before, Group(inner_loops)])
            ends += [[*before, Group(inner_ends)]] if inner_ends else []
        else:
            ends.append(option)
    return loops, ends


def _gathered(items: list[Symbol]) -> list[Symbol]:
    """Write `x? x? x?` as `x{0,3}`. Older grammars count in that way, which costs the square of the count."""
    if len(items) < 2:
        return items
    row: list[Symbol] = []
    for item in items:
        match row[-1:], item:
            case [Group(options, 0, int(most))], Group(same, 0, 1) if options == same:
                row[-1] = Group(options, 0, most + 1)
            case _:
                row.append(item)
    return row
