"""The check of a finished reply against its schemas.

A mask cannot hold every keyword, a stop string can end a reply anywhere, and a strict tool may have had no mask at
all. So each finished answer and strict call is validated whole, in a helper process (validator.py says why).
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from dotspec.chat.calls import CallRules
from dotspec.constraints.grammars import has_schemas, json_parts
from dotspec.constraints.schemas import unwrapped
from dotspec.constraints.token_table import token_table
from dotspec.constraints.tool_grammar import parameters_of
from dotspec.errors import DotspecError, SchemaError
from dotspec.options import Options
from dotspec.results import Completion
from dotspec.tokenizer import Tokenizer

MAX_CHECK_SECONDS = 5.0  # for one answer or call
_MOST_IDLE = 4  # helpers that are kept; each holds about 40 MB
# `jsonschema` imports rfc3987_syntax where it is installed, which takes seconds and is not used.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[1:]
sys.modules["rfc3987_syntax"] = None
from dotspec.constraints.validator import main
main()
"""


class ReplyCheck:
    """Call it with a finished reply. It blocks, and then raises `SchemaError` or returns the parsed answer."""

    def __init__(self, tokenizer: Tokenizer, rules: CallRules | None, options: Options) -> None:
        self._tokenizer = tokenizer
        self._rules = rules
        self._schema = options.json_schema
        self._lark = options.grammar if has_schemas(options.grammar) else None
        functions = rules.functions if rules else {}
        self._functions = {name: each for name, each in functions.items() if rules and _is_checked(each, rules)}
        self.is_needed = self._schema is not None or bool(self._lark or self._functions)

    def __call__(self, reply: Completion) -> Any:
        for call in reply.tool_calls:
            self._check_call(**call["function"])
        if reply.tool_calls or reply.finish_reason == "length":  # which says itself that the reply is not whole
            return None
        ended = "" if reply.stop_string is None else f", which the stop string {reply.stop_string!r} ended,"
        if self._rules and self._rules.required:
            raise SchemaError(f"A call was demanded, and the reply{ended} has none.", reply.text)
        if self._lark:
            self._check_parts(self._lark, reply.text)
        return None if self._schema is None else _parsed(f"The answer{ended}", self._schema, reply.text)

    def _check_call(self, name: str, arguments: str) -> None:
        if (function := self._functions.get(name)) is None:
            return
        breach, is_sure = _breach(parameters_of(function), arguments)
        if breach and (is_sure or function.get("strict")):  # other tools often have parameters that are no valid schema
            raise SchemaError(f"The call of {name!r} {breach}", arguments)

    def _check_parts(self, lark: str, answer: str) -> None:
        trie = token_table(self._tokenizer).for_answers
        for text, schemas in json_parts(trie, lark, self._tokenizer.encode_running(answer)).items():
            breaches = [_breach(schema, text)[0] for schema in schemas]
            if all(breaches):
                raise SchemaError(f"A part of the answer after %json {breaches[0]}", answer)


def _is_checked(function: Mapping[str, Any], rules: CallRules) -> bool:
    strict = function.get("strict")
    return strict is True or (rules.required and strict is not False)


def _parsed(subject: str, schema: Any, text: str) -> Any:
    if breach := _breach(schema, text)[0]:
        raise SchemaError(f"{subject} {breach}", text)
    try:
        return getattr(schema, "model_validate_json", json.loads)(text)
    except RecursionError:
        raise SchemaError(f"{subject} is nested too deeply for Python to read.", text) from None
    except ValueError as error:  # pydantic's ValidationError, from a validator that no schema can express
        raise SchemaError(f"{subject} does not fit its class. {error}", text) from error


def _breach(schema: Any, text: str) -> tuple[str, bool]:
    """What is wrong with the text, or "" if nothing is; and whether it could be checked at all."""
    schema = unwrapped(json.loads(schema) if isinstance(schema, str) else schema)
    verdict, reason = _helpers.ask(json.dumps(schema, skipkeys=True, default=_as_json), text)
    if verdict == "unchecked":
        return f"cannot be checked against its schema: {reason}.", False
    return f"breaks its schema: {reason}." if verdict == "invalid" else "", True


def _as_json(value: Any) -> Any:
    """A schema written in Python may hold any object where it has no effect, as under `default`."""
    return dict(value) if isinstance(value, Mapping) else repr(value)


class _HelperProcess:
    def __init__(self) -> None:
        command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        except OSError as error:
            raise DotspecError(f"The process that checks schemas cannot be started: {error}.") from None
        self.process: Any = process
        if "ready\n" not in (process.stdout or ()):
            self.close()
            raise DotspecError("The process that checks schemas did not start. It needs jsonschema and jsonschema-rs.")

    def ask(self, schema: str, text: str) -> str:
        """The answer's line, or "" if the process has ended."""
        with contextlib.suppress(OSError):
            print(json.dumps([schema, text, MAX_CHECK_SECONDS]), file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

    def close(self) -> None:
        with contextlib.suppress(OSError), self.process:
            self.process.kill()


class _HelperPool:
    """A slow check holds up no other, which starts a helper of its own. They start one at a time, so few do."""

    def __init__(self) -> None:
        self._idle: list[_HelperProcess] = []
        self.renew_lock()

    def renew_lock(self) -> None:
        self._taking = threading.Lock()

    def ask(self, schema: str, text: str) -> tuple[str, str]:
        """The verdict, which is "valid", "invalid" or "unchecked", and its reason."""
        helper = self._take()
        answer = ""
        try:
            answer = helper.ask(schema, text)
        finally:
            if answer and len(self._idle) < _MOST_IDLE:
                self._idle.append(helper)
            else:  # also on Ctrl-C, when its answer is still to come
                helper.close()
        if not answer:
            return "unchecked", f"that is past the limit of {MAX_CHECK_SECONDS:g} seconds, or of memory"
        verdict, reason = json.loads(answer)
        return verdict, reason

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _HelperProcess:
        with self._taking:
            while self._idle:
                helper = self._idle.pop()
                if helper.process.poll() is None:  # to a forked child, its parent's helpers count as ended
                    return helper
                helper.close()
            return _HelperProcess()


_helpers = _HelperPool()
atexit.register(_helpers.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.renew_lock)
