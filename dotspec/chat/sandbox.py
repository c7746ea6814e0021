"""Jinja as chat templates expect it, for templates that nobody has vetted.

Templates are written for transformers, so its whitespace rules, filters and globals apply. They arrive inside model
files, so Jinja's sandbox keeps them from Python's internals. The limits here add a stop to runaway loops, recursion
and doubling strings. They are no full guard on memory: one call such as `center(n)` can still ask for a lot.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5.0
MAX_LENGTH = 1 << 25  # characters or items; far beyond any context
_MAX_BITS = 1 << 12
_DEADLINE = "render deadline"  # not an identifier, so a template cannot set it


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters.update(tojson=_tojson, timed=_timed, bounded=_bounded)
    sandbox.globals.update(raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # {% generation %} blocks mark text for training, and render as their contents.
    source = re.sub(r"(?<={%)([-+]?\s*)(end)?generation(?=\s*[-+]?%})", r"\1\2with", source)
    tree = sandbox.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = nodes.Filter(assignment.node, "bounded", [], [], None, None, lineno=assignment.lineno)
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


def render_template(template: Template, variables: dict[str, Any]) -> Iterator[str]:
    """The text in parts, each made when it is asked for. The time that the caller takes is not the template's."""
    length, deadline = 0, [time.monotonic() + MAX_SECONDS]
    for part in template.generate({**variables, _DEADLINE: deadline}):
        paused = time.monotonic()
        yield part
        deadline[0] += time.monotonic() - paused
        length += len(part)
        _check_length(length)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)
        return super().call(context, function, *map(_bounded, args), **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise TemplateError("it computes a huge number")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


@pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_time(context: Context) -> None:
    if time.monotonic() > context[_DEADLINE][0]:
        raise TemplateError(f"it ran for more than {MAX_SECONDS:g} seconds")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise TemplateError(f"it builds a value longer than {MAX_LENGTH:,}")


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes neither HTML nor other scripts, and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
