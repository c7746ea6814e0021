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
from dataclasses import dataclass
from functools import partial
from typing import Any

from dotspec.chat import tools as forms
from dotspec.chat.calls import CallRules
from dotspec.chat.schemas import Schema, argument_types
from dotspec.chat.values import GEMMA_QUOTE, dump
from dotspec.constraints.budget import LimitError
from dotspec.constraints.grammars import embedded, import_llguidance, new_matcher
from dotspec.constraints.schema_size import DEFS
from dotspec.errors import RequestError

_ANY_ARGUMENTS: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"additionalProperties": False}
_COMMA = 'comma::_ : "" %if is_zeros(_)\n  | "," %if not(is_zeros(_))'  # before each of Gemma's pairs but the first
_DEEPEST = 16  # levels of Gemma's syntax; below them a value is JSON
_KEY = r"[^\s<>:=,{}\"']+"  # that every reader takes bare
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


@dataclass(frozen=True)
class _Pairs:
    """A form's own syntax for arguments."""

    key: str  # a pattern around NAME
    end: str  # of a value
    early_end: str  # a pattern for all that its reader would take for the end of a string


@dataclass(frozen=True)
class _Spelling:
    """Patterns, in which a space allows a little whitespace: lead, trigger, head, arguments, tail, closing."""

    trigger: str  # in free text, a call must follow this
    head: str
    tail: str = ""
    pairs: _Pairs | None = None
    lead: str = ""
    between: str | None = None  # calls that share a trigger
    closing: str = ""
    barred: str = ""  # from free text: other ways into a call that the reader would forgive


_XML = _Pairs(
    r" <parameter=NAME>\n",
    "\n</parameter>",
    r"\n</parameter>|\n<parameter=|\n</function>\s*</?tool_call>|</parameter>\s*(<parameter=|</function>|</tool_call>)",
)
_GLM = _Pairs(" <arg_key>NAME</arg_key> <arg_value>", "</arg_value>", "</arg_value>")
_GEMMA = _Pairs("NAME:", GEMMA_QUOTE, re.escape(GEMMA_QUOTE))
_JSON_HEAD = ' "name": "NAME", "arguments": '
_ID = "[A-Za-z0-9]{9}"
_DEEPSEEK: dict[str, Any] = {
    "lead": forms.CALLS_BEGIN, "trigger": forms.CALL_BEGIN, "between": f" {forms.CALL_BEGIN}",
    "closing": forms.CALLS_END,
}  # fmt: skip
_SPELLINGS = {
    forms.QWEN_JSON: _Spelling(r"<tool_call> \{", _JSON_HEAD, r" \} </tool_call>", barred=r"<tool_call>\s*[<\[`]"),
    forms.QWEN_XML: _Spelling(
        "<function=", "NAME>", " </function> </tool_call>", _XML, "<tool_call> ", barred=r"<tool_call>\s*[{\[`]"
    ),
    forms.GLM: _Spelling("<tool_call>", " NAME", " </tool_call>", _GLM),
    forms.GEMMA: _Spelling(r"<\|tool_call>", "call:NAME", r"<tool_call\|>", _GEMMA),
    forms.LLAMA: _Spelling(r'\{ ("type": "function", )?"name": "NAME", "(parameters|arguments)":', " ", r" \}"),
    forms.MISTRAL: _Spelling(r"\[TOOL_CALLS\]", rf"NAME(\[CALL_ID\]{_ID})?\[ARGS\]"),
    forms.MISTRAL_LIST: _Spelling(
        r"\[TOOL_CALLS\] \[",
        rf" \{{{_JSON_HEAD}",
        rf'(, "id": "{_ID}")? \}}',
        between=",",
        closing=r" \]",
        barred=r"\[TOOL_CALLS\]\s*[^\s\[]",
    ),
    forms.DEEPSEEK: _Spelling(head=f"NAME{forms.SEPARATOR}", tail=forms.CALL_END, **_DEEPSEEK),
    forms.DEEPSEEK_FENCED: _Spelling(
        head=rf"function{forms.SEPARATOR}NAME\n```json\n", tail=f" ```{forms.CALL_END}", **_DEEPSEEK
    ),
}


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


