"""A typed Python function as a tool's definition."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from dotspec.errors import RequestError


def as_tools(tools: Any) -> Any:
    """Anything but a function is left for the chat layer to check."""
    if not isinstance(tools, list | tuple):
        return tools
    return [_definition(tool) if callable(tool) else tool for tool in tools]


def _definition(function: Any) -> dict[str, Any]:
    import docstring_parser  # these two take 0.1 s to import
    import pydantic

    named = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__name__", "")
    if not name.isidentifier():
        raise RequestError(f"The tool {function!r} has no name. Define it with `def`.")
    try:
        schema = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise RequestError(f"The parameters of the tool {name} have no JSON schema: {error.message}") from None
    if schema.get("type") != "object":
        raise RequestError(f"The tool {name} must take its arguments by name, so without `/` or `*args`.")

    docstring = docstring_parser.parse(inspect.getdoc(named) or "")
    described = {parameter.arg_name: parameter.description for parameter in docstring.params}
    for key, parameter in schema.get("properties", {}).items():
        parameter.pop("title", None)  # it only repeats the name
        if described.get(key):
            parameter.setdefault("description", described[key])
    description = (docstring.description or "").strip()
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
