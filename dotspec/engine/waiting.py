"""The caller's side of a job: hand it over, wait for news, and cancel it on the way out.

Ctrl-C may arrive between any two operations here. None takes a lock or changes what another request uses, so the worst
that it can do is to leave a job running for nobody.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

from dotspec.engine.jobs import READ_AHEAD, Job, ReplyJob
from dotspec.engine.scheduler import MOST_ACTIVE, Scheduler
from dotspec.kernels.shelter import doze
from dotspec.results import Chunk

J = TypeVar("J", bound=Job)
T = TypeVar("T")

WINDOW = 2 * MOST_ACTIVE  # jobs of one call at a time, so that a huge batch fills neither memory nor the queue


def complete(scheduler: Scheduler, jobs: Iterable[J], result_of: Callable[[J], T], window: int = WINDOW) -> list[T]:
    """`result_of` each job, which is called as the job ends."""
    news: SimpleQueue[None] = SimpleQueue()
    numbered = enumerate(jobs)
    running: dict[int, J] = {}
    results: dict[int, T] = {}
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
                results[number] = result_of(running.pop(number))
    finally:
        for job in running.values():
            job.cancelled = True


def follow(scheduler: Scheduler, job: ReplyJob) -> Generator[Chunk, None, None]:
    news: SimpleQueue[None] = SimpleQueue()
    try:
        scheduler.submit([job], functools.partial(news.put, None))
        while not job.done or job.chunks:
            doze(news)
            for chunk in _next_chunk(scheduler, job):
                if chunk.finish_reason:
                    job.listener.checked(job.result)
                yield chunk
    finally:  # also when the stream is dropped
        job.cancelled = True
    _raise_error(job)


async def follow_async(scheduler: Scheduler, job: ReplyJob) -> AsyncIterator[Chunk]:
    news = asyncio.Semaphore(0)
    loop = asyncio.get_running_loop()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            loop.call_soon_threadsafe(news.release)

    try:
        scheduler.submit([job], notify)
        while not job.done or job.chunks:
            await news.acquire()
            for chunk in _next_chunk(scheduler, job):
                if chunk.finish_reason:
                    await _check(job)
                yield chunk
    finally:
        job.cancelled = True
    _raise_error(job)


async def _check(job: ReplyJob) -> None:
    """On a thread of its own. In asyncio's pool, a few slow schemas would hold up every other reply."""
    if job.listener.check.is_needed:
        own = ThreadPoolExecutor(1)
        checking = asyncio.wrap_future(own.submit(job.listener.checked, job.result))
        own.shutdown(wait=False)
        await checking


def _next_chunk(scheduler: Scheduler, job: ReplyJob) -> list[Chunk]:
    chunks = [job.chunks.popleft()] if job.chunks else []
    if len(job.chunks) == READ_AHEAD - 1 and not job.done:  # it may have paused for its reader
        scheduler.wake()
    return chunks


def _raise_error(job: Job) -> None:
    if job.error:
        raise job.error
