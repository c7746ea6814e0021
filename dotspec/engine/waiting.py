"""The caller's side of a job: hand it over, wait for news, and cancel it on the way out.

Ctrl-C may arrive between any two operations here. None takes a lock or changes what another request uses, so the worst
that it can do is to leave a job running for nobody.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from dotspec.engine.jobs import READ_AHEAD, Job, Request
from dotspec.engine.scheduler import MOST_ACTIVE, Scheduler
from dotspec.kernels.shelter import doze
from dotspec.results import Chunk

WINDOW = 2 * MOST_ACTIVE  # jobs of one call at a time, so that a huge batch fills neither memory nor the queue


def complete(scheduler: Scheduler, jobs: Iterable[Job], window: int = WINDOW) -> list[Any]:
    """Each job's result."""
    news: SimpleQueue[None] = SimpleQueue()
    numbered, running, results = enumerate(jobs), dict[int, Job](), dict[int, Any]()
    try:
        while True:
            new = dict(itertools.islice(numbered, window - len(running)))
            running |= new
            if not running:
                return [results[number] for number in range(len(results))]
            if new:
                scheduler.submit(list(new.values()), functools.partial(news.put, None))
            doze(news)
            for number in [number for number, job in running.items() if job.done]:
                _raise_error(running[number])
                results[number] = running.pop(number).result
    finally:
        for job in running.values():
            job.cancelled = True


def follow(scheduler: Scheduler, request: Request) -> Iterator[Chunk]:
    news: SimpleQueue[None] = SimpleQueue()
    try:
        scheduler.submit([request], functools.partial(news.put, None))
        while not request.done or request.chunks:
            doze(news)
            yield from _next_chunk(scheduler, request)
    finally:  # also when the stream is dropped
        request.cancelled = True
    _raise_error(request)


async def follow_async(scheduler: Scheduler, request: Request) -> AsyncIterator[Chunk]:
    news, loop = asyncio.Semaphore(0), asyncio.get_running_loop()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            loop.call_soon_threadsafe(news.release)

    try:
        scheduler.submit([request], notify)
        while not request.done or request.chunks:
            await news.acquire()
            for chunk in _next_chunk(scheduler, request):
                yield chunk
    finally:
        request.cancelled = True
    _raise_error(request)


def _next_chunk(scheduler: Scheduler, request: Request) -> list[Chunk]:
    chunks = [request.chunks.popleft()] if request.chunks else []
    if len(request.chunks) == READ_AHEAD - 1 and not request.done:  # it may have paused for its reader
        scheduler.wake()
    return chunks


def _raise_error(job: Job) -> None:
    if job.error:
        raise job.error
