"""A JSON schema, a regex or a grammar, in the form that llguidance matches.

Everything that reaches llguidance comes through here, and is first held to the limits in budget.py.
"""

import _thread
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from dotspec.constraints.budget import ITEMS, NESTING, TEXT, Budget, LimitError
from dotspec.constraints.gbnf import is_gbnf, read_gbnf
from dotspec.constraints.lark import checked_lark
from dotspec.constraints.lexemes import to_lark
from dotspec.constraints.patterns import measure_regex
from dotspec.constraints.schemas import prepared, unwrapped
from dotspec.errors import RequestError
from dotspec.kernels.shelter import doze

_BOM = "\ufeff"
_JSON_WHITESPACE = r" |\n[ \t]{0,24}"  # between two JSON tokens: a space, or a new line with its indent


def new_matcher(tokens: Any, name: str, source: Any, header: Sequence[int] = ()) -> Any:
    """llguidance's matcher for the option's value, over its tokenizer `tokens`. The tokens of `header` come first."""
    grammar = compile_grammar(name, source, tokens)
    if header:
        answer = {"lark_grammar": grammar} if name == "grammar" else json.loads(grammar)["grammars"][0]
        start = {"lark_grammar": f"start: {' '.join(f'<[{token}]>' for token in header)} @answer"}
        grammar = json.dumps({"grammars": [start, answer | {"name": "answer"}]})
    return _matcher(tokens, name, grammar)


def has_schemas(grammar: Any) -> bool:
    return isinstance(grammar, str) and "%json" in grammar and not is_gbnf(grammar.removeprefix(_BOM))


def json_parts(tokens: Any, grammar: str, answer: list[int]) -> dict[str, list[str]]:
    """The texts in an answer that a Lark grammar's `%json` matched. Each has the schemas that it could stand for."""
    matcher = _matcher(tokens, "grammar", _lark(grammar.removeprefix(_BOM), tokens, capture_json=True))
    matcher.try_consume_tokens([*answer, tokens.eos_token])  # only the end shows that a last number is whole
    parts: dict[str, list[str]] = {}
    for name, text in matcher.get_captures():
        if name.startswith("{"):  # the grammar may have captures of its own
            parts.setdefault(text.decode(), []).append(name)
    return parts


def _matcher(tokens: Any, name: str, grammar: str) -> Any:
    """Other threads run while it compiles."""
    llguidance = import_llguidance()
    items = max(50_000, 4 * tokens.vocab_size)  # enough to parse each token a character at a time; see lexemes.py
    limits = llguidance.LLParserLimits(step_max_items=items, verbose_errors=False)
    # A level of recursion takes up to 8 KB, and Windows allows a stack of under 256 MB.
    stack = min(255, 4 + len(grammar) // 1000) << 20
    matcher = _on_own_stack(partial(llguidance.LLMatcher, tokens, grammar, log_level=0, limits=limits), stack)
    if matcher.is_error():
        raise RequestError(f"The {name} cannot be used: {_reason(matcher)}")
    return matcher


def check(matcher: Any, name: str) -> None:
    """Raise the error of a matcher that failed in a mask or on a token."""
    if matcher.is_error():
        raise RequestError(f"The {name} met a dead end, or the limit on the work for one token: {_reason(matcher)}")


def embedded(schema: Any, part: Any = None) -> dict[str, Any]:
    """A schema, or a subschema of it, that means the same anywhere in a larger schema, or after Lark's `%json`."""
    with _refusing("schema"):
        return _schema(schema, part) | {"$id": f"urn:uuid:{uuid.uuid4()}"}


def compile_grammar(name: str, source: Any, tokens: Any = None) -> str:
    """The option's value in llguidance's grammar format. For a grammar, that is Lark."""
    matchers = import_llguidance().LLMatcher
    if name != "json_schema" and not isinstance(source, str):
        raise RequestError(f"{name} cannot be of type {type(source).__name__}.")
    with _refusing(name):
        if name == "json_schema":
            return matchers.grammar_from_json_schema(json.dumps(_schema(source), allow_nan=False))
        TEXT.check(len(source))
        # Before a regex of ours steps over the escapes and comments.
        ITEMS.check(max(source.count("\\"), source.count("#")))
        source.encode()  # no lone surrogates
        if name == "regex":
            measure_regex(source, Budget())
            return matchers.grammar_from_regex(source)
        return _lark(source.removeprefix(_BOM), tokens)


def import_llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise RequestError("Constrained output needs the constrain extra: pip install 'dotspec[constrain]'.") from None
    return llguidance


def _lark(source: str, tokens: Any, capture_json: bool = False) -> str:
    """Before a mask, llguidance writes out all the text that is forced. In `/a+/ "a"` that has no end."""
    budget = Budget()
    if is_gbnf(source):
        lark, endless = to_lark(read_gbnf(source, Budget(), tokens))
        lark = checked_lark(lark, budget)
    else:
        lark = checked_lark(source, budget, capture_json)
        endless = budget.endless
    return lark + '\n%llguidance {"no_forcing": true}' if endless else lark


def _schema(source: Any, part: Any = None) -> dict[str, Any]:
    if isinstance(source, str):
        TEXT.check(len(source))
        source = json.loads(source)
    source = unwrapped(source)
    if not isinstance(source, Mapping):
        raise RequestError(f"a schema is a JSON object or a pydantic class, not of type {type(source).__name__}.")
    schema = prepared(source, Budget(), part)
    schema["x-guidance"]["whitespace_pattern"] = _JSON_WHITESPACE
    return schema


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:  # from the json module
        raise LimitError(f"The {name} cannot be used: {NESTING.refusal()}") from None
    except (TypeError, ValueError) as error:  # ours, or about a value that is not JSON
        kind = LimitError if isinstance(error, LimitError) else RequestError
        raise kind(f"The {name} cannot be used: {error}") from None


def _reason(matcher: Any) -> str:
    return matcher.get_error().partition("<non-verbose/>")[0].partition("<backtrace>")[0].strip()[:1000]


def _on_own_stack(function: Callable[[], Any], size: int) -> Any:
    """llguidance recurses once for each link of a chain, and the caller's stack may have any size."""
    results: list[Any] = []
    finished: SimpleQueue[None] = SimpleQueue()

    def work() -> None:
        try:
            results.append(function())
        except BaseException as error:
            results.append(error)
        finished.put(None)

    with _stack_lock:  # the size is a setting of the whole process
        usual = threading.stack_size()
        try:
            threading.stack_size(size)
            _thread.start_new_thread(work, ())  # safe under Ctrl-C; see kernels/shelter.py
        finally:
            threading.stack_size(usual)
    while not results:
        doze(finished)
    if isinstance(results[0], BaseException):
        raise results[0]
    return results[0]


def _renew_lock() -> None:
    global _stack_lock
    _stack_lock = threading.Lock()


_stack_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
