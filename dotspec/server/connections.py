"""Closes connections that have no request under way, so that they cannot use up the process's open files.

uvicorn times out only a connection that stays silent after a reply. One that never sends, or never finishes its
headers, or leaves the end of a reply unread, would stay for ever.
"""

import asyncio
import sys
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 5.0  # for the whole of a request's headers, as long as uvicorn's keep-alive
LINGER_SECONDS = 60.0  # for a client to read what is left when its connection is closed
CHECK_SECONDS = 1.0


def max_connections() -> int:
    """A quarter of the files that the process may open is kept for other uses."""
    if sys.platform == "win32":
        return 500  # `select` takes 512
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if files == resource.RLIM_INFINITY else min(4096, files * 3 // 4)


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._mark_busy()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        if len(self.connections) > max_connections():
            idle = [other for other in self.connections if isinstance(other, Connection) and not other._is_busy]
            oldest = min(idle, key=lambda other: other._last_busy)  # this one, if all others are busy
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._mark_busy()
        super().on_response_complete()

    @property
    def _is_busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete and not self.transport.is_closing()

    def _mark_busy(self) -> None:
        self._last_busy = time.monotonic()
        self._idle_seconds = 0.0  # counted in checks, so that a pause of the server is not held against the client

    def _check(self) -> None:
        self._idle_seconds += CHECK_SECONDS
        if self._is_busy:
            self._mark_busy()
        elif self._idle_seconds > LINGER_SECONDS:
            self.transport.abort()
        elif self._idle_seconds > IDLE_SECONDS:
            self.transport.close()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
