"""One request, from its first byte to its last.

The work runs beside a watch on the connection, and whichever ends first cancels the other. So a client that hangs up
frees its sequences at once, whether they are waiting, in prefill or decoding, streamed or not. An exchange also holds a
place in the queue while it reads and writes, which is why it speaks ASGI itself.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Request, Response
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from dotspec.server.body import Json, read_body
from dotspec.server.choices import merged, open_choice
from dotspec.server.errors import ApiError, explain
from dotspec.server.limits import Ticket
from dotspec.server.log import HUNG_UP, log_entry
from dotspec.server.replies import Events, Responder
from dotspec.server.requests import Body
from dotspec.server.service import Service
from dotspec.server.threads import RequestThreads

LARGE_BODY = 1 << 16  # bytes
PING_SECONDS = 5.0
READER_SECONDS = 2.0  # for which a client may leave its reply unread and still keep its places in a full queue
LAST_WORD_SECONDS = 0.2  # for which an error waits to be read
_COMPILED = ("json_schema", "regex", "grammar", "tools")  # however short, these can take seconds and 300 MB


class Exchange(Response):
    """With a `responder`, the request gives the engine a `generation()`. Without, it has its own `answer()`."""

    def __init__(self, service: Service, request: type[Body], responder: type[Responder] | None) -> None:
        super().__init__()
        self._service = service
        self._request_type = request
        self._responder_type = responder
        self._arrival = self._last_event = time.monotonic()
        self._ticket = Ticket()
        self._threads = RequestThreads(service.turns)
        self._streaming: Responder | None = None  # set when a stream's status line goes out
        self._responding = False
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._raw_send = send
        self._entry = log_entry(scope)
        self._entry.status = HUNG_UP
        try:
            try:
                self._service.queue.admit(self._ticket, 1)
                await _first(self._serve(), self._give_way())
            finally:
                self._leave_queue()
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # uvicorn is out of patience, or Ray reports a hang-up and nobody hears this
            await self._fail(ApiError("The server is shutting down.", 503, code="shutting_down"))
        except Exception as error:
            failure = explain(error, self._service.paths)
            self._entry.status = failure.status
            self._entry.code = failure.code
            await self._fail(failure)
        finally:
            self._service.metrics.requests.labels(self._entry.status).inc()

    def _leave_queue(self) -> None:
        self._threads.after_all(lambda: self._service.queue.release(self._ticket))

    async def _give_way(self) -> None:
        await self._ticket.revoked.wait()
        raise self._service.queue.busy()

    async def _hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _serve(self) -> None:
        with self._ticket.waiting_for_client(0):
            data = await read_body(Request(self._scope, self._receive), self._service.body_bytes)
        self._threads.is_heavy = len(data) > LARGE_BODY
        await _first(self._answer(data), self._hang_up())

    async def _answer(self, data: bytes) -> None:
        service = self._service
        prepare = self._threads.prepare
        body: Any = await prepare(self._request_type.read, data)
        if self._responder_type is None:
            return await self._send_whole(await prepare(body.answer, service))
        generation = await prepare(service.generation_for, body)
        self._threads.is_heavy |= any(generation.options.get(name) for name in _COMPILED)
        count = generation.choice_count
        service.queue.admit(self._ticket, count)
        streams = [await prepare(open_choice, service.engine, generation, index) for index in range(count)]
        responder = await prepare(self._responder_type, body, generation, service)
        self._entry.choices = responder.choices
        async with aclosing(merged(streams, generation.n)) as chunks:
            if body.stream:
                return await self._send_stream(responder, chunks)
            async for index, chunk in chunks:
                self._record(responder, index, chunk)
        await self._send_whole(await self._threads.run(responder.whole))

    def _record(self, responder: Responder, index: int, chunk: Any) -> None:
        metrics = self._service.metrics
        if chunk.tokens and not responder.choices[index].token_count:
            metrics.first_token.observe(time.monotonic() - self._arrival)
        metrics.count(chunk)
        responder.add(index, chunk)

    # Writing.

    async def _send_whole(self, reply: Json) -> None:
        # `iterencode` lets other threads run, as `json.dumps` does not.
        pieces = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(reply)
        data = await self._threads.run(lambda: "".join(pieces).encode())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for piece in self._last_pieces(data):
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def _send_stream(self, responder: Responder, chunks: AsyncIterator[Any]) -> None:
        opening = await self._threads.prepare(_encoded, responder.opening())

        async def events() -> AsyncIterator[bytes]:
            yield opening
            async for index, chunk in chunks:
                self._record(responder, index, chunk)
                new = responder.events(index, chunk)
                if data := await self._threads.run(_encoded, new) if chunk.prompt_logprobs else _encoded(new):
                    self._last_event = time.monotonic()
                    yield data
            for piece in self._last_pieces(await self._threads.run(_encoded, responder.closing())):
                yield piece

        def ping() -> Any:
            is_silent = time.monotonic() - self._last_event > PING_SECONDS / 2
            return _encoded(responder.ping()) if is_silent else b""

        self._streaming = responder
        # At a shutdown the library would cut the stream at once. uvicorn gives it time, and then `_fail` says why.
        response = EventSourceResponse(
            events(), ping=PING_SECONDS, ping_message_factory=ping, shutdown_grace_period=math.inf
        )
        await response(self._scope, asyncio.Future, self._send)  # it hears of no hang-up: `_hang_up` does

    def _last_pieces(self, data: bytes) -> Iterator[bytes]:
        """In pieces, so that a reader who stalls keeps a place. It is free before a good client can ask again."""
        last = max(len(data) - LARGE_BODY, 0)
        for start in range(0, last, LARGE_BODY):
            yield data[start : min(start + LARGE_BODY, last)]
        self._entry.status = 200
        self._leave_queue()
        yield data[last:]

    async def _send(self, message: Message) -> None:
        self._responding = True
        async with self._writing:  # events and pings take turns, so that one wait is timed at a time
            with self._ticket.waiting_for_client(READER_SECONDS):
                await self._raw_send(message)

    async def _fail(self, error: ApiError) -> None:
        if not self._responding:
            last_word = error.response(self._scope["path"])(self._scope, self._receive, self._send)
        elif self._streaming:
            last_word = self._send({"type": "http.response.body", "body": _encoded(self._streaming.failure(error))})
        else:
            return
        with suppress(asyncio.TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(last_word, LAST_WORD_SECONDS)


def _encoded(events: Events) -> bytes:
    return b"".join(event.encode() for event in events)


async def _first(*work: Awaitable[None]) -> None:
    """Run side by side until one ends. No task outlives this call."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
