"""The tool calls of one reply, as a form's reader finds them."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dotspec.chat.scanner import Reading, Scanner
from dotspec.results import CallDelta


@dataclass(frozen=True)
class ToolForm:
    """How a family of models writes calls. tools.py has them all."""

    name: str
    openers: tuple[str, ...]
    read: Callable[[Scanner, "Calls"], Reading[None]]  # one call or more, from an opener on


@dataclass(frozen=True)
class CallRules:
    """What a request lets the model call."""

    form: ToolForm
    functions: Mapping[str, Mapping[str, Any]]  # by name
    required: bool = False
    parallel: bool = True
    narrowed: bool = False  # the prompt shows more tools than these
    salt: str = ""  # keeps the ids of different turns apart


class Calls:
    """A call counts only if it is whole and names a tool that was offered. Anything else stays in the text."""

    def __init__(self, rules: CallRules, scanner: Scanner) -> None:
        self.whole: list[dict[str, Any]] = []  # in OpenAI's shape
        self.name = ""  # of the call that is being read
        self._rules, self._scanner = rules, scanner
        self._arguments: list[str] = []
        self._sent = self._number = self._end = 0
        self._deltas: list[CallDelta] = []

    @property
    def full(self) -> bool:
        """No more calls are wanted."""
        return bool(self.whole) and not self._rules.parallel

    def read(self, opener: str) -> Reading[tuple[str, str]]:
        """Go on from an opener. Returns the text of the whole calls, and the text after them that was none."""
        scanner = self._scanner
        scanner.unread(opener)
        scanner.record()
        start = self._end = scanner.position
        try:
            yield from self._rules.form.read(scanner, self)
            self._end = scanner.position
        except ValueError:
            self._close("broken")
        text = scanner.recorded()
        return text[: self._end - start], text[self._end - start :]

    def take(self) -> list[CallDelta]:
        """What has been read since the last call."""
        if self.name and len(self._arguments) > self._sent:
            self._send("open")
        deltas, self._deltas = self._deltas, []
        return deltas

    # What a form's reader calls. The arguments may come before the name.

    def begin(self, name: str) -> None:
        offered = self._rules.functions
        name = name if name in offered else re.split("[:.]", name)[-1]  # models make up prefixes such as "functions."
        if name not in offered or self.name or self.full:
            raise ValueError("not a tool")
        self.name = name

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._rules.functions[self.name].get("parameters", {})

    def write(self, piece: str) -> None:
        self._arguments.append(piece)

    def end(self) -> None:
        if not self.name:
            raise ValueError("no name")
        function = {"name": self.name, "arguments": "".join(self._arguments)}
        self.whole.append({"id": self._id, "type": "function", "function": function})
        self._end = self._scanner.position
        self._close("whole")

    @property
    def _id(self) -> str:
        return "call_" + hashlib.sha256(f"{self._rules.salt} {self._number} {self.name}".encode()).hexdigest()[:24]

    def _send(self, state: str) -> None:
        self._deltas.append(CallDelta(self._id, self.name, "".join(self._arguments[self._sent :]), state))
        self._sent = len(self._arguments)

    def _close(self, state: str) -> None:
        if self._sent or state == "whole":
            self._send(state)
        self.name, self._arguments, self._sent, self._number = "", [], 0, self._number + 1
