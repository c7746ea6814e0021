"""The check of a finished reply against its schemas.

A mask cannot hold every keyword, a stop string can end a reply anywhere, and a strict tool may have had no mask at
all. So each finished answer and strict call is validated whole, in a helper process (validator.py says why).
"""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from dotspec.chat.calls import CallRules
from dotspec.chat.reply import ReplyForm
from dotspec.constraints.schemas import unwrapped
from dotspec.constraints.tool_grammar import parameters_of
from dotspec.errors import DotspecError, SchemaError
from dotspec.options import Options
from dotspec.results import Completion

MAX_SECONDS = 5.0  # for one answer or call
# `jsonschema` imports rfc3987_syntax where it is installed, which takes seconds and is not used.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[1:]
sys.modules["rfc3987_syntax"] = None
from dotspec.constraints.validator import main
main()
"""


def reply_check(form: ReplyForm, options: Options) -> Callable[[Completion], Any] | None:
    """A function that raises `SchemaError` for a finished reply, or returns its parsed answer. It blocks.

    None if the request has nothing to check.
    """
    rules = form.calls
    has_checked_calls = rules and any(_is_checked(function, rules) for function in rules.functions.values())
    if options.json_schema is None and not has_checked_calls:
        return None
    return functools.partial(_check_reply, options.json_schema, rules)


def _is_checked(function: Mapping[str, Any], rules: CallRules) -> bool:
    strict = function.get("strict")
    return strict is True or (rules.required and strict is not False)


def _check_reply(schema: Any, rules: CallRules | None, reply: Completion) -> Any:
    for call in reply.tool_calls:
        assert rules
        _check_call(call["function"]["name"], call["function"]["arguments"], rules)
    if reply.tool_calls or reply.finish_reason == "length":  # which says itself that the reply is not whole
        return None
    ended = "" if reply.stop_string is None else f", which the stop string {reply.stop_string!r} ended,"
    if rules and rules.required:
        raise SchemaError(f"A call was demanded, and the reply{ended} has none.", reply.text)
    if schema is None:
        return None
    _validate(f"The answer{ended}", schema, reply.text)
    try:
        return getattr(schema, "model_validate_json", json.loads)(reply.text)
    except RecursionError:
        raise SchemaError(f"The answer{ended} is nested too deeply for Python to read.", reply.text) from None
    except ValueError as error:  # pydantic's ValidationError, from a validator that no schema can express
        raise SchemaError(f"The answer{ended} does not fit its class. {error}", reply.text) from error


def _check_call(name: str, arguments: str, rules: CallRules) -> None:
    function = rules.functions[name]
    if _is_checked(function, rules):
        # Without `strict`, tools often have parameters that are no valid schema. Their calls pass.
        _validate(
            f"The call of {name!r}", parameters_of(function), arguments, must_check=function.get("strict") is True
        )


def _validate(subject: str, schema: Any, text: str, must_check: bool = True) -> None:
    schema = unwrapped(json.loads(schema) if isinstance(schema, str) else schema)
    verdict, reason = _helpers.ask(json.dumps(schema, skipkeys=True, default=_as_json), text)
    if verdict == "invalid":
        raise SchemaError(f"{subject} breaks its schema: {reason}.", text)
    if verdict == "unchecked" and must_check:
        raise SchemaError(f"{subject} cannot be checked against its schema: {reason}.", text)


def _as_json(value: Any) -> Any:
    """A schema written in Python may hold any object where it has no effect, as under `default`."""
    return dict(value) if isinstance(value, Mapping) else repr(value)


class _Helper:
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
            print(json.dumps([schema, text, MAX_SECONDS]), file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

    def close(self) -> None:
        with contextlib.suppress(OSError), self.process:
            self.process.kill()


class _Helpers:
    """A slow check holds up no other, which starts a helper of its own. They start one at a time, so few do."""

    def __init__(self) -> None:
        self._idle: list[_Helper] = []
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
            if answer:
                self._idle.append(helper)
            else:  # also on Ctrl-C, when its answer is still to come
                helper.close()
        if not answer:
            return "unchecked", f"that is past the limit of {MAX_SECONDS:g} seconds, or of memory"
        verdict, reason = json.loads(answer)
        return verdict, reason

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Helper:
        with self._taking:
            while self._idle:
                helper = self._idle.pop()
                if helper.process.poll() is None:  # to a forked child, its parent's helpers count as ended
                    return helper
                helper.close()
            return _Helper()


_helpers = _Helpers()
atexit.register(_helpers.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.renew_lock)
