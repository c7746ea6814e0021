"""What a pattern will cost llguidance: a regex, or a terminal in Lark.

Nothing is matched here, and nothing is judged: a pattern with a syntax error gets some estimate, and llguidance names
the error. llguidance matches by derivatives. The derivative of n optional parts in a row takes n²/2 words of memory,
in one step that its own fuel cannot interrupt, and perhaps only when a reply gets there.
"""

import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

from dotspec.constraints.budget import FIXED_TEXT, ITEMS, PATTERN_SIZE, SKIPS, Budget, Walk, run


class Shape(NamedTuple):
    empty: bool  # it matches ""
    first: int  # how many of its parts may match the first byte
    skippable: int  # how many optional parts it ends with
    length: int  # its parts in a row, all of which are copied to put something after them
    fixed: int  # the characters of literal text that it requires; a mask writes out all the text that is forced
    choice: bool = False  # it surely holds a choice between two characters


class Repeat(NamedTuple):
    least: int
    unbounded: bool = False


NOTHING = Shape(True, 0, 0, 0, 0)
CLASS = Shape(False, 1, 0, 1, 0)
PatternPart = Shape | Repeat | str | Walk[Shape]  # the strings are "(", "|", ")" and "~", Lark's "anything but"

_TOKEN = re.compile(
    r"""(?P<text>[^\\()\[|?*+{.^$]+(?![?*+{]))
      | (?P<anchor>[\^$]|\\[AzZ]|\(\?[-a-zA-Z]*\))
      | (?P<lookaround>\(\?<?[=!])
      | (?P<open>\((?:\?(?:[-a-zA-Z]*:|P?<[^>(]*>))?)
      | (?P<close>\))
      | (?P<bar>\|)
      | (?P<repeat>(?:[?*+]|\{\s*\d[\d\s,]*\})\??)
      | (?P<boundary>\\[bB])
      | (?P<backreference>\\[1-9k])
      | (?P<set>\[|\.|\\[dDsSwW]|\\[pP](?:\{[^{}]*\}|.))
      | (?P<character>\\[xuU]\{\w*\}|\\x\w\w|\\u\w{4}|\\U\w{8}|\\?.)""",
    re.VERBOSE | re.DOTALL,
)
_BRACKET = re.compile(r"\\.|(\[\^?\]?)|(\])", re.DOTALL)  # classes nest, and a "]" that comes first is a member
_FLAGS = re.compile(r"\(\?([a-zA-Z]*)")
_SPACE_OR_COMMENT = re.compile(r"(\\.)|\s|#[^\n]*")
_UNICODE_SET = re.compile(r"\\[wWpP]")  # hundreds of ranges each
_MAYBE_EMPTY_SET = re.compile(r"&&|--|~~|\\[pP]|\A\[\^.*(\\[SWDuU]|\\x\{|[^\0-~])|.\[:?\^", re.DOTALL)
_WIDE_SET = re.compile(r"\\[wWpPSDuUx]|[^\0-~]|.\[\^")  # to ignore case, each member is looked up


def measure_regex(regex: str, budget: Budget, flags: str = "", ascii_words: bool = False) -> Shape:
    flags += "".join(_FLAGS.findall(regex))
    if "x" in flags:
        regex = _SPACE_OR_COMMENT.sub(lambda match: match[1] or "", regex)
    PATTERN_SIZE.check(len(regex))
    return run(measure(_parts(regex, budget, "i" in flags, ascii_words), budget))


