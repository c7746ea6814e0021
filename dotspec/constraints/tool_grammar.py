"""Tool calls as a Lark grammar, in the form that the model's template teaches.

The grammar allows what the model was trained to write, so a call that is valid anyway goes through unchanged. Where a
form has a syntax of its own for arguments, they are spelled in it, in any order. A schema that says more than can be
spelled so makes them a JSON object, which every form's reader takes. One that llguidance cannot enforce leaves them
free.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from dotspec.chat.calls import CallRules
from dotspec.chat.schemas import Schema, argument_types
from dotspec.chat.tools import ToolForm, pieces, written
from dotspec.chat.values import dump
from dotspec.constraints.budget import LimitError
from dotspec.constraints.grammars import embedded, import_llguidance, new_matcher
from dotspec.constraints.schema_size import DEFS
from dotspec.errors import RequestError

_ANY_ARGUMENTS: Schema = {"type": "object"}
_COMMA = 'comma::_ : "" %if is_zeros(_)\n  | /, ?/ %if not(is_zeros(_))'  # before each pair but the first
_SPACE = r"[ \t\n]{0,8}"
_TRANSLATED = {  # from a form's pattern to a regex
    "$id": "[A-Za-z0-9_-]{1,32}",
    "$string": "(true|false)",
    "(?": "(",
    ")": ")?",
    "{": r"\{" + _SPACE,
    "}": _SPACE + r"\}",
    '"parameters"': '"(parameters|arguments)"',
}
_DEEPEST = 16  # levels of Gemma's syntax; below them a value is JSON
_KEY = r"[^\s<>:=,{}()\[\"']+"  # that every reader takes bare
_DAY = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DAY,
    "time": _TIME,
    "date-time": f"{_DAY}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w%+-]+(\.[\w%+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
}
_OTHER_FORMATS = ("duration", "hostname", "ipv4", "ipv6")  # that llguidance enforces, in JSON


def call_matcher(tokens: Any, rules: CallRules, among_text: bool) -> Any:
    """A matcher for a reply that is nothing but calls, or for one with calls anywhere in free text."""

    def matcher(tools: Mapping[str, tuple[Schema, bool]]) -> Any:
        return new_matcher(tokens, "grammar", _Grammar(rules, tools, among_text).text)

    def works(name: str, way: tuple[Schema, bool]) -> bool:
        with suppress(RequestError):
            return bool(matcher({name: way}))
        return False

    free = embedded(_ANY_ARGUMENTS), True
    try:
        schemas = {name: _schema(function, rules.required) for name, function in rules.functions.items()}
        try:
            return matcher({name: (schema, True) for name, schema in schemas.items()})
        except LimitError:  # JSON is the more compact
            return matcher({name: (schema, False) for name, schema in schemas.items()})
        except RequestError:  # the schemas are within the limits together, so trying them one by one is bounded
            ways = {name: [(schema, True), (schema, False)] for name, schema in schemas.items()}
            return matcher({name: next((way for way in ways[name] if works(name, way)), free) for name in ways})
    except RequestError:
        if rules.required:
            raise
        return matcher(dict.fromkeys(rules.functions, free))


def parameters_of(function: Mapping[str, Any]) -> Schema:
    """A tool without parameters takes no arguments."""
    return function.get("parameters") or {"additionalProperties": False}


def _schema(function: Mapping[str, Any], required: bool) -> Schema:
    """What can be enforced of a tool's parameters, if they are to be held."""
    try:
        if required or function.get("strict") is True:
            return embedded(parameters_of(function)) | {"type": "object"}
    except RequestError as error:
        if required and isinstance(error, LimitError):
            raise
    return embedded(_ANY_ARGUMENTS)


class _TooRich(Exception):
    """A schema says more than a form's own syntax can spell."""


