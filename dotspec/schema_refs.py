"""What a `$ref` in a JSON schema points to. Nothing outside the schema is ever fetched or opened.

Real schemas mix the drafts, whatever their `$schema` says: `definitions` beside `$defs`, a list under `items`, an
anchor written as an `$id`. So `referencing` is given a specification that knows the keywords of them all.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urljoin

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DynamicAnchor

from dotspec.errors import RequestError

_DEFAULT_BASE = "https://schema.invalid/"  # what a relative `$id` is joined to
_MAX_URI_TEXT = 8_000_000  # characters in all the URIs of a schema, written out
_BY_NAME = {"$defs", "definitions", "properties", "patternProperties", "dependentSchemas", "dependencies"}
_IN_PLACE = {
    "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema",
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains",
    "additionalProperties", "unevaluatedProperties", "propertyNames",
}  # fmt: skip


class References:
    """One schema's identifiers and anchors. With `pointers_only` they are not looked for, which saves a pass."""

    def __init__(self, document: Any, pointers_only: bool = False) -> None:
        is_draft4 = isinstance(document, Mapping) and "draft-04" in str(document.get("$schema"))
        self._specification = _specification("id" if is_draft4 else "$id")
        root = self._specification.create_resource(document)
        self.uri = urljoin(_DEFAULT_BASE, root.id() or "")
        self.registry: Registry[Any] = Registry().with_resource(self.uri, root)
        if not pointers_only:
            if _uri_text(document, len(_DEFAULT_BASE)) > _MAX_URI_TEXT:
                raise RequestError(f"its URIs are past the limit of {_MAX_URI_TEXT:,} characters.")
            try:
                self.registry = Registry().with_resource(_DEFAULT_BASE, root).crawl()
            except (AttributeError, TypeError) as error:  # in a subschema that names its own draft
                raise RequestError(f"a subschema is malformed: {error}") from None
        self.root = self.registry.resolver(self.uri)

    def inside(self, subschema: Any, scope: Any) -> Any:
        """The scope of a subschema's own references, which its `$id` may change."""
        return scope.in_subresource(self._specification.create_resource(subschema))

    def find(self, reference: Any, scope: Any = None) -> Any:
        """The target as `contents`, and its scope as `resolver`."""
        try:
            return (scope or self.root).lookup(reference)
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError):
            raise RequestError(f"the $ref {reference!r:.100} points to nothing in the schema.") from None


def _specification(id_keyword: str) -> Specification[Any]:
    def id_of(schema: Any) -> str | None:
        return _text(schema, id_keyword).partition("#")[0] or None

    def anchors_in(specification: Specification[Any], schema: Any) -> Iterator[Any]:
        resource = specification.create_resource(schema)
        for name in filter(None, [_text(schema, "$anchor"), _text(schema, id_keyword).partition("#")[2]]):
            yield Anchor(name, resource)
        if name := _text(schema, "$dynamicAnchor"):
            yield DynamicAnchor(name, resource)

    return Specification(
        name="any draft",
        id_of=id_of,
        subresources_of=_subschemas,
        anchors_in=anchors_in,
        maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
    )


def _subschemas(schema: Any) -> Iterator[Any]:
    for key, value in schema.items() if isinstance(schema, Mapping) else ():
        if key in _BY_NAME and isinstance(value, Mapping):
            yield from value.values()
        elif key in _IN_PLACE:
            yield from value if isinstance(value, list | tuple) else [value]


def _uri_text(schema: Any, base_length: int) -> int:
    """Each relative URI is joined to a copy of its base, so a long `$id` above many others could fill the memory."""
    own_length = len(_text(schema, "$id") + _text(schema, "id"))
    length = base_length + own_length
    total = length if own_length or _text(schema, "$ref") else 0
    return total + sum(_uri_text(subschema, length) for subschema in _subschemas(schema))


def _text(schema: Any, key: str) -> str:
    value = schema.get(key) if isinstance(schema, Mapping) else None
    return value if isinstance(value, str) else ""
