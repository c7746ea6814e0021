"""A Lark grammar, read just far enough to hold it to the limits and to prepare the schemas in it.

llguidance is the one that parses it, and that names its errors.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from dotspec.constraints.budget import ALTERNATIVES, ITEMS, PATTERN_SIZE, RULE_ITEMS, RULES, Budget, Walk, run
from dotspec.constraints.patterns import CLASS, PatternPart, Repeat, Shape, measure, measure_regex, measure_text, repeat
from dotspec.constraints.schemas import prepared
from dotspec.errors import RequestError

_STRING = r'"(?:[^"\\\n]+(?=["\\])|\\.)*"'
_REGEX = r"/(?:[^/\\]+(?=[/\\])|\\.)+/"
_TOKEN = re.compile(
    rf"""\s*(?: (?:\#|//)[^\n]* | \Z
      | (?P<string>{_STRING}i?)
      | (?P<regex>{_REGEX}[imslux]*)
      | (?P<json>%(?:json|regex|llguidance)\s*)
      | (?P<nested>%lark\s*\{{)
      | (?P<directive>%(?:ignore|import|declare))
      | (?P<repeat>[?*+](?![a-z])|\{{[\d\s,]*\}}|~\s*\d+(?:\s*\.\.\s*\d+)?)
      | (?P<name>[!?_]{{0,3}}[A-Za-z][\w-]*)
      | (?P<other><[^<>\s]+>|::|[^"/]|.+))""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(u....|x..|.)")
_TERMINAL_ATTRIBUTES = {("name", name) for name in ("stop", "suffix", "lazy", "max_tokens", "temperature")}


@dataclass
class _Definition:
    terminal: bool
    tokens: list[tuple[str, str]] = field(default_factory=list)  # (kind, text)
    shape: Shape | None = None


def checked_lark(text: str, budget: Budget, capture_json: bool = False) -> str:
    """With `capture_json`, llguidance captures the text of each `%json`, under the name of its schema as written."""
    reader = _LarkReader(text, budget, capture_json)
    run(reader.grammar())
    return "".join([*reader.pieces, text[reader.copied :]])


class _LarkReader:
    def __init__(self, text: str, budget: Budget, capture_json: bool) -> None:
        self.pieces: list[str] = []  # the new text, which stands for text[:copied]
        self.copied = self._at = 0
        self._text = text
        self._budget = budget
        self._capture_json = capture_json

    def grammar(self, nested: bool = False) -> Walk[None]:
        """Read to the end, or to the brace that closes a `%lark {`. Each of those has names of its own."""
        definitions = [_Definition(True)]
        names: dict[str, _Definition] = {}
        while (match := _TOKEN.match(self._text, self._at)) and match[0]:
            self._budget.spend(ITEMS)
            self._at = match.end()
            kind = match.lastgroup
            tokens = definitions[-1].tokens
            if kind is None:
                continue
            text = match[kind]
            if kind == "json":
                self._json(text.strip(), match.start(kind))
            elif kind == "nested":
                yield self.grammar(nested=True)
            elif kind == "directive":
                definitions.append(_Definition(True))
            elif text == "}" and nested:
                break
            elif text == ":" and (head := _head(tokens)):
                name, attributes = head
                self._budget.spend(RULES)
                as_one = not _TERMINAL_ATTRIBUTES.isdisjoint(attributes)
                names[name] = _Definition(as_one or not name.islower())
                definitions += [_Definition(True, attributes), names[name]]
            else:
                tokens.append((kind, text))
        if "start" not in names:
            raise RequestError('it has neither a "root ::=" rule (GBNF) nor a "start:" rule (Lark).')
        self._budget.spend(RULE_ITEMS, sum(len(each.tokens) for each in definitions if not each.terminal))
        for definition in (names["start"], *definitions):
            if definition.shape is None and definition.tokens:
                yield self._measure(definition, names)

    def _json(self, directive: str, directive_start: int) -> None:
        start = self._at
        value, self._at = json.JSONDecoder().raw_decode(self._text, start)
        if directive == "%json":
            lines = "\n" * self._text.count("\n", directive_start, self._at)  # errors name the user's line numbers
            schema = json.dumps(prepared(value, self._budget), allow_nan=False)
            rule = f"%json {schema[0]}{lines}{schema[1:]}"
            if self._capture_json:
                rule = f"%lark {{ start: json\njson[capture={json.dumps(self._text[start : self._at])}]: {rule}\n}}"
            self.pieces += [self._text[self.copied : directive_start], rule]
            self.copied = self._at
        else:
            self._budget.spend(PATTERN_SIZE, 8 * (self._at - start))  # %regex builds an automaton of all substrings

    def _measure(self, definition: _Definition, names: dict[str, _Definition]) -> Walk[Shape]:
        definition.shape = CLASS  # for a reference back to it
        parts = self._parts(definition, names)
        if definition.terminal:
            definition.shape = yield from measure(parts, self._budget)
        else:
            ALTERNATIVES.check(definition.tokens.count(("other", "|")))
            for part in parts:
                if isinstance(part, Iterator):
                    yield part
        return definition.shape

    def _parts(self, definition: _Definition, names: dict[str, _Definition]) -> Iterator[PatternPart]:
        for kind, text in definition.tokens:
            if kind == "name":
                target = names.get(text.lstrip("?"))
                yield (target.shape or self._measure(target, names)) if target else CLASS
            elif kind == "string":
                yield measure_text(len(_ESCAPE.sub(".", text.removesuffix("i"))) - 2, self._budget)
            elif kind == "regex":
                regex, _, flags = text[1:].rpartition("/")
                yield measure_regex(regex, self._budget, flags)
            elif kind == "repeat":
                yield repeat(text, self._budget)
            else:
                self._budget.endless |= text in ("&", "~")  # these may take the choices away
                yield from _OPERATORS.get(text, ())


_OPERATORS: dict[str, list[PatternPart]] = {
    "(": ["("],
    ")": [")"],
    "[": ["("],
    "]": [")", Repeat(0)],
    "|": ["|"],
    "&": ["|"],
    "~": ["~"],
}


def _head(tokens: list[tuple[str, str]]) -> tuple[str, list[tuple[str, str]]] | None:
    """Take a definition's name and attributes off the tokens before its colon: `name::_ [stop="x"]`."""
    attributes = []
    if tokens and tokens[-1][1] == "]":
        while tokens and (token := tokens.pop())[1] != "[":
            attributes.append(token)
    if [text for _, text in tokens[-2:]] == ["::", "_"]:
        del tokens[-2:]
    if not tokens or tokens[-1][0] != "name":
        return None
    return tokens.pop()[1].lstrip("!?"), attributes[:0:-1]
