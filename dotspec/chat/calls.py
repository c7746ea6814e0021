"""What a request lets the model call, and the calls of one reply as they are found."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dotspec.chat.tools import ToolForm
from dotspec.results import CallDelta


@dataclass(frozen=True)
class CallRules:
    form: ToolForm
    functions: Mapping[str, Mapping[str, Any]]  # by name
    required: bool = False
    parallel: bool = True
    narrowed: bool = False  # the prompt shows more tools than these
    salt: str = ""  # keeps the ids of different turns apart


class Calls:
    """A call counts only if it is whole and names a tool that was offered. Its arguments may come before its name."""

    def __init__(self, rules: CallRules) -> None:
        self.rules = rules
        self.whole: list[dict[str, Any]] = []  # in OpenAI's shape
        self.begun = 0  # calls that named an offered tool, whole or not
        self._name = ""  # of the call that is being read, if it is an offered tool's
        self._named = False
        self._arguments: list[str] = []
        self._sent = 0  # so many of those pieces are in deltas
        self._deltas: list[CallDelta] = []

    @property
    def full(self) -> bool:
        """No more calls are wanted."""
        return bool(self.whole) and not self.rules.parallel

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self.rules.functions.get(self._name, {}).get("parameters", {})

    def begin(self, name: str) -> None:
        """The call of another tool is still read to its end, so that nothing in its arguments passes for a call."""
        if not name or self._named or self.full:
            raise ValueError("not a call")
        self._named = True
        if name not in self.rules.functions:
            name = re.sub(f"^(?:{self.rules.form.prefix})", "", name)
        if name in self.rules.functions:
            self._name = name
            self.begun += 1

    def write(self, piece: str) -> None:
        self._arguments.append(piece)

    def end(self) -> None:
        if not self._name:
            raise ValueError("not an offered tool")
        function = {"name": self._name, "arguments": "".join(self._arguments)}
        self.whole.append({"id": self._id, "type": "function", "function": function})
        self._send("whole")
        self._reset()

    def abandon(self) -> None:
        if self._sent:
            self._send("broken")
        self._reset()

    def take(self) -> list[CallDelta]:
        """What has been read since this was last asked."""
        if self._name and len(self._arguments) > self._sent:
            self._send("open")
        deltas = self._deltas
        self._deltas = []
        return deltas

    @property
    def _id(self) -> str:
        return "call_" + hashlib.sha256(f"{self.rules.salt} {self.begun} {self._name}".encode()).hexdigest()[:24]

    def _send(self, state: str) -> None:
        self._deltas.append(CallDelta(self._id, self._name, "".join(self._arguments[self._sent :]), state))
        self._sent = len(self._arguments)

    def _reset(self) -> None:
        self._name = ""
        self._named = False
        self._arguments = []
        self._sent = 0
