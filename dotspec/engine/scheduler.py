"""Runs many requests at once: they join and leave between rounds, and share every pass over the weights.

The work happens on one thread, which exists only while there is some. Callers wait for chunks, so Ctrl-C or a dropped
stream never interrupts a round: it marks the job as cancelled, and the next step leaves it out.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from dotspec.decoders.interfaces import Turn
from dotspec.decoders.prompts import first_tokens, read_prompts
from dotspec.decoders.verify import run_round
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.errors import DotspecError
from dotspec.models import CHUNK, Model
from dotspec.results import Chunk

MOST_ACTIVE = 16  # sequences in a batch; later ones wait their turn
SHARED_CHUNK = 64  # rows of prompt in a pass while other sequences are waiting for their next round
READ_AHEAD = 8  # chunks that a stream may be ahead of its reader before it pauses
SNAPSHOT_EVERY = 2 * CHUNK  # tokens of a long prompt

_this_thread = threading.local()  # on a scheduler's thread, `model` is the one that it runs


class Job:
    """A request as the scheduler sees it. `notify` is called, on the scheduler's thread, when there is news."""

    def __init__(self, turn: Turn, marks: tuple[int, ...], streaming: bool) -> None:
        self.turn, self.sequence, self.streaming = turn, turn.sequence, streaming
        self.prompt_length = len(self.sequence.tokens)
        # Where to take snapshots: the template's marks, the prompt's end, and now and then on the way.
        self.marks = {*marks, self.prompt_length, *range(SNAPSHOT_EVERY, self.prompt_length, SNAPSHOT_EVERY)}
        self.chunks: deque[Chunk] = deque()
        self.sent = self.prompt_length
        self.started = self.done = self.cancelled = False
        self.notify: Callable[[], object] = lambda: None

    @property
    def reading(self) -> bool:
        return len(self.sequence.tokens) == self.prompt_length

    @property
    def paused(self) -> bool:
        return len(self.chunks) >= READ_AHEAD and not self.cancelled

    def publish(self, accepted: int = 0) -> None:
        sequence = self.sequence
        if self.streaming and not sequence.error:
            logprobs = sequence.logprobs and sequence.logprobs[self.sent - self.prompt_length :]
            chunk = Chunk(*sequence.reply.take(), sequence.tokens[self.sent :], accepted, logprobs)
            chunk.round = sequence.rounds[-1] if sequence.rounds else None
            if sequence.finished:
                chunk.finish_reason, chunk.stats = sequence.finish_reason, sequence.stats
                chunk.tool_calls = sequence.reply.tool_calls
            self.sent = len(sequence.tokens)
            self.chunks.append(chunk)
        self.done = sequence.finished
        if self.streaming or self.done:
            self.notify()


class Scheduler:
    def __init__(self, model: Model, cache: PrefixCache) -> None:
        self.model, self.cache = model, cache
        self.thread: threading.Thread | None = None
        self._jobs: list[Job] = []  # in order of arrival
        self._lock = threading.Lock()  # for the two fields above
        self._closed = False

    @property
    def calling_back(self) -> bool:
        """Whether the caller is a drafter, inside a round of this model."""
        return getattr(_this_thread, "model", None) is self.model

    def submit(self, jobs: list[Job]) -> None:
        with self._lock:
            self._jobs += jobs
        self.wake()

    def cancel(self, jobs: list[Job]) -> None:
        """Safe in a finalizer, which may run on any thread at any time: it takes no lock."""
        for job in jobs:
            job.cancelled = True

    def wake(self) -> None:
        with self._lock:
            if self._jobs and not (self.thread and self.thread.is_alive()):
                self.thread = threading.Thread(target=self._run, name="dotspec-scheduler")
                self.thread.start()

    def close(self) -> None:
        self._closed = True
        self.wake()
        if (thread := self.thread) and thread is not threading.current_thread():
            thread.join()
        self.cache.snapshots.clear()

    def _run(self) -> None:
        _this_thread.model = self.model
        while jobs := self._next_batch():
            try:
                if self._closed:
                    raise DotspecError("The engine was closed.")
                self.step(jobs)
            except BaseException as error:  # the callers get it; the engine stays usable
                for job in jobs:
                    if not job.done:
                        job.sequence.error = error
                        job.publish()

    def _next_batch(self) -> list[Job]:
        with self._lock:
            self._jobs = [job for job in self._jobs if not job.done and not job.cancelled]
            jobs = [job for job in self._jobs if self._closed or not job.paused][:MOST_ACTIVE]
            if not jobs:
                self.thread = None
            return jobs

    def step(self, jobs: list[Job]) -> None:
        """One pass over some prompts' next tokens, then one round for the sequences that were already replying."""
        replying = [job for job in jobs if not job.reading]
        self._read([job for job in jobs if job.reading], SHARED_CHUNK if replying else CHUNK)
        if replying:
            results = run_round(self.model, [job.turn for job in replying])
            for job, result in zip(replying, results, strict=True):
                self._report(job, result.accepted)

    def _read(self, jobs: list[Job], rows: int) -> None:
        counts: dict[Job, int] = {}
        # The shortest first, so that a quick question does not wait for a long document.
        for job in sorted(jobs, key=lambda job: job.prompt_length - job.sequence.state.length):
            if not rows:
                break
            if not job.started:
                self._start(job)
            position = job.sequence.state.length
            if position < job.prompt_length and not job.sequence.finished:
                counts[job] = min(rows, min(mark for mark in job.marks if mark > position) - position)
                rows -= counts[job]
        if counts:
            read_prompts(self.model, [job.turn for job in counts], list(counts.values()))
        for job in counts:
            if job.sequence.state.length in job.marks and not job.sequence.error:
                self.cache.save(job.sequence)
        ready = [job for job in jobs if job.sequence.state.length == job.prompt_length and not job.sequence.finished]
        if ready:
            first_tokens(self.model, [job.sequence for job in ready])
        for job in jobs:
            if job in ready or job.sequence.finished:
                self._report(job)

    def _start(self, job: Job) -> None:
        job.started = True
        shared = self.cache.restore(job.sequence)
        if shared - job.sequence.state.length >= SHARED_CHUNK // 2:  # two texts part here, so a third may as well
            job.marks.add(shared)

    def _report(self, job: Job, accepted: int = 0) -> None:
        if job.sequence.finish_reason and not job.sequence.error:
            self.cache.save(job.sequence)  # the next turn of a chat starts with all this
        job.publish(accepted)
