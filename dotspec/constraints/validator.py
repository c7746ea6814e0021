"""The helper process in which `jsonschema` checks finished answers. Only validation.py starts it.

A schema is a program from a stranger: a pattern can backtrack for years while it holds the GIL, and a few references
can double the work forty times over. No thread can be stopped, so the work is done here, and this process ends itself
when a check takes too long. It is ours alone, so `jsonschema`'s tables are changed in place, for every draft at once.

A request is a line of JSON, [schema, text, seconds], and its answer is the line [verdict, reason].
"""

import contextlib
import faulthandler
import functools
import json
import math
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import jsonschema_rs
from jsonschema import Draft4Validator, Draft7Validator, Draft201909Validator, Draft202012Validator, ValidationError

from dotspec.schema_refs import References

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Errors]  # of the validator, the keyword's value, the instance and the schema

_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 128 << 20
_RECURSION_LIMIT = 50_000  # Python frames; a level of JSON or a reference takes about four
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "blank": r" \t", "digit": "0-9", "graph": "!-~", "lower": "a-z",
    "print": " -~", "punct": r"!-/:-@\[-`{-~", "space": r" \t-\r", "upper": "A-Z", "word": r"\w", "xdigit": "0-9A-Fa-f",
}  # fmt: skip

_python_search = re.search
_reference_errors: dict[tuple[int, int], ValidationError | None] = {}  # by the ids of a schema and an instance


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    _adapt_jsonschema()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()


def _serve() -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        schema, text, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # its watchdog needs no GIL
        try:
            answer = _judge(schema, text)
        except MemoryError:
            os._exit(1)  # the next check needs a fresh process
        except Exception as error:  # a malformed keyword, or a reference to nothing or to itself
            answer = "unchecked", f"{type(error).__name__}: {str(error)[:200]}"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


def _judge(schema_text: str, text: str) -> tuple[str, str]:
    try:
        instance = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        return "invalid", f"it is not JSON ({error})"
    references = References(json.loads(schema_text))
    validator = Draft202012Validator({"$ref": references.uri}, registry=references.registry)
    _reference_errors.clear()
    if "$dynamicRef" in schema_text or "$recursiveRef" in schema_text:
        _set_keyword("$ref", _DRAFT2020["$ref"])  # what a target allows then depends on the way to it
    else:
        _set_keyword("$ref", _remembered_reference)
    if (first := next(validator.iter_errors(instance), None)) is None:
        return "valid", ""
    breach = jsonschema.exceptions.best_match([first])
    return "invalid", f"at {breach.json_path[:200]}, {_shortened(breach.message)} ({breach.validator})"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _shortened(message: str) -> str:
    """A message quotes the instance first, and says what is wrong last."""
    return message if len(message) < 400 else f"{message[:200]} ... {message[-200:]}"


# Where `jsonschema` departs from the standard or from the mask, or is too slow.

_DRAFTS = (
    jsonschema.Draft3Validator, Draft4Validator, jsonschema.Draft6Validator, Draft7Validator, Draft201909Validator,
    Draft202012Validator,
)  # fmt: skip
# Their keywords, from before any is replaced.
_DRAFT4: dict[str, Keyword] = dict(Draft4Validator.VALIDATORS)
_DRAFT2019: dict[str, Keyword] = dict(Draft201909Validator.VALIDATORS)
_DRAFT2020: dict[str, Keyword] = dict(Draft202012Validator.VALIDATORS)


def _adapt_jsonschema() -> None:
    # Schemas mix the drafts' spellings whatever their `$schema` says, and the mask takes them all.
    _set_keyword("items", _items)
    _set_keyword("additionalItems", _additional_items)
    _set_keyword("prefixItems", _DRAFT2020["prefixItems"])
    _set_keyword("exclusiveMinimum", _exclusive("exclusiveMinimum", "minimum"))
    _set_keyword("exclusiveMaximum", _exclusive("exclusiveMaximum", "maximum"))
    _set_keyword("dependencies", Draft7Validator.VALIDATORS["dependencies"])
    _set_keyword("$recursiveRef", _DRAFT2019["$recursiveRef"])

    _set_keyword("format", _format)
    _set_keyword("multipleOf", _multiple_of)
    _set_keyword("uniqueItems", _unique_items)
    Draft7Validator.VALIDATORS.update(contentEncoding=_content, contentMediaType=_content)  # later drafts only annotate
    Draft201909Validator.VALIDATORS["unevaluatedProperties"] = _unevaluated_2019
    re.search = _search  # type: ignore[assignment]  # four keywords call it on the schema's patterns