class _Grammar:
    """`tools` has each tool's schema, and whether to try the form's own syntax. Methods return Lark expressions."""

    def __init__(self, rules: CallRules, tools: Mapping[str, tuple[Schema, bool]], among_text: bool) -> None:
        self._form = form = rules.form
        self._lines = [_COMMA] if form.brackets else []
        self._names: dict[object, str] = {}
        self._depth = 0
        lead, trigger, head = _cut_opening(form)
        tail = form.call.partition("$arguments")[2]
        if form.has_tags:  # the pairs bring their own whitespace
            head = head.rstrip()
            tail = " " + tail
        triggered: dict[str, list[str]] = {}
        for name, (schema, native) in tools.items():
            call = self._rule(f"{self._token(head, dump(name))} {self._arguments(schema, native)} {self._token(tail)}")
            triggered.setdefault(_terminal(trigger, dump(name)), []).append(call)

        listed = bool(written(form.start))  # the calls of a reply share one trigger
        again = form.between + (lead + trigger).removeprefix(form.start)
        groups = []
        for opening, calls in triggered.items():
            call = self._rule(" | ".join(calls))
            more = f"({self._token(again)} {call})*" if listed and rules.parallel else ""
            if among_text:
                opening = self._rule(f"TEXT {opening}", "[lazy]")
            else:
                opening = self._lexeme(f"{_terminal(lead)} {opening}")
            groups.append(f"{opening} {call} {more} {self._token(form.end)}")
        group = self._rule(" | ".join(groups))
        if among_text:
            start = f"{group}* TEXT"
            self._lines.append(f"TEXT: {_without(list(map(_entry, form.relatives)))}")
        else:
            start = f"({group} {self._token(' ')}){'+' if rules.parallel and not listed else ''}"
        # Left to itself, llguidance would allow only one way to cut fixed text into tokens.
        self.text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def _arguments(self, schema: Schema, native: bool) -> str:
        self._root = schema
        if self._form.pair and native:
            with suppress(_TooRich):
                return self._pairs(_keywords(schema))
        arguments = self._rule("%json " + json.dumps(schema))
        if self._form.brackets == "()":
            return f'"(" {arguments} ")"'
        return f"{self._token(' ') if self._form.pair else ''} {arguments}"

    def _pairs(self, schema: Schema) -> str:
        """A rule's parameter has a bit for each key that has come, and one for all keys that the schema leaves open."""
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if (
            schema.keys() - {"type", "properties", "required", "additionalProperties"}
            or not (isinstance(properties, Mapping) and isinstance(required, list) and len(properties) < 64)
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(re.fullmatch(_KEY, key) for key in properties)
        ):
            raise _TooRich
        keys = sorted(properties, key=lambda key: key not in required)
        members = [(dump(key), self._value(properties[key], key)) for key in keys]
        if (others := schema.get("additionalProperties", not properties)) is not False:
            unnamed = f"(/{_KEY}/ & ~({' | '.join(map(dump, keys))}))" if keys else f"/{_KEY}/"
            members.append((unnamed, self._value(others, "")))
        name = f"pairs_{len(self._lines)}"
        self._lines.append("")  # keeps the name
        brackets = self._form.brackets
        before_key, _, after_key = self._form.pair.partition("$value")[0].partition("$key")
        exact = after_key.endswith("\n")  # further whitespace would be part of the value
        options = ['""' + (f" %if is_ones([0:{len(set(required))}])" if required else "")]
        for bit, (key, value) in enumerate(members):
            pair = f"{_terminal(' ' * (not brackets) + before_key)} {key} {_terminal(after_key.rstrip())}"
            pair = self._lexeme(pair + ' "\\n"' * exact)
            once = f" %if bit_clear({bit})" if bit < len(keys) else ""
            options.append(f"{'comma::_' if brackets else ''} {pair} {value} {name}::set_bit({bit}){once}")
        self._lines.append(f"{name}::_ : " + "\n  | ".join(options))
        body = f"{name}::0x0" if members else '""'
        return self._rule(f'"{brackets[0]}" {body} "{brackets[1]}"' if brackets else body)

    def _value(self, schema: Any, key: str) -> str:
        if self._form.quote:
            return self._quoted(schema)
        branches = self._branches(schema)
        words = list(filter(None, map(_python_words, branches)))
        if self._form.brackets:
            return self._rule(" | ".join([self._json(schema), *words]))
        end = self._lexeme(dump(_value_end(self._form)))
        options = [self._lexeme(f"{word} {end}") for word in words]
        types = argument_types(self._root, key)
        if types and str not in types:
            options.append(f"{self._json(schema)} {end}")
        elif len(branches) > 1 and any(len(branch) > 1 and branch.get("type") != "string" for branch in branches):
            raise _TooRich  # a string could read as a number that the schema forbids
        else:
            options += [self._unquoted(branch, end) for branch in branches]
        return self._rule(" | ".join(options))

    def _unquoted(self, branch: Schema, end: str) -> str:
        if (choices := _choices(branch)) is not None:
            return self._lexeme(f"({' | '.join(dump(c if isinstance(c, str) else dump(c)) for c in choices)}) {end}")
        if branch.get("type", "string") != "string":
            return f"{self._json(branch)} {end}"
        plain = self._rule(f"({_string(branch, _early_ends(self._form))}) {end}", "[lazy]")
        if not self._form.verbatim:
            return plain
        opener, closer = self._form.verbatim
        inside = _string(branch, [closer + _value_end(self._form)])
        return f"{plain} | {self._rule(f'{dump(opener)} ({inside}) {dump(closer)} {end}', '[lazy]')}"

    def _quoted(self, schema: Any) -> str:
        """Gemma's syntax nests, so a schema may lead back to its own rule."""
        identity = self._root["$id"], repr(schema)
        if identity not in self._names:
            self._names[identity] = name = f"value_{len(self._names)}"
            self._depth += 1
            options = " | ".join(
                map(self._quoted_branch if self._depth < _DEEPEST else self._json, self._branches(schema))
            )
            self._depth -= 1
            self._lines.append(f"{name}: {options}")
        return self._names[identity]

    def _quoted_branch(self, branch: Schema) -> str:
        quote = self._form.quote
        kind = branch.get("type")
        try:
            if (choices := _choices(branch)) is not None:
                texts = [quote + c + quote if isinstance(c, str) else dump(c) for c in choices]
                return self._lexeme(" | ".join(map(dump, texts)))
            if not branch:
                kinds = ["string", "number", "boolean", "null", "array", "object"]
                return self._quoted({"type": kinds})
            if kind == "string":
                return self._rule(f"{dump(quote)} ({_string(branch, [quote])}) {dump(quote)}", "[lazy]")
            if kind == "object":
                return self._pairs(branch)
            if kind == "array" and branch.keys() <= {"type", "items"}:
                item = self._quoted(branch.get("items", True))
                return f'"[" ({item} ("," {item})*)? "]"'
        except _TooRich:
            pass
        return " | ".join(filter(None, [self._json(branch), _python_words(branch)]))

    def _branches(self, schema: Any, depth: int = 3) -> list[Schema]:
        """A schema as alternatives, each of one type as far as that is plain to see."""
        if not isinstance(schema, Mapping):
            return [{} if schema is True else {"allOf": [schema]}]
        schema = _keywords(schema)
        parts: Any = None
        match schema:
            case {"$ref": reference} if len(schema) == 1:
                parts = [self._root["$defs"][reference.removeprefix(DEFS)]]
            case {"anyOf": [*listed]} | {"oneOf": [*listed]} | {"allOf": [_] as listed} if len(schema) == 1:
                parts = listed
            case {"type": [_, *_] as kinds} if _choices(schema) is None:
                parts = [{"type": kind} if kind == "null" else {**schema, "type": kind} for kind in kinds]
        if not parts or not depth or len(parts) > 16:
            return [schema]
        return [branch for part in parts for branch in self._branches(part, depth - 1)]

    def _json(self, part: Any) -> str:
        text = repr(part)
        identity = "json", text, self._root["$id"] if "$ref" in text else None
        if identity not in self._names:
            self._names[identity] = self._rule("%json " + json.dumps(embedded(self._root, part)))
        return self._names[identity]

    def _token(self, pattern: str, name: str = "") -> str:
        return self._lexeme(_terminal(pattern, name)) if pattern else ""

    def _lexeme(self, body: str) -> str:
        return self._rule(body, prefix="TOKEN")

    def _rule(self, body: str, attributes: str = "", prefix: str = "rule") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[prefix, body]


