"""A JSON schema as people and libraries write it, rewritten into the part of JSON Schema that llguidance enforces.

Keywords that a grammar cannot enforce are left out, and every `$ref` is made to point into one flat `$defs`.
docs/CONSTRAINTS.md lists what is enforced.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urljoin

from dotspec.constraints.budget import ITEMS, NESTING, TEXT, Budget, Walk, run
from dotspec.constraints.patterns import loosened, measure_regex
from dotspec.constraints.schema_size import DEFS, measure_schema
from dotspec.errors import RequestError

_SUBSCHEMAS = {"items", "additionalItems", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_LOWER, _UPPER = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_VALUES = {"type", "const", "enum", "required", "format", "multipleOf"} | _LOWER | _UPPER | _COUNTS
_LARGEST = 2**63 - 1024  # llguidance reads a bound as a float, and then as a 64-bit integer
_OPTIONS = {
    "lenient": True,  # unknown formats are plain strings, and a oneOf whose options may overlap is an anyOf
    "json_allow_general_unicode_escapes": True,
}


def unwrapped(source: Any) -> Any:
    """The schema of a pydantic class or of one of OpenAI's wrappers, which as a schema would allow any JSON."""
    if isinstance(source, type) and hasattr(source, "model_json_schema"):
        try:
            return source.model_json_schema()
        except (TypeError, RuntimeError) as error:  # the bases of pydantic's errors
            raise RequestError(str(error)) from None
    match source:
        case {"type": "json_schema", "json_schema": Mapping() as inner}:
            return unwrapped(inner)
        case {"schema": Mapping() as schema, **rest} if rest.pop("type", "json_schema") == "json_schema":
            return schema if rest.keys() <= {"name", "description", "strict"} else source
    return source


def prepared(document: Any, budget: Budget, part: Any = None) -> dict[str, Any]:
    """The document, or a subschema of it, as a schema that stands alone, with llguidance's options."""
    reader = _Reader(document, budget)
    if part is None:
        reader.index()
    schema = run(reader.rewrite(document if part is None else part, ""))
    schema = (schema if isinstance(schema, dict) else {"allOf": [schema]}) | {"$defs": reader.definitions}
    measure_schema(schema, budget)
    options = document.get("x-guidance") if isinstance(document, Mapping) else None
    schema["x-guidance"] = options = _OPTIONS | (dict(options) if isinstance(options, Mapping) else {})
    for option in options.values():
        if isinstance(option, str):  # separators and whitespace are regexes
            measure_regex(option, budget)
    return schema