def measure_text(length: int, budget: Budget) -> Shape:
    budget.spend(PATTERN_SIZE, length)
    FIXED_TEXT.check(length)
    return Shape(False, 1, 0, 1 + length // 32, length) if length else NOTHING


def measure(parts: Iterator[PatternPart], budget: Budget) -> Walk[Shape]:
    """The shape of the alternatives up to the next unmatched ")"."""
    options: list[Shape] = []
    row = last = NOTHING  # the last item is kept apart, since a repeat may follow
    negated = False
    for part in parts:
        if part == "~":
            negated = True
        elif isinstance(part, Repeat):
            last = _repeated(last, part.least, budget)
            budget.endless |= part.unbounded and not last.choice
        elif part == ")":
            break
        elif part == "|":
            options.append(_joined(row, last, budget))
            row = last = NOTHING
        else:
            budget.spend(PATTERN_SIZE, last.length)
            row = _joined(row, last, budget)
            inner = measure(parts, budget) if isinstance(part, str) else part
            last = (yield inner) if isinstance(inner, Generator) else inner
            if negated:
                last = _repeated(last, 0, budget)
                negated = False
    row = _joined(row, last, budget)
    if not options:
        return row
    options.append(row)
    empty = any(option.empty for option in options)
    first = min(sum(option.first for option in options), budget.spent[PATTERN_SIZE])  # a shared part counts once
    return Shape(empty, first, int(empty), 1, 0, any(option.choice for option in options))


def loosened(regex: str, budget: Budget) -> str:
    """A schema's pattern, without what llguidance cannot match. It matches all that it did, and perhaps more."""
    if not re.search(r"\(\?<?[=!]|\\([1-9kbBZ<>]|[^ -~])", regex):
        return regex
    PATTERN_SIZE.check(len(regex))
    regex = re.sub(r"\\([<>]|[^ -~])|\\.", lambda match: match[1] or match[0], regex)  # zod escapes all but letters
    kept = []
    depth = 0  # depth counts the open groups inside a lookaround
    for kind, text in _tokens(regex, budget):
        if kind == "backreference":
            return ""
        if depth or kind == "lookaround":
            depth += (kind in ("lookaround", "open")) - (kind == "close")
        elif kind != "boundary":
            kept.append(r"\z" if text == r"\Z" else text)  # Python's spelling
    return regex if depth else "".join(kept)


def _tokens(regex: str, budget: Budget) -> Iterator[tuple[str | None, str]]:
    at = 0
    while match := _TOKEN.match(regex, at):
        budget.spend(ITEMS)
        end = _class_end(regex, at) if match[0] == "[" else match.end()
        yield match.lastgroup, regex[at:end]
        at = end


def _class_end(regex: str, start: int) -> int:
    depth = 0
    for match in _BRACKET.finditer(regex, start):
        depth += bool(match[1]) - bool(match[2])
        if not depth:
            return match.end()
    return len(regex)


def _parts(regex: str, budget: Budget, any_case: bool, ascii_words: bool) -> Iterator[PatternPart]:
    for kind, text in _tokens(regex, budget):
        match kind:
            case "text" | "character":
                yield measure_text(len(text) if kind == "text" else 1, budget)
            case "set":
                large = len(_UNICODE_SET.findall(text.replace(r"\w", "") if ascii_words else text))
                folded = any_case and _WIDE_SET.search(text)
                budget.spend(PATTERN_SIZE, 4 + len(text) + 30 * large + (2000 if folded else 0))
                budget.endless |= bool(_MAYBE_EMPTY_SET.search(text))
                yield Shape(False, 10 if large else 1, 0, 1, 0, _is_choice(text))
            case "repeat":
                yield repeat(text.removesuffix("?") or "?", budget)
            case "open" | "lookaround":
                yield "("
            case "close" | "bar":
                yield text


def _is_choice(members: str) -> bool:
    if not members.startswith("[") or members.startswith("[^") or re.search(r"\\[dsw]", members.replace(r"\\", "")):
        return True
    plain = re.findall(r"\\[xuU](?:\{\w*\}|\w+)|(\\[nrt]|[\w ])|\\.", members)
    return len(set(plain) - {""}) > 1


def repeat(text: str, budget: Budget) -> Repeat:
    """From "*", "{2,}", Lark's "~2..3" and the like."""
    counts = [count(digits) for digits in re.findall(r"\d+", text)]
    unbounded = bool(re.search(r"[*+]|,\s*\}", text)) or max(counts, default=0) >= 2**31 - 1
    budget.endless |= set(counts) == {0} and not unbounded  # x{0} takes away the choices in x
    return Repeat(counts[0] if re.match(r"[{~]\s*\d", text) else int(text == "+"), unbounded)


def count(digits: str) -> int:
    """A repeat's count. Past ten digits all are alike, and Python refuses to read thousands."""
    return int(digits.lstrip("0")[:11] or "0")


def _joined(a: Shape, b: Shape, budget: Budget) -> Shape:
    if a is NOTHING and not b.skippable:
        return b
    budget.spend(SKIPS, (a.skippable + b.skippable // 2) * b.first)
    FIXED_TEXT.check(a.fixed + b.fixed)
    first = a.first + b.first if a.empty else a.first
    skippable = a.skippable + b.skippable if b.empty else b.skippable
    return Shape(a.empty and b.empty, first, skippable, a.length + b.length, a.fixed + b.fixed, a.choice or b.choice)


def _repeated(shape: Shape, least: int, budget: Budget) -> Shape:
    budget.spend(SKIPS, 10 * shape.first)  # a derivative goes through each repeat that is nested around a part
    FIXED_TEXT.check(shape.fixed * least)
    empty = shape.empty or not least
    if least == 1:  # x{1} is x
        return shape._replace(skippable=max(shape.skippable, empty))
    return Shape(empty, shape.first, int(empty), 1, shape.fixed * least, shape.choice)