def _keywords(schema: Schema) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in ("$defs", "$id", "x-guidance")}


def _choices(schema: Schema) -> list[Any] | None:
    if schema.keys() - {"type"} == {"const"}:
        return [schema["const"]]
    listed = schema.get("enum")
    return listed if schema.keys() - {"type"} == {"enum"} and isinstance(listed, list) and listed else None


def _python_words(schema: Schema) -> str:
    """Templates print them in past calls, so models write them."""
    return "/None/" if schema == {"type": "null"} else "/True|False/" if schema == {"type": "boolean"} else ""


def _string(schema: Schema, ends: list[str]) -> str:
    """A string without its quotes. `ends` are patterns for what its reader would take for its end, the usual first."""
    low = schema.get("minLength", 0)
    high = schema.get("maxLength")
    kind = schema.get("format", "")
    pattern = schema.get("pattern", "")
    plain = type(low) is int and type(high) in (int, type(None)) and isinstance(pattern, str) and isinstance(kind, str)
    if not plain or kind in _OTHER_FORMATS or schema.keys() - {"type", "minLength", "maxLength", "pattern", "format"}:
        raise _TooRich
    regex = partial(import_llguidance().regex_to_lark, use_ascii="dw")
    parts = [f"/{regex(_FORMATS[kind])}/"] if kind in _FORMATS else []
    at_start = pattern.startswith("^")
    at_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    if pattern:  # it may match anywhere, unless it is anchored
        inner = regex(pattern[at_start : len(pattern) - at_end])
        parts.append(f"/{'' if at_start else '(?s:.*)'}(?:{inner}){'' if at_end else '(?s:.*)'}/")
    # llguidance cannot afford a negation beside an upper bound. There a first character stands for the whole end.
    if high is not None:
        return " & ".join([*parts, f"/[^{regex(re.escape(ends[0][0]))}]{{{low}}}(?s:.{{0,{high - low}}})/"])
    if kind not in _FORMATS and not (at_start and at_end):
        parts.append(_without([_regex(end, exact="\n") for end in ends]))
    return " & ".join([*parts, f"/(?s:.{{{low},}})/"] if low else parts)


