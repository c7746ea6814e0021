"""Work that must stay off the event loop.

The loop only moves bytes and encodes small events. Whatever grows with the request (parsing, rendering, tokenizing,
compiling a grammar, writing a whole reply) runs on a new thread. In a pool, slow requests would hold up quick ones, and
the process's exit.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class RequestThreads:
    """One request's work, a piece at a time. A thread cannot be cancelled, so it may outlive the request."""

    def __init__(self, turns: asyncio.Semaphore) -> None:
        self.is_heavy = False
        self._turns = turns
        self._latest: asyncio.Future[Any] | None = None

    async def prepare(self, function: Callable[..., T], *arguments: Any) -> T:
        """`run`, after waiting for a turn if the request is heavy."""
        if not self.is_heavy:
            return await self.run(function, *arguments)
        await self._turns.acquire()
        try:
            return await self.run(function, *arguments)
        finally:
            self.after_all(self._turns.release)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="dotspec-request", daemon=True).start()
        self._latest = future = asyncio.wrap_future(outcome)
        future.add_done_callback(asyncio.Future.exception)  # or asyncio logs it, if the client has left
        await asyncio.wait([future])  # which, when cancelled, leaves the future alone
        return future.result()

    def after_all(self, callback: Callable[[], None]) -> None:
        """Call back now, or when the thread under way has ended."""
        if self._latest and not self._latest.done():
            self._latest.add_done_callback(lambda _: callback())
        else:
            callback()
