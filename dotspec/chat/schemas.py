"""The types that a tool's schema gives an argument.

Some call forms quote nothing, so only the schema can tell the number 7 from the string "7".
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any

from dotspec.chat.scanner import read_whole
from dotspec.chat.values import dump, load, read_value
from dotspec.errors import RequestError
from dotspec.schema_refs import References

Schema = Mapping[str, Any]
Types = frozenset[type]  # empty where the schema does not say

_DEEPEST = 32  # references and combinations that are followed
_JSON_TYPES: dict[str, list[type]] = {
    "string": [str], "integer": [int], "number": [int, float], "boolean": [bool], "array": [list], "object": [dict],
    "null": [type(None)],
}  # fmt: skip


def typed(text: str, types: Types) -> str:
    """An unquoted argument as JSON. It is a string unless it spells something else that the schema may mean."""
    with suppress(ValueError, RecursionError):
        value = load(text)
        if str not in types or (type(value) in types and not isinstance(value, str)):
            return dump(value)
    if types & {list, dict} and text.lstrip().startswith(("[", "(", "{")) and str not in types:
        parts: list[str] = []
        with suppress(ValueError):
            read_whole(text, lambda scanner: read_value(scanner, parts.append))
            return "".join(parts)
    return dump(text)


def argument_types(parameters: Schema, key: str) -> Types:
    value_types = _TypeSearch(parameters, _stated_types)

    def stated(schema: Schema) -> Types:
        if key in _mapping(schema, "properties"):
            return value_types(schema["properties"][key])
        # A pattern is the caller's, and could take any time to match, so each one is taken to apply.
        others = [*_mapping(schema, "patternProperties").values(), schema.get("additionalProperties")]
        return frozenset().union(*map(value_types, others))

    return _TypeSearch(parameters, stated)(parameters)


class _TypeSearch:
    """Combines what `stated` finds in a schema and behind its `$ref`, `allOf`, `anyOf` and `oneOf`."""

    def __init__(self, root: Schema, stated: Callable[[Schema], Types]) -> None:
        self._root = root
        self._stated = stated
        self._found: dict[int, Types] = {}

    def __call__(self, schema: Any, depth: int = 0) -> Types:
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return frozenset()
        if id(schema) not in self._found:
            self._found[id(schema)] = frozenset()  # what a cycle finds
            every = [self._target(schema), *_list(schema, "allOf")]
            some = (self(part, depth + 1) for part in _list(schema, "anyOf") + _list(schema, "oneOf"))
            found = [self._stated(schema), frozenset().union(*some), *(self(part, depth + 1) for part in every)]
            nullable = {type(None)} if schema.get("nullable") is True else set()
            self._found[id(schema)] = reduce(_both, found) | nullable
        return self._found[id(schema)]

    def _target(self, schema: Schema) -> Any:
        with suppress(RequestError):
            return self._references.find(schema["$ref"]).contents if "$ref" in schema and self._references else None
        return None

    @cached_property
    def _references(self) -> References | None:
        with suppress(RequestError):
            return References(self._root)
        return None


def _stated_types(schema: Schema) -> Types:
    named = frozenset(kind for name, kinds in _JSON_TYPES.items() if name in _list(schema, "type") for kind in kinds)
    return _both(named, frozenset(map(type, _list(schema, "enum") + ([schema["const"]] if "const" in schema else []))))


def _both(a: Types, b: Types) -> Types:
    return a & b or a or b


def _list(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    return list(value) if isinstance(value, list | tuple) else [value]


def _mapping(schema: Schema, key: str) -> Schema:
    value = schema.get(key)
    return value if isinstance(value, Mapping) else {}
