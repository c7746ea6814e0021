"""Closes connections that have no request under way, so that they cannot use up the process's open files.

uvicorn times out only a connection that stays silent after a reply. One that never sends, or never finishes its
headers, or leaves the end of a reply unread, would stay for ever.
"""

import asyncio
import functools
import sys
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

# For the whole of a request's headers. httpx reuses a connection for five seconds, and must not meet one that closes.
IDLE_SECONDS = 7
LINGER_SECONDS = 60  # for a client to read what is left when its connection is closed
CHECK_SECONDS = 1.0


def watched_config(app: ASGIApp, **settings: Any) -> uvicorn.Config:
    """uvicorn's settings for an app, with its connections watched."""
    connections: dict[Any, _Connection] = {}  # by the addresses of their two ends

    async def counting_requests(scope: Scope, receive: Receive, send: Send) -> None:
        if not (connection := connections.get((scope["client"], scope["server"]))):  # it has closed already
            return await app(scope, receive, send)
        connection.note_request(+1)
        try:
            await app(scope, receive, send)
        finally:
            connection.note_request(-1)

    protocol: Any = functools.partial(_Connection, connections)
    return uvicorn.Config(
        counting_requests,
        http=protocol,
        ws="none",
        lifespan="off",
        proxy_headers=False,  # which would change the client's address
        timeout_keep_alive=LINGER_SECONDS,
        **settings,
    )


def max_connections() -> int:
    """A quarter of the files that the process may open is kept for other uses."""
    if sys.platform == "win32":
        return 500  # `select` takes 512
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if files == resource.RLIM_INFINITY else min(4096, files * 3 // 4)


class _Connection(H11Protocol):
    """Of uvicorn's class it uses only what every asyncio protocol has."""

    def __init__(self, connections: dict[Any, "_Connection"], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._all = connections
        self._requests = 0  # under way
        self.note_request(0)

    def note_request(self, change: int) -> None:
        self._requests += change
        self._last_busy = time.monotonic()
        self._idle_seconds = 0.0  # counted in checks, so that a pause of the server is not held against the client

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._transport = transport
        self._ends = tuple(tuple(transport.get_extra_info(end) or ())[:2] for end in ("peername", "sockname"))
        self._all[self._ends] = self
        self._check_later()
        if len(self._all) > max_connections():
            idle = [other for other in self._all.values() if not other._is_busy]
            oldest = min(idle, key=lambda other: other._last_busy)  # this one, if all others are busy
            del self._all[oldest._ends]
            oldest._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._all.pop(self._ends, None)
        super().connection_lost(exc)

    @property
    def _is_busy(self) -> bool:
        return bool(self._requests) and not self._transport.is_closing()

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._idle_seconds += 0 if self._is_busy else CHECK_SECONDS
        if self._idle_seconds > LINGER_SECONDS:
            self._transport.abort()
        elif self._idle_seconds >= IDLE_SECONDS:
            self._transport.close()
        self._check_later()