def _set_keyword(name: str, keyword: Keyword) -> None:
    for draft in _DRAFTS:
        draft.VALIDATORS[name] = keyword


def _items(validator: Any, items: Any, instance: Any, schema: Any) -> Errors:
    keywords = _DRAFT2019 if isinstance(items, list) else _DRAFT2020
    return keywords["items"](validator, items, instance, schema)


def _additional_items(validator: Any, additional: Any, instance: Any, schema: Any) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from _DRAFT2019["additionalItems"](validator, additional, instance, schema)


def _exclusive(name: str, bound_name: str) -> Keyword:
    """In draft 4, `exclusiveMinimum` is a flag on `minimum`."""

    def keyword(validator: Any, value: Any, instance: Any, schema: Any) -> Errors:
        if not isinstance(value, bool):
            yield from _DRAFT2020[name](validator, value, instance, schema)
        elif bound_name in schema:
            yield from _DRAFT4[bound_name](validator, schema[bound_name], instance, schema)

    return keyword


def _unique_items(validator: Any, unique: Any, instance: Any, schema: Any) -> Errors:
    """`jsonschema` compares every pair of objects, which takes seconds for a thousand."""
    if unique and not _compiled("uniqueItems", True).is_valid(instance):
        yield ValidationError(f"{instance!r} has non-unique elements")


def _format(validator: Any, name: Any, instance: Any, schema: Any) -> Errors:
    """`jsonschema` checks most formats only with nine more packages, and even then takes "@" for an email address."""
    if isinstance(name, str) and isinstance(instance, str):
        is_plain_host = name == "hostname" and "xn--" not in instance.lower()  # IDNA's rules would refuse "r3--a.com"
        if not _compiled("format", name, is_plain_host).is_valid(instance):
            yield ValidationError(f"{instance!r} is not a {name!r}")


def _content(validator: Any, _: Any, instance: Any, schema: Any) -> Errors:
    content = {key: schema[key] for key in ("contentEncoding", "contentMediaType") if key in schema}
    if not jsonschema_rs.Draft7Validator(content).is_valid(instance):
        yield ValidationError(f"{instance!r} is not {' '.join(content.values())}")


def _unevaluated_2019(validator: Any, unevaluated: Any, instance: Any, schema: Any) -> Errors:
    """`jsonschema` forgets there that `additionalProperties` leaves no property unevaluated."""
    if "additionalProperties" not in schema:
        yield from _DRAFT2019["unevaluatedProperties"](validator, unevaluated, instance, schema)


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Any) -> Errors:
    """In decimal, since 19.99 / 0.01 is not a whole number in binary."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


def _search(pattern: str, text: str, flags: int = 0) -> Any:
    r"""Patterns are ECMAScript's: `\d` is ASCII, `$` is the very end, and `\p{L}` exists. Failing that, Python's."""
    pattern = re.sub(r"\[:(\w+):\]|(\\[dswDSW])-|\\(.)", _portable, pattern)
    try:
        compiled = _compiled("pattern", pattern)
    except ValueError:
        return _python_search(pattern, text, flags | re.ASCII)
    error = next(compiled.iter_errors(text), None)
    if error and not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
        raise RuntimeError(error.message)  # it gave up backtracking, which under a `not` must not count as a mismatch
    return error is None


def _portable(match: re.Match[str]) -> str:
    r"""The mask also takes POSIX classes, `[\w-.]`, and a backslash before any punctuation."""
    posix_class, before_hyphen, escaped = match.groups()
    if before_hyphen:
        return rf"{before_hyphen}\x2d"
    if posix_class:
        return _POSIX_CLASSES.get(posix_class, match[0])
    if not escaped.isascii():
        return escaped
    return match[0] if escaped.isalnum() else rf"\x{ord(escaped):02x}"


@functools.lru_cache(256)
def _compiled(keyword: str, value: str | bool, as_draft6: bool = False) -> Any:
    draft = jsonschema_rs.Draft6Validator if as_draft6 else jsonschema_rs.Draft202012Validator
    return draft({keyword: value}, validate_formats=True)


def _remembered_reference(validator: Any, reference: Any, instance: Any, schema: Any) -> Errors:
    """Each option of an `anyOf` checks the whole subtree, so a recursive union would take exponential time."""
    key = id(schema), id(instance)
    if key not in _reference_errors:
        first = next(_DRAFT2020["$ref"](validator, reference, instance, schema), None)
        _reference_errors[key] = first and jsonschema.exceptions.best_match([first])
    if error := _reference_errors[key]:
        yield ValidationError(error.message, validator=error.validator, path=error.absolute_path)