def _schema(function: Mapping[str, Any], required: bool) -> Schema:
    """What can be enforced of a tool's parameters, if they are to be held."""
    try:
        if required or function.get("strict") is True:
            return embedded(function.get("parameters") or _NO_ARGUMENTS) | {"type": "object"}
    except RequestError as error:
        if required and isinstance(error, LimitError):
            raise
    return embedded(_ANY_ARGUMENTS)


class _TooRich(Exception):
    """A schema says more than a form's own syntax can spell."""


class _Grammar:
    """`tools` has each tool's schema, and whether to try the form's own syntax. Methods return Lark expressions."""

    def __init__(self, rules: CallRules, tools: Mapping[str, tuple[Schema, bool]], among_text: bool) -> None:
        self._spelling = spelling = _SPELLINGS[rules.form]
        self._lines = [_COMMA] if spelling.pairs is _GEMMA else []
        self._names: dict[object, str] = {}
        self._depth = 0
        triggered: dict[str, list[str]] = {}
        for name, (schema, native) in tools.items():
            arguments = self._arguments(schema, native)
            call = self._rule(f"{self._token(spelling.head, dump(name))} {arguments} {self._token(spelling.tail)}")
            triggered.setdefault(_terminal(spelling.trigger, dump(name)), []).append(call)
        groups = []
        for trigger, calls in triggered.items():
            call = self._rule(" | ".join(calls))
            more = f"({self._token(spelling.between)} {call})*" if spelling.between and rules.parallel else ""
            if among_text:
                opening = self._rule(f"TEXT {trigger}", "[lazy]")
            else:
                opening = self._lexeme(f"{_terminal(spelling.lead)} {trigger}")
            groups.append(f"{opening} {call} {more} {self._token(spelling.closing)}")
        group = self._rule(" | ".join(groups))
        if among_text:
            start = f"{group}* TEXT"
            self._lines.append(f"TEXT: {_without(spelling.barred) if spelling.barred else '/(?s:.*)/'}")
        else:
            start = f"({group} {self._token(' ')}){'+' if rules.parallel and not spelling.between else ''}"
        # Left to itself, llguidance would allow only one way to cut fixed text into tokens.
        self.text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def _arguments(self, schema: Schema, native: bool) -> str:
        self._root, pairs = schema, self._spelling.pairs
        if pairs and native:
            with suppress(_TooRich):
                return self._pairs(pairs, _keywords(schema))
        return f"{self._token(' ') if pairs else ''} {self._rule('%json ' + json.dumps(schema))}"

    def _pairs(self, pairs: _Pairs, schema: Schema) -> str:
        """A rule's parameter has a bit for each key that has come, and one for all keys that the schema leaves open."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            schema.keys() - {"type", "properties", "required", "additionalProperties"}
            or not (isinstance(properties, Mapping) and isinstance(required, list) and len(properties) < 64)
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(re.fullmatch(_KEY, key) for key in properties)
        ):
            raise _TooRich
        keys = sorted(properties, key=lambda key: key not in required)
        members = [(dump(key), self._value(pairs, properties[key], key)) for key in keys]
        if (others := schema.get("additionalProperties", not properties)) is not False:
            unnamed = f"(/{_KEY}/ & ~({' | '.join(map(dump, keys))}))" if keys else f"/{_KEY}/"
            members.append((unnamed, self._value(pairs, others, "")))
        name, comma = f"pairs_{len(self._lines)}", "comma::_" if pairs is _GEMMA else ""
        self._lines.append("")  # keeps the name
        options = ['""' + (f" %if is_ones([0:{len(set(required))}])" if required else "")]
        for bit, (key, value) in enumerate(members):
            once = f" %if bit_clear({bit})" if bit < len(keys) else ""
            options.append(f"{comma} {self._token(pairs.key, key)} {value} {name}::set_bit({bit}){once}")
        self._lines.append(f"{name}::_ : " + "\n  | ".join(options))
        body = f"{name}::0x0" if members else '""'
        return self._rule(f'"{{" {body} "}}"' if comma else body)

    def _value(self, pairs: _Pairs, schema: Any, key: str) -> str:
        if pairs is _GEMMA:
            return self._quoted(schema)
        end, options = self._lexeme(dump(pairs.end)), []
        branches, types = self._branches(schema), argument_types(self._root, key)
        if types and str not in types:
            options.append(f"{self._json(schema)} {end}")
        elif len(branches) > 1 and any(len(branch) > 1 and branch.get("type") != "string" for branch in branches):
            raise _TooRich  # a string could read as a number that the schema forbids
        for branch in branches:
            if words := _python_words(branch):
                options.append(self._lexeme(f"{words} {end}"))
            if not types or str in types:
                options.append(self._unquoted(pairs, branch, end))
        return self._rule(" | ".join(options))

    def _unquoted(self, pairs: _Pairs, branch: Schema, end: str) -> str:
        if (choices := _choices(branch)) is not None:
            return self._lexeme(f"({' | '.join(dump(c if isinstance(c, str) else dump(c)) for c in choices)}) {end}")
        if branch.get("type", "string") == "string":
            return self._rule(f"({_string(branch, pairs)}) {end}", "[lazy]")
        return f"{self._json(branch)} {end}"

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
        quote, kind = dump(GEMMA_QUOTE), branch.get("type")
        try:
            if (choices := _choices(branch)) is not None:
                texts = [GEMMA_QUOTE + c + GEMMA_QUOTE if isinstance(c, str) else dump(c) for c in choices]
                return self._lexeme(" | ".join(map(dump, texts)))
            if not branch:
                kinds = ["string", "number", "boolean", "null", "array", "object"]
                return self._quoted({"type": kinds})
            if kind == "string":
                return self._rule(f"{quote} ({_string(branch, _GEMMA)}) {quote}", "[lazy]")
            if kind == "object":
                return self._pairs(_GEMMA, branch)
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


def _string(schema: Schema, pairs: _Pairs) -> str:
    """A string without its quotes, for a lexeme that stops at the first `pairs.end`."""
    low, high, kind = schema.get("minLength", 0), schema.get("maxLength"), schema.get("format", "")
    pattern = schema.get("pattern", "")
    plain = type(low) is int and type(high) in (int, type(None)) and isinstance(pattern, str) and isinstance(kind, str)
    if not plain or kind in _OTHER_FORMATS or schema.keys() - {"type", "minLength", "maxLength", "pattern", "format"}:
        raise _TooRich
    regex = partial(import_llguidance().regex_to_lark, use_ascii="dw")
    parts = [f"/{regex(_FORMATS[kind])}/"] if kind in _FORMATS else []
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    if pattern:  # it may match anywhere, unless it is anchored
        inner = regex(pattern[starts : len(pattern) - ends])
        parts.append(f"/{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}/")
    # llguidance cannot afford a negation beside an upper bound. There a first character stands for the whole end.
    if high is not None:
        return " & ".join([*parts, f"/[^{regex(pairs.end[0])}]{{{low}}}(?s:.{{0,{high - low}}})/"])
    if kind not in _FORMATS and not (starts and ends):
        parts.append(_without(pairs.early_end))
    return " & ".join([*parts, f"/(?s:.{{{low},}})/"] if low else parts)


def _without(pattern: str) -> str:
    return f"/(?s:.*)/ & ~{_terminal(f'(?s:.*)(?:{pattern})(?s:.*)')}"


def _terminal(pattern: str, name: str = "") -> str:
    parts = [part.replace("/", r"\/").replace(" ", r"[ \t\n]{0,4}") for part in pattern.split("NAME")]
    return f" {name} ".join(f"/{part}/" if part else "" for part in parts)
