"""One request, from its first byte to its last.

The work runs beside a watch on the connection, and whichever ends first cancels the other. So a client that hangs up
frees its sequences at once, be they waiting, reading their prompts or replying, streamed or not. Starlette's own
responses would notice only at their next write, which is why an exchange speaks ASGI itself.

The event loop only moves bytes and spells small events. Whatever grows with the request (parsing, rendering,
tokenizing, compiling a grammar, writing a whole reply) runs on a thread of its own, so nobody waits behind it.
"""

import asyncio
import concurrent.futures
import json
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from dotspec.errors import ModelError, RequestError
from dotspec.server.body import Json, read_body
from dotspec.server.calls import Body, Call
from dotspec.server.errors import ApiError, explain
from dotspec.server.limits import Ticket
from dotspec.server.replies import Reply
from dotspec.server.service import Service

HUNG_UP = 499  # as nginx logs it
LARGE_BODY = 1 << 16  # bytes
PING_SECONDS = 5.0  # of silence in a stream
READER_SECONDS = 2.0  # for which a client may leave its reply unread and still keep its places in a full queue
LAST_WORD_SECONDS = 0.2  # for which an error waits to be read
_COMPILED = ("json_schema", "regex", "grammar", "tools")  # however short, these can take seconds and 300 MB
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

T = TypeVar("T")


