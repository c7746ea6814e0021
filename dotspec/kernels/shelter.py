"""Work that Ctrl-C must not interrupt runs on a thread of its own, since Python raises it only on the main one.

The hand-over must be safe too. `Thread.start`, `Event`, `Condition` and `Semaphore` are Python code around a lock,
which an interrupt can leave held. So the caller's side is made of single calls into C: each happens or does not.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(function: Callable[[], object], name: str) -> None:
    """Start a thread, which the process waits for at its exit."""

    def start() -> None:
        try:
            threading.Thread(target=function, name=name, daemon=False).start()
        except RuntimeError:  # the process may have no more threads, and the caller is past hearing of it
            function()

    _thread.start_new_thread(start, ())


def doze(news: "SimpleQueue[Any]") -> None:
    """Wait for news, but not for long: on Windows, Ctrl-C does not end a wait."""
    with contextlib.suppress(Empty):
        news.get(timeout=0.1)


def sheltered(function: Callable[[], T], name: str) -> T:
    """`function()`, which runs to its end even if the caller is interrupted."""
    results: list[T] = []
    errors: list[BaseException] = []
    news: SimpleQueue[None] = SimpleQueue()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        news.put(None)

    spawn(run, name)
    while not results:
        if errors:
            raise errors.pop()
        doze(news)
    return results[0]
