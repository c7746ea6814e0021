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

MAX_RENDER_SECONDS = 5.0  # of CPU, so that a busy machine refuses no conversation
MAX_LENGTH = 1 << 25  # characters or items; far beyond any context
_MAX_BITS = 1 << 12
_DEADLINE = "render deadline"  # not an identifier, so a template cannot set it


class RunawayError(TemplateError):
    """A template passed a limit, which other messages would not mend."""


class _OwnList(list[Any]):
    """A list that a template made, and so may change."""


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters.update(
        tojson=_tojson, timed=_timed, bounded=_bounded, own=pass_context(lambda _, items: _OwnList(items))
    )
    sandbox.globals.update(raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # {% generation %} blocks mark text for training, and render as their contents.
    source = re.sub(r"(?<={%)([-+]?\s*)(end)?generation(?=\s*[-+]?%})", r"\1\2with", source)
    tree = sandbox.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _filtered(loop.iter, "timed")
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _filtered(_owned(assignment.node), "bounded")
    for keyword in list(tree.find_all(nodes.Keyword)):  # as in namespace(ids=[])
        keyword.value = _owned(keyword.value)
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


def render_template(template: Template, variables: dict[str, Any]) -> Iterator[str]:
    """The text in parts, each made when it is asked for. The time that the caller takes is not the template's."""
    length = 0
    deadline = [time.thread_time() + MAX_RENDER_SECONDS]
    for part in template.generate({**variables, _DEADLINE: deadline}):
        paused = time.thread_time()
        yield part
        deadline[0] += time.thread_time() - paused
        length += len(part)
        _check_length(length)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        changes_own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return changes_own or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)
        return super().call(context, function, *map(_bounded, args), **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise RunawayError("it computes a huge number")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _filtered(node: nodes.Node, name: str) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _owned(node: Any) -> Any:
    return _filtered(node, "own") if isinstance(node, nodes.List) else node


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
    if time.thread_time() > context[_DEADLINE][0]:
        raise RunawayError(f"it ran for more than {MAX_RENDER_SECONDS:g} seconds")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise RunawayError(f"it builds a value longer than {MAX_LENGTH:,}")


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes neither HTML nor other scripts, and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