class Exchange(Response):
    """With a `reply`, the request makes a `call()` for the engine. Without, it has an `answer(service)` itself."""

    def __init__(self, service: Service, request: type[Body], reply: type[Reply] | None) -> None:
        super().__init__()
        self._service, self._request_type, self._reply_type = service, request, reply
        self._arrival = self._last_write = time.monotonic()
        self._ticket, self._outcome = Ticket(), HUNG_UP
        self._stream: Reply | None = None  # set when a stream's status line goes out
        self._responding = self._heavy = False
        self._writing = asyncio.Lock()
        self._threads: list[asyncio.Future[Any]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._raw_send = scope, receive, send
        try:
            try:
                self._service.queue.admit(self._ticket, 1)
                await _first(self._serve(), self._give_way())
            finally:
                self._leave_queue()
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # uvicorn is out of patience, or Ray reports a hang-up and nobody hears this
            await self._fail(ApiError("The server is shutting down.", 503))
        except Exception as error:
            failure = explain(error)
            self._outcome = failure.status
            await self._fail(failure)
        finally:
            self._service.metrics.requests.labels(self._outcome).inc()

    def _leave_queue(self, _: object = None) -> None:
        if self._threads:  # a thread cannot be cancelled, so its work counts until it ends
            self._threads[0].add_done_callback(self._leave_queue)
        else:
            self._service.queue.release(self._ticket)

    async def _serve(self) -> None:
        with self._ticket.waiting_for_client(0):
            data = await read_body(Request(self._scope, self._receive), self._service.limits.body_bytes)
        self._heavy = len(data) > LARGE_BODY
        await _first(self._answer(data), self._hang_up())

    async def _hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _give_way(self) -> None:
        await self._ticket.revoked.wait()
        raise self._service.queue.busy()

    async def _answer(self, data: bytes) -> None:
        service = self._service
        body: Any = await self._prepare(self._request_type.read, data)
        if self._reply_type is None:
            return await self._send_whole(await self._prepare(body.answer, service))
        call = await self._prepare(body.call)
        self._heavy |= any(call.options.get(name) for name in _COMPILED)
        service.queue.admit(self._ticket, len(call.prompts) * call.n)
        streams = []
        for prompt in call.prompts:  # Python 3.10 cannot await in a nested comprehension
            streams.append([await self._prepare(self._open, call, prompt, i) for i in range(call.n)])
        reply = await self._prepare(self._reply_type, body, call, service)
        if not body.stream:
            await self._run(streams, reply)
            return await self._send_whole(await self._aside(reply.whole))
        opening = await self._prepare("".join, reply.opening())
        self._stream = reply
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._write(opening)
        await _first(self._run(streams, reply), self._keep_alive(reply))
        await self._finish((await self._aside("".join, reply.closing())).encode())

    def _open(self, call: Call, prompt: Any, choice: int) -> Any:
        """Render, tokenize and check a prompt. Nothing runs until the stream is read."""
        service = self._service
        options: dict[str, Any] = service.defaults | call.options
        if type(options.get("seed")) is int:
            options["seed"] += choice
        try:
            return service.engine.astream(prompt, max_prompt_tokens=service.limits.prompt_tokens, **options)
        except ModelError as error:  # the request asks for what this model lacks, such as an MTP head
            raise RequestError(str(error)) from None

    async def _run(self, streams: list[list[Any]], reply: Reply) -> None:
        followers: list[Awaitable[None]] = []
        for choices in streams:
            prompt_read = asyncio.Event()
            for stream in choices:
                followers.append(self._follow(stream, reply, len(followers), prompt_read))
        await _together(followers, asyncio.FIRST_EXCEPTION)

    async def _follow(self, stream: Any, reply: Reply, index: int, prompt_read: asyncio.Event) -> None:
        metrics, first = self._service.metrics, True
        if index % reply.call.n:  # the prompt's first choice reads it, and the others find it in the cache
            await prompt_read.wait()
        async with aclosing(stream):
            async for chunk in stream:
                if first and chunk.tokens:
                    metrics.first_token.observe(time.monotonic() - self._arrival)
                prompt_read.set()
                metrics.count(chunk)
                reply.add(index, chunk)
                if self._stream:
                    events = reply.events(index, chunk)
                    await self._write(await self._aside("".join, events) if chunk.prompt_logprobs else "".join(events))
                first = False

    async def _keep_alive(self, reply: Reply) -> None:
        while True:
            await asyncio.sleep(self._last_write + PING_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + PING_SECONDS:
                await self._write("".join(reply.ping()))

    # Work that must stay off the event loop.

    async def _prepare(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self._heavy:
            return await self._aside(function, *arguments)
        await self._service.turns.acquire()
        return await self._aside(function, *arguments, then=self._service.turns.release)

    async def _aside(self, function: Callable[..., T], *arguments: Any, then: Callable[[], None] = lambda: None) -> T:
        """On a new thread: in a pool, slow requests would hold up quick ones, and the process's exit."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        def ended(future: asyncio.Future[T]) -> None:
            future.exception()  # or asyncio logs it, if the client has left
            self._threads.remove(future)
            then()

        self._threads.append(future := asyncio.wrap_future(outcome))
        future.add_done_callback(ended)
        try:
            threading.Thread(target=work, name="dotspec-request", daemon=True).start()
        except RuntimeError as error:  # the system has no more threads; the place and the turn must still come free
            outcome.set_exception(error)
        await asyncio.wait([future])
        return future.result()

    # Writing.

    async def _send_whole(self, reply: Json) -> None:
        # `iterencode` lets other threads run, as `json.dumps` does not.
        pieces = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(reply)
        data = await self._aside(lambda: "".join(pieces).encode())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._finish(data)

    async def _finish(self, data: bytes) -> None:
        """In pieces, so that a reader who stalls keeps a place. It is free before a good client can ask again."""
        last = max(len(data) - LARGE_BODY, 0)
        for at in range(0, last, LARGE_BODY):
            await self._write(data[at : min(at + LARGE_BODY, last)])
        self._outcome = 200
        self._leave_queue()
        await self._write(data[last:], more=False)

    async def _write(self, data: str | bytes, more: bool = True) -> None:
        if data:
            body = data.encode() if isinstance(data, str) else data
            await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _send(self, message: Message) -> None:
        self._responding = True
        async with self._writing:  # choices and pings take turns, so that one wait is timed at a time
            with self._ticket.waiting_for_client(READER_SECONDS):
                await self._raw_send(message)
        self._last_write = time.monotonic()

    async def _fail(self, error: ApiError) -> None:
        if self._stream:
            last_word = self._write("".join(self._stream.failure(error)), more=False)
        elif not self._responding:
            last_word = error.response(self._scope["path"])(self._scope, self._receive, self._send)
        else:
            return
        with suppress(asyncio.TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(last_word, LAST_WORD_SECONDS)


async def _first(*work: Awaitable[None]) -> None:
    await _together(work, asyncio.FIRST_COMPLETED)


async def _together(work: Iterable[Awaitable[None]], until: str) -> None:
    """Run side by side `until` one of asyncio.wait's conditions holds. No task outlives this call."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
