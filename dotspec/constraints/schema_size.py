"""How large a schema grows inside llguidance.

A `$ref` that stands alone stays a reference. Beside other keywords, or in an `allOf`, its target is copied and merged
with them, and merging with an `anyOf` makes a copy for each option. So twenty small definitions can become a million.
This module does the same merges on outlines, which share their parts and only add up the sizes.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from dotspec.constraints.budget import COPIES, FIXED_TEXT, MERGES, NESTING, PATTERN_SIZE, SCHEMA_SIZE, Budget, Walk, run
from dotspec.constraints.patterns import measure_regex

DEFS = "#/$defs/"
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const", "$defs"}
_OTHERS = ("additionalProperties",)
_ITEMS = ("items",)  # keys of parts; a property's key is its name


@dataclass
class _Outline:
    """A reference, a choice, or one type with its parts."""

    size: int = 1
    target: str | None = None
    options: list["_Outline"] | None = None
    parts: dict[Any, "_Outline"] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    own: int = 1  # the size without the parts
    counted: bool = False  # it has minProperties or maxProperties


_ANY = _Outline()
_VALUE = _Outline()


def measure_schema(schema: dict[str, Any], budget: Budget) -> None:
    """For a schema whose references all point into its `$defs`."""
    sizer = _Sizer(schema["$defs"], budget)
    budget.spend(SCHEMA_SIZE, run(sizer.outline(schema)).size)
    budget.spend(SCHEMA_SIZE, sum(outline.size for name, outline in sizer.outlines.items() if name not in sizer.merged))


class _Sizer:
    def __init__(self, definitions: dict[str, Any], budget: Budget) -> None:
        self.outlines: dict[str, _Outline] = {}
        self.merged: set[str] = set()  # these definitions are counted where they were copied to
        self._definitions = definitions
        self._budget = budget

    def outline(self, schema: Any) -> Walk[_Outline]:
        if not isinstance(schema, dict):
            return _VALUE if schema is False else _ANY
        found = [(yield from self._plain(schema))] if schema.keys() - _APPLICATORS else []
        if "$ref" in schema:
            name = schema["$ref"].removeprefix(DEFS)
            if name not in self.outlines:
                self.outlines[name] = _ANY  # while it is being read
                self.outlines[name] = yield self.outline(self._definitions[name])
            found.append(_Outline(target=name))
        if "const" in schema:
            found.append(_constant(schema["const"]))
        if "enum" in schema:
            found.append(_choice([_constant(value) for value in _listed(schema["enum"])]))
        for key in ("allOf", "anyOf", "oneOf"):
            outlines = []
            for item in _listed(schema.get(key)):
                outlines.append((yield self.outline(item)))
            found += [_choice(outlines)] if outlines and key != "allOf" else outlines
        return reduce(self._merged, found, _ANY)

    def _plain(self, schema: dict[str, Any]) -> Walk[_Outline]:
        required = frozenset(name for name in _listed(schema.get("required")) if isinstance(name, str))
        patterns = _named(schema.get("patternProperties"))
        children = _named(schema.get("properties")) | {("pattern", key): value for key, value in patterns.items()}
        for key in ("additionalProperties", "items", "additionalItems", "prefixItems"):
            if isinstance(value := schema.get(key), list):
                children |= {("item", i): item for i, item in enumerate(value)}
            elif value is not None:
                children[_OTHERS if key == "additionalProperties" else _ITEMS] = value
        parts = {}
        for place, child in children.items():
            parts[place] = yield self.outline(child)
        own = 1
        for pattern in (schema.get("pattern"), *patterns):
            if isinstance(pattern, str):
                before = self._budget.spent[PATTERN_SIZE]
                measure_regex(pattern, self._budget, ascii_words=True)
                own += (self._budget.spent[PATTERN_SIZE] - before) // 16  # each copy is compiled anew
        return _typed(parts, required, own, "minProperties" in schema)

    def _merged(self, a: _Outline, b: _Outline, depth: int = 0) -> _Outline:
        if a is _ANY or b is _ANY:
            return b if a is _ANY else a
        NESTING.check(depth)
        self._budget.spend(MERGES)
        for one, other in ((a, b), (b, a)):
            if one.target is not None:
                self.merged.add(one.target)
                return self._merged(self._copy(self.outlines[one.target]), other, depth + 1)
        for one, other in ((a, b), (b, a)):
            if one.options is not None:
                return _choice([self._merged(option, self._copy(other), depth + 1) for option in one.options])
        parts = {key: self._merged(self._part(a, key), self._part(b, key), depth + 1) for key in a.parts | b.parts}
        self._budget.spend(COPIES, 5 * len(parts))
        return _typed(parts, a.required | b.required, a.own + b.own - 1, a.counted or b.counted)

    def _part(self, outline: _Outline, key: Any) -> _Outline:
        if key in outline.parts:
            return outline.parts[key]
        rest = _ITEMS if isinstance(key, tuple) and key[0] in ("item", "items") else _OTHERS
        return self._copy(outline.parts[rest]) if rest in outline.parts else _ANY

    def _copy(self, outline: _Outline) -> _Outline:
        self._budget.spend(COPIES, outline.size)
        return outline


def _choice(options: list[_Outline]) -> _Outline:
    size = sum(option.size for option in options)
    SCHEMA_SIZE.check(size)
    return _Outline(size, options=options)


def _typed(parts: dict[Any, _Outline], required: frozenset[str], own: int, counted: bool) -> _Outline:
    """The time to compile an object grows with the square of its properties, most of all with optional ones."""
    if not parts and not required:
        return _VALUE if own == 1 and not counted else _Outline(own, own=own, counted=counted)
    names = {key for key in parts if isinstance(key, str)} | required
    optional = len(names) - len(required)
    patterns = sum(isinstance(key, tuple) and key[0] == "pattern" for key in parts)
    size = own + sum(part.size for part in parts.values()) + sum(map(len, names)) // 64
    if names:
        size += (8 if parts.get(_OTHERS) is _VALUE else 20) + len(names) * (len(names) + 50 * optional) // 1500
    size += (patterns**2 + patterns * len(names)) // 4 + counted * 2 * optional * len(names)
    SCHEMA_SIZE.check(size)
    return _Outline(size, parts=parts, required=required, own=own, counted=counted)


def _constant(value: Any) -> _Outline:
    if isinstance(value, dict):
        return _typed({key: _constant(item) for key, item in value.items()}, frozenset(value), 1, False)
    if isinstance(value, list):
        return _typed({("item", i): _constant(item) for i, item in enumerate(value)}, frozenset(), 1, False)
    length = len(value) if isinstance(value, str) else 0
    FIXED_TEXT.check(length)
    return _typed({}, frozenset(), 1 + length // 8, False)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _named(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
