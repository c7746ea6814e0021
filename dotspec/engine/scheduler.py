"""Runs many requests at once: they join and leave between rounds, and share every pass over the weights.

The work happens on one thread, which exists only while there is some, and which Ctrl-C never reaches. Callers only
append to its inbox and set flags (waiting.py). Any of them may start a thread, but only the one that gets `_busy`
works, so there are never two.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from dotspec.decoders.prompts import first_tokens, read_prompts
from dotspec.decoders.verify import run_round
from dotspec.engine.jobs import Job, Request, Task
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.errors import DotspecError, OutOfMemoryError
from dotspec.kernels.shelter import spawn
from dotspec.models import CHUNK, Model

MOST_ACTIVE = 16  # jobs in a step; later ones wait their turn
SHARED_CHUNK = 64  # rows of prompt in a pass while other sequences are waiting for their next round
SNAPSHOT_EVERY = 2 * CHUNK  # tokens of a long prompt

_this_thread = threading.local()  # on a scheduler's thread, `model` is the one that it runs


class Scheduler:
    def __init__(self, model: Model, cache: PrefixCache, budget: int) -> None:
        self.model, self.cache, self.budget = model, cache, budget  # bytes for the states of all jobs
        self._inbox: deque[Job] = deque()
        self._jobs: list[Job] = []  # in order of arrival
        self._busy = threading.Lock()  # only a scheduler's thread takes it
        self._has_news = self._closed = False
        self._steps = 0

    # For callers.

    @property
    def calling_back(self) -> bool:
        """Whether the caller is a drafter, inside a round of this model."""
        return getattr(_this_thread, "model", None) is self.model

    @property
    def idle(self) -> bool:
        return not self._busy.locked()

    def submit(self, jobs: list[Job], notify: Callable[[], object]) -> None:
        for job in jobs:
            job.notify = notify
        self._inbox.extend(jobs)
        self.wake()

    def wake(self) -> None:
        self._has_news = True  # a thread that is leaving looks at this after it has let go of `_busy`
        if self.idle:
            spawn(self._serve, "dotspec-scheduler")

    def close(self) -> None:
        """End every job with an error, and wait for the step under way."""
        self._closed = True
        while not self.calling_back and (self._inbox or self._jobs or not self.idle):
            self.wake()
            time.sleep(0.002)
        self.cache.snapshots.clear()

    def after_fork(self) -> None:
        """In the child, which has no scheduler's thread. If that was at work, its jobs may be in any state."""
        was_at_work, self._busy = self._has_news or not self.idle, threading.Lock()
        for job in (*self._jobs, *self._inbox):
            if was_at_work and not job.done:
                job.error = DotspecError("This request was running when the process forked. Send it again.")
                job.done = True

    # On its own thread.

    def _serve(self) -> None:
        _this_thread.model = self.model
        while self._has_news and (busy := self._busy).acquire(blocking=False):
            try:
                self._has_news = False
                while self._try_a_step():
                    pass
            finally:
                busy.release()

    def _try_a_step(self) -> bool:
        if not (jobs := self._admit()):
            return False
        try:
            self.step(jobs)
        except MemoryError:  # the budget was too hopeful. The largest job ends, and the others read their texts again.
            self.cache.snapshots.clear()
            holding = [job for job in self._jobs if (job.started or job in jobs) and not job.done]
            holding.sort(key=lambda job: job.need)
            if holding:
                holding.pop().end(OutOfMemoryError())
            for job in holding:
                job.evict()
        except BaseException as error:  # the callers get it; the engine stays usable
            for job in jobs:
                if not job.done:
                    job.end(error)
        return True

    def _admit(self) -> list[Job]:
        """The jobs of the next step: the oldest that fit. Others keep their states only in the room that is left."""
        while self._inbox:
            self._jobs.append(self._inbox[0])
            self._inbox.popleft()
        needs = {job: job.need for job in self._jobs if not job.done and not job.cancelled}
        for job, need in needs.items():
            if self._closed:
                job.end(DotspecError("The engine was closed."))
            elif need > self.budget:
                job.end(OutOfMemoryError.past_budget(need, self.budget))
        self._jobs = [job for job in needs if not job.done]

        admitted, room = list[Job](), self.budget
        for job in self._jobs:
            if not job.paused:
                if len(admitted) == MOST_ACTIVE or needs[job] > room:
                    break  # nobody overtakes it, or a large job might wait for ever
                admitted.append(job)
                room -= needs[job]
        for job in [job for job in self._jobs if job.started and job not in admitted]:
            if needs[job] <= room:
                room -= needs[job]
                continue
            job.evict()
            if job.paused:  # or a slow reader would push the others out whenever it came back
                self._jobs = [*(other for other in self._jobs if other is not job), job]
        return admitted

    def step(self, jobs: list[Job]) -> None:
        """A pass over some prompts, one for a task, and a round for the sequences that were already replying."""
        self._steps += 1
        requests, tasks = [job for job in jobs if isinstance(job, Request)], [j for j in jobs if isinstance(j, Task)]
        replying = [request for request in requests if request.replying]
        rows = SHARED_CHUNK if replying else CHUNK
        if reading := [request for request in requests if not request.replying]:
            self._read(reading, rows)
        if tasks:
            tasks[self._steps % len(tasks)].step(rows)
        if replying:
            # Very deep drafts do not fit one pass. They take turns, and the others have a round in every step.
            shallow, *deep = _passes(replying)
            self._round(shallow)
            if deep:
                self._round(deep[self._steps % len(deep)])

    def _round(self, requests: list[Request]) -> None:
        results = run_round(self.model, [request.turn for request in requests])
        for request, result in zip(requests, results, strict=True):
            self._report(request, result.accepted)

    def _read(self, requests: list[Request], rows: int) -> None:
        counts = self._share(requests, rows)
        read = read_prompts(self.model, [request.turn for request in counts], list(counts.values())) if counts else []
        for request, hidden in zip(counts, read, strict=True):
            request.note_rows(self.model, hidden)
            if request.sequence.state.length in request.marks and not request.sequence.error:
                self.cache.save(request.sequence)
        ready = [request for request in requests if not request.unread and not request.replying]
        if picking := [request.sequence for request in ready if not request.sequence.finished]:
            first_tokens(self.model, picking)
        for request in requests:
            if request in ready or request.sequence.error:
                self._report(request)

    def _share(self, requests: list[Request], rows: int) -> dict[Request, int]:
        """Half of the rows are the oldest prompt's, so that it is read however many others come.

        The shortest have the rest, so that a quick question does not wait for a long document.
        """
        counts, oldest = dict[Request, int](), requests[0]
        for request, most in [(oldest, rows // 2), *((r, rows) for r in sorted(requests, key=lambda r: r.unread))]:
            if rows and not request.started:
                self._start(request)
            given = counts.get(request, 0)
            position = request.sequence.state.length
            to_mark = min((mark - position for mark in request.marks if mark > position), default=request.unread)
            if more := min(most, rows, min(request.unread, to_mark) - given):
                counts[request], rows = given + more, rows - more
        return counts

    def _start(self, request: Request) -> None:
        request.started, sequence = True, request.sequence
        request.marks.update(range(SNAPSHOT_EVERY, request.prompt_length, SNAPSHOT_EVERY))
        if request.prompt_logprobs is None and len(sequence.tokens) == request.prompt_length:
            shared = self.cache.restore(sequence)
            if shared - sequence.state.length >= SHARED_CHUNK // 2:  # two texts part here, so a third may as well
                request.marks.add(shared)

    def _report(self, request: Request, accepted: int = 0) -> None:
        sequence = request.sequence
        try:
            if sequence.finish_reason and not sequence.error:
                self.cache.save(sequence)  # the next turn of a chat starts with all this
        except MemoryError:
            self.cache.snapshots.clear()
        request.publish(accepted)


def _passes(requests: list[Request]) -> list[list[Request]]:
    """Groups of at most CHUNK rows, the shallowest drafts first."""
    groups, room = list[list[Request]](), 0
    for request in sorted(requests, key=lambda request: request.rows):
        if request.rows > room:
            groups, room = [*groups, []], CHUNK
        groups[-1].append(request)
        room -= request.rows
    return groups
