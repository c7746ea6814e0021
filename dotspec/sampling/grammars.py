"""A JSON schema, a regex or a grammar, in the form that llguidance matches."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from dotspec.errors import RequestError

_JSON_WHITESPACE = r" |\n[ \t]{0,24}"  # between two JSON tokens: a space, or a new line with its indent


def new_matcher(tokens: Any, name: str, source: Any) -> Any:
    """llguidance's matcher for the option's value, over its tokenizer `tokens`."""
    matcher = import_llguidance().LLMatcher(tokens, compile_grammar(name, source), log_level=0)
    check(matcher, name)
    return matcher


def check(matcher: Any, name: str) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("<state>")[0].strip()
        raise RequestError(f"The {name} cannot be used: {reason}")


def embedded(schema: Mapping[str, Any], part: Any = None) -> dict[str, Any]:
    """A schema, or a part of it, that means the same inside a larger schema or after Lark's `%json`."""
    if part is not None:
        schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema} | {"allOf": [part]}
    return {**schema, "$id": f"urn:uuid:{uuid.uuid4()}", "x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}}


def compile_grammar(name: str, source: Any) -> str:
    """The option's value in llguidance's grammar format."""
    llguidance = import_llguidance()
    if not isinstance(source, (str, Mapping) if name == "json_schema" else str):
        raise RequestError(f"{name} cannot be of type {type(source).__name__}.")
    try:
        if name == "json_schema":
            schema = json.loads(source) if isinstance(source, str) else dict(source)
            options = {"whitespace_pattern": _JSON_WHITESPACE}
            return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema, allow_nan=False), overrides=options)
        return llguidance.grammar_from("regex" if name == "regex" else "gbnf", source)  # "gbnf" also takes Lark
    except Exception as error:  # the GBNF reader raises plain Exception
        raise RequestError(f"The {name} cannot be used: {error}") from None


def import_llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise RequestError("Constrained output needs the constrain extra: pip install 'dotspec[constrain]'.") from None
    return llguidance
