"""The one stream of events: the engine's chunks, and the base on which each protocol spells them.

A streamed reply is `opening`, `events` for each chunk, and `closing`. An unstreamed one is `whole`, which spells the
sum of the same chunks, so the two cannot differ.
"""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dotspec.results import CallDelta, Chunk, Stats
from dotspec.server.body import Json
from dotspec.server.calls import Call
from dotspec.server.errors import ApiError
from dotspec.server.service import Service

Events = Iterator[str]


def event(data: Json, *, named: bool = False) -> str:
    """A server-sent event. In ASCII, since some clients also split lines at U+2028 and U+0085."""
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def new_id(prefix: str) -> str:
    """Also for calls: the library derives their ids from the text, but clients expect a repeat to get a new one."""
    return prefix + secrets.token_hex(12)


@dataclass
class Choice:
    """One sequence's progress."""

    chunks: list[Chunk] = field(default_factory=list)  # kept only for an unstreamed reply
    token_count: int = 0
    finish_reason: str | None = None
    stats: Stats = field(default_factory=Stats)


class Reply(ABC):
    """Only `add`, `events`, `ping` and `failure` run on the event loop. The rest may take their time."""

    def __init__(self, body: Any, call: Call, service: Service) -> None:
        self.body, self.call, self.model, self.tokenizer = body, call, service.name, service.engine.tokenizer
        self.choices = [Choice() for _ in range(len(call.prompts) * call.n)]  # those of a prompt are neighbours

    def add(self, index: int, chunk: Chunk) -> None:
        choice = self.choices[index]
        choice.token_count += len(chunk.tokens)
        choice.finish_reason, choice.stats = chunk.finish_reason, chunk.stats or choice.stats
        if not self.body.stream:
            choice.chunks.append(chunk)

    def opening(self) -> Events:
        yield from ()

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> Events: ...

    @abstractmethod
    def closing(self) -> Events: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def ping(self) -> Events:
        """What a stream says when it has nothing to say."""
        yield ": ping\n\n"

    @abstractmethod
    def failure(self, error: ApiError) -> Events:
        """The end of a stream that went wrong after its status was sent."""


@dataclass
class Block:
    kind: str  # "thinking", "text" or "call"
    name: str = ""  # a call's
    text: str = ""  # of a call, its arguments as JSON
    id: str = field(default_factory=lambda: new_id(""))


class BlockReply(Reply):
    """For protocols whose one choice is a list of blocks, each of which begins, grows and ends before the next."""

    def __init__(self, body: Any, call: Call, service: Service) -> None:
        super().__init__(body, call, service)
        self.blocks: list[Block] = []
        self._open: Block | None = None
        self._pieces: list[str] = []  # of the arguments of a call under way

    def events(self, index: int, chunk: Chunk) -> Events:
        deltas = list(chunk.call_deltas)
        while deltas and self._pieces:  # a call under way comes before what follows it
            yield from self._call(deltas.pop(0))
        for kind, text in ("thinking", chunk.reasoning), ("text", chunk.text):
            if text:
                yield from self._write(kind, text)
        for delta in deltas:
            yield from self._call(delta)
        if chunk.finish_reason:
            yield from self._close()

    def whole(self) -> Json:
        chunks = self.choices[0].chunks
        written = {"thinking": "".join(c.reasoning for c in chunks), "text": "".join(c.text for c in chunks)}
        self.blocks = [Block(kind, text=text) for kind, text in written.items() if text]
        for call in chunks[-1].tool_calls:
            self.blocks.append(Block("call", call["function"]["name"], call["function"]["arguments"]))
        return self.summary()

    def _call(self, delta: CallDelta) -> Events:
        """A call is sent only once it is whole. Clients run any call that a stream begins, even one that breaks off."""
        self._pieces.append(delta.arguments)
        if delta.state == "whole":
            for piece in self._pieces:
                yield from self._write("call", piece, delta.name)
            yield from self._close()
        if delta.state != "open":
            self._pieces = []

    def _write(self, kind: str, text: str, name: str = "") -> Events:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = Block(kind, name)
            self.blocks.append(self._open)
            yield from self.begin(self._open)
        if text:
            self._open.text += text
            yield from self.grow(self._open, text)

    def _close(self) -> Events:
        if self._open:
            yield from self.end(self._open)
            self._open = None

    @abstractmethod
    def begin(self, block: Block) -> Events: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def end(self, block: Block) -> Events: ...

    @abstractmethod
    def summary(self) -> Json:
        """The finished reply, made of `blocks`."""
