"""A JSON schema as people and libraries write it, rewritten into the part of JSON Schema that llguidance enforces.

Keywords that a grammar cannot enforce are left to validation.py, and every `$ref` is made to point into one flat
`$defs`. docs/CONSTRAINTS.md lists which are which.
"""

import re
from collections.abc import Mapping
from typing import Any

from dotspec.constraints.budget import ITEMS, NESTING, TEXT, Budget, Walk, run
from dotspec.constraints.patterns import loosened, measure_regex
from dotspec.constraints.schema_size import DEFS, measure_schema
from dotspec.errors import RequestError
from dotspec.schema_refs import References

_SUBSCHEMAS = {"items", "additionalItems", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_LOWER = {"minimum", "exclusiveMinimum"}
_UPPER = {"maximum", "exclusiveMaximum"}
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
    if part is None:
        _count(document, budget)
    references = References(document, pointers_only=part is not None)
    rewriter = _Rewriter(references, budget)
    schema = run(rewriter.rewrite(document if part is None else part, references.root))
    schema = (schema if isinstance(schema, dict) else {"allOf": [schema]}) | {"$defs": rewriter.definitions}
    measure_schema(schema, budget)
    options = document.get("x-guidance") if isinstance(document, Mapping) else None
    schema["x-guidance"] = options = _OPTIONS | (dict(options) if isinstance(options, Mapping) else {})
    for option in options.values():
        if isinstance(option, str):  # separators and whitespace are regexes
            measure_regex(option, budget)
    return schema


def _count(value: Any, budget: Budget, depth: int = 1) -> None:
    if isinstance(value, str):
        budget.spend(TEXT, len(value))
    elif isinstance(value, Mapping | list | tuple):
        NESTING.check(depth)
        budget.spend(ITEMS, len(value))
        for item in value.values() if isinstance(value, Mapping) else value:
            _count(item, budget, depth + 1)


class _Rewriter:
    def __init__(self, references: References, budget: Budget) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # the name of the definition for each target of a $ref, by its id
        self._references = references
        self._budget = budget

    def rewrite(self, node: Any, scope: Any) -> Walk[Any]:
        """`scope` resolves the node's own references. A value of the wrong type is kept, for llguidance to name."""
        if not isinstance(node, Mapping):
            return node
        if node.get("not") in ({}, True):  # zod's way to say "never"
            return False
        self._budget.spend(ITEMS)

        def rewritten(subschema: Any) -> Walk[Any]:
            return self.rewrite(subschema, self._references.inside(subschema, scope))

        schema: dict[str, Any] = {}
        for key, value in node.items():
            if key == "$ref":
                schema[key] = yield from self._reference(value, scope)
            elif key in _SUBSCHEMAS and isinstance(value, list | tuple):
                schema[key] = []
                for item in value:
                    schema[key].append((yield rewritten(item)))
            elif key in _SUBSCHEMAS or key == "propertyNames":
                schema[key] = yield rewritten(value)
            elif key in ("properties", "patternProperties") and isinstance(value, Mapping):
                schema[key] = {}
                for name, item in value.items():
                    name = name if key == "properties" else _pattern(name, self._budget)
                    schema[key][name] = yield rewritten(item)
            elif key == "pattern":
                schema[key] = _pattern(value, self._budget)
            elif key in _VALUES or key in ("properties", "patternProperties"):
                schema[key] = list(value) if isinstance(value, tuple) else value
        self._name_properties(schema)
        _fit_numbers(schema)
        return schema

    def _reference(self, reference: Any, scope: Any) -> Walk[str]:
        target = self._references.find(reference, scope)
        key = id(target.contents)
        if key not in self._names:
            self._names[key] = name = str(len(self._names))
            self.definitions[name] = yield self.rewrite(target.contents, target.resolver)
        return DEFS + self._names[key]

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