class _Reader:
    def __init__(self, document: Any, budget: Budget) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[tuple[int, str], str] = {}  # each target of a $ref, with its base, has one definition
        self._budget = budget
        old = isinstance(document, Mapping) and "draft-04" in str(document.get("$schema"))
        self._id = "id" if old else "$id"
        self._root, self._indexed = self._base(document, ""), False
        self._places = {self._root: (document, "")}  # by URI: a schema, and the base around it

    def index(self) -> None:
        """Count the whole document, and find what `$id` and `$anchor` name. Most parts can do without."""
        if not self._indexed:
            self._indexed = True
            self._index(self._places[self._root][0], "", 1)

    def _index(self, value: Any, outer: str, depth: int) -> None:
        if isinstance(value, str):
            self._budget.spend(TEXT, len(value))
        if not isinstance(value, (Mapping, list, tuple)):
            return
        NESTING.check(depth)
        self._budget.spend(ITEMS, len(value))
        base = self._base(value, outer)
        if isinstance(value, Mapping):
            self._places.setdefault(base, (value, outer))
            for anchor in (value.get("$anchor"), value.get("$dynamicAnchor"), value.get(self._id)):
                if isinstance(anchor, str):
                    self._places.setdefault(f"{base}#{anchor.removeprefix('#')}", (value, outer))
            value = value.values()
        for item in value:
            self._index(item, base, depth + 1)

    def _base(self, node: Any, outer: str) -> str:
        own = node.get(self._id) if isinstance(node, Mapping) else None
        return self._uri(outer, own.partition("#")[0]) if isinstance(own, str) else outer

    def _uri(self, base: str, reference: str) -> str:
        self._budget.spend(TEXT, len(base))
        return urljoin(base, reference) if reference else base

    def rewrite(self, node: Any, outer: str) -> Walk[Any]:
        """A value of the wrong type is passed on, for llguidance to name."""
        if not isinstance(node, Mapping):
            return node
        if node.get("not") in ({}, True):  # zod's way to say "never"
            return False
        self._budget.spend(ITEMS)
        base = self._base(node, outer) or self._root
        schema: dict[str, Any] = {}
        for key, value in node.items():
            if key == "$ref":
                schema[key] = yield from self._reference(value, base)
            elif key in _SUBSCHEMAS and isinstance(value, (list, tuple)):
                schema[key] = []
                for item in value:
                    schema[key].append((yield self.rewrite(item, base)))
            elif key in _SUBSCHEMAS or key == "propertyNames":
                schema[key] = yield self.rewrite(value, base)
            elif key in ("properties", "patternProperties") and isinstance(value, Mapping):
                schema[key] = {}
                for name, item in value.items():
                    schema[key][name if key == "properties" else _pattern(name, self._budget)] = yield self.rewrite(
                        item, base
                    )
            elif key == "pattern":
                schema[key] = _pattern(value, self._budget)
            elif key in _VALUES or key in ("properties", "patternProperties"):
                schema[key] = list(value) if isinstance(value, tuple) else value
        self._name_properties(schema)
        _fit_numbers(schema)
        return schema

    def _reference(self, reference: Any, base: str) -> Walk[str]:
        target, outer = self._find(reference, base)
        key = id(target), outer
        if key not in self._names:
            self._names[key] = name = str(len(self._names))
            self.definitions[name] = yield self.rewrite(target, outer)
        return DEFS + self._names[key]

    def _find(self, reference: Any, base: str) -> tuple[Any, str]:
        try:
            address, _, fragment = reference.partition("#")
            uri, fragment = self._uri(base, address), unquote(fragment)
            anchored = fragment and not fragment.startswith("/")
            if anchored or uri not in self._places:
                self.index()
            if anchored:
                return self._places[f"{uri}#{fragment}"]
            node, outer = self._places[uri]
            for step in fragment.split("/")[1:]:
                step, outer = step.replace("~1", "/").replace("~0", "~"), self._base(node, outer)
                node = node[int(step) if isinstance(node, (list, tuple)) and step.isdecimal() else step]
        except (AttributeError, LookupError, TypeError):
            raise RequestError(f"the $ref {reference!r:.100} points to nothing in the schema.") from None
        return node, outer

    def _name_properties(self, schema: dict[str, Any]) -> None:
        """Say a dictionary's `propertyNames` with `patternProperties`, if they are a pattern or a list."""
        names = schema.pop("propertyNames", None)
        if not isinstance(names, dict) or schema.get("properties") or schema.get("patternProperties"):
            return
        if "$ref" in names:
            names = self.definitions.get(names["$ref"].removeprefix(DEFS))
        match names:
            case {"enum": [*words]} if words:
                self._budget.spend(ITEMS, len(words))
                pattern = "^(?:" + "|".join(re.escape(str(word)) for word in words) + ")$"
                self._budget.spend(TEXT, len(pattern))
            case {"pattern": str(pattern)}:
                pass
            case _:
                return
        schema["patternProperties"] = {pattern: schema.pop("additionalProperties", True)}
        schema["additionalProperties"] = False


def _pattern(regex: Any, budget: Budget) -> Any:
    return loosened(regex, budget) if isinstance(regex, str) else regex


def _fit_numbers(schema: dict[str, Any]) -> None:
    """Libraries write the largest value of a type to mean "no bound", and llguidance cannot take those."""
    types = schema.get("type")
    whole = types == "integer" or (isinstance(types, list) and "integer" in types and "number" not in types)
    for key, value in list(schema.items()):
        if not isinstance(value, (int, float)):
            continue
        if (key in _LOWER and value < -_LARGEST) or (key in _UPPER and value > _LARGEST):
            if whole:
                schema[key] = _LARGEST if value > 0 else -_LARGEST
            else:
                del schema[key]
        elif key in _COUNTS and key.startswith("max") and value >= 2**31:
            del schema[key]
        elif key in _COUNTS and isinstance(value, float) and value.is_integer():
            schema[key] = int(value)