# From a form's spelling to the grammar's terminals


def _cut_opening(form: ToolForm) -> tuple[str, str, str]:
    """All before a first call's arguments, in three parts. In free text, a call must follow the middle one."""
    opening = form.start + form.call.partition("$arguments")[0]
    if form.openers[-1] == "{":  # nothing marks the call, so it takes its name and the key of its arguments
        return form.start, opening.removeprefix(form.start).rstrip(), " "
    end = opening.index("{") + 1 if form.is_object else opening.index("$")
    start = max(opening.rfind(opener, 0, end) for opener in form.openers)
    return opening[:start], opening[start:end], " " * form.is_object + opening[end:]


def _entry(form: ToolForm) -> str:
    """A regex for the beginning of a call. Free text must not hold a relative's, which the reader would take."""
    _, trigger, head = _cut_opening(form)
    return _regex(trigger) + (r"\s*\w" if head.startswith("$name") else "")


def _value_end(form: ToolForm) -> str:
    return form.pair.partition("$value")[2].rstrip()


def _early_ends(form: ToolForm) -> list[str]:
    """Whatever the reader could take for the end of an unquoted value, or for the start of an enclosed one."""
    end = _value_end(form)
    if not end.startswith("\n"):
        return [end, *(form.verbatim or ())[:1]]
    opener = pieces(form.pair)[0]
    first, *later = pieces(form.call.partition("$arguments")[2])
    closed = [f"{end.lstrip()} {tag}" for tag in (opener, first, *later)]
    return [end, *closed, f"\n{opener}", *(f"\n{first} {tag}" for tag in (*later, *form.openers))]


def _without(regexes: list[str]) -> str:
    return f"/(?s:.*)/ & ~/(?s:.*)(?:{'|'.join(regexes)})(?s:.*)/" if regexes else "/(?s:.*)/"


def _terminal(pattern: str, name: str = "") -> str:
    return f" {name} ".join(f"/{_regex(part)}/" if part else "" for part in pattern.split("$name"))


def _regex(pattern: str, exact: str = "") -> str:
    """Whitespace in a pattern allows a little of any kind, unless it is `exact`."""

    def translate(match: re.Match[str]) -> str:
        text = match[0]
        if text.isspace():
            return r"\n" if text == exact else _SPACE
        return _TRANSLATED.get(text, "\\" + text)

    return re.sub(r'\s+|\$[a-z]+|\(\?|"parameters"|[][(){}|./]', translate, pattern)
