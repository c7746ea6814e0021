"""The one stream of events: the engine's chunks, and the base on which each protocol encodes them.

A streamed reply is `opening`, `events` for each chunk, and `closing`. An unstreamed one is `whole`, which encodes the
completion that comes with the last chunk.
"""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sse_starlette import ServerSentEvent

from dotspec.results import Chunk, Stats
from dotspec.server.body import Json
from dotspec.server.errors import ApiError
from dotspec.server.requests import Generation
from dotspec.server.service import Service

Events = Iterator[ServerSentEvent]


def event(data: Json, *, named: bool = False) -> ServerSentEvent:
    """A server-sent event. In ASCII, since some clients also split lines at U+2028 and U+0085."""
    return ServerSentEvent(json.dumps(data, separators=(",", ":")), event=data["type"] if named else None, sep="\n")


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


class Responder(ABC):
    """Only `add`, `events`, `ping` and `failure` run on the event loop. The rest may take their time."""

    def __init__(self, body: Any, generation: Generation, service: Service) -> None:
        self.body = body
        self.generation = generation
        self.model = service.name
        self.tokenizer = service.engine.tokenizer
        self.choices = [Choice() for _ in range(generation.choice_count)]

    def add(self, index: int, chunk: Chunk) -> None:
        choice = self.choices[index]
        choice.token_count += len(chunk.tokens)
        choice.finish_reason = chunk.finish_reason
        choice.stats = chunk.stats or choice.stats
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
        yield ServerSentEvent(comment="ping", sep="\n")

    @abstractmethod
    def failure(self, error: ApiError) -> Events:
        """The end of a stream that went wrong after its status was sent."""


@dataclass
class OutputBlock:
    kind: str  # "thinking", "text" or "call"
    name: str = ""  # a call's
    text: str = ""  # of a call, its arguments as JSON
    id: str = field(default_factory=lambda: new_id(""))


class BlockResponder(Responder):
    """For protocols whose one choice is a list of blocks, each of which begins, grows and ends before the next."""

    def __init__(self, body: Any, generation: Generation, service: Service) -> None:
        super().__init__(body, generation, service)
        self.blocks: list[OutputBlock] = []
        self._open: OutputBlock | None = None
        self._pieces: dict[str, list[str]] = {}  # of each call's arguments, by its id

    def events(self, index: int, chunk: Chunk) -> Events:
        """Clients run any call that a stream begins. So calls come with the last chunk, whole and validated."""
        for kind, text in ("thinking", chunk.reasoning), ("text", chunk.text):
            if text:
                yield from self._write(kind, text)
        for delta in chunk.call_deltas:
            self._pieces.setdefault(delta.id, []).append(delta.arguments)
        for call in chunk.tool_calls:
            arguments = call["function"]["arguments"]
            pieces = next((each for each in self._pieces.values() if "".join(each) == arguments), [arguments])
            yield from self._close()
            for piece in filter(None, pieces):
                yield from self._write("call", piece, call["function"]["name"])
        if chunk.finish_reason:
            yield from self._close()

    def whole(self) -> Json:
        reply = self.choices[0].chunks[-1].completion
        assert reply
        written = {"thinking": reply.reasoning, "text": reply.text}
        self.blocks = [OutputBlock(kind, text=text) for kind, text in written.items() if text]
        for call in reply.tool_calls:
            self.blocks.append(OutputBlock("call", call["function"]["name"], call["function"]["arguments"]))
        return self.summary()

    def _write(self, kind: str, text: str, name: str = "") -> Events:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = OutputBlock(kind, name)
            self.blocks.append(self._open)
            yield from self.begin(self._open)
        self._open.text += text
        yield from self.grow(self._open, text)

    def _close(self) -> Events:
        if self._open:
            yield from self.end(self._open)
            self._open = None

    @abstractmethod
    def begin(self, block: OutputBlock) -> Events: ...

    @abstractmethod
    def grow(self, block: OutputBlock, text: str) -> Events: ...

    @abstractmethod
    def end(self, block: OutputBlock) -> Events: ...

    @abstractmethod
    def summary(self) -> Json:
        """The finished reply, made of `blocks`."""
