"""Runs many requests at once: they join and leave between rounds, and share every pass over the weights.

The work happens on one thread, which exists only while there is some, and which Ctrl-C never reaches. Callers only
append to its inbox and set flags (waiting.py). Any of them may start a thread, but only the one that gets `_busy`
works, so there are never two.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from dotspec.decoders.interfaces import IDecoder
from dotspec.decoders.sequence import failing_alone
from dotspec.engine.jobs import Job, ReplyJob, Task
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
        self.model = model
        self.cache = cache
        self.budget = budget  # bytes for the states of all jobs
        self._inbox: deque[Job] = deque()
        self._jobs: list[Job] = []  # in order of arrival
        self._busy = threading.Lock()  # only a scheduler's thread takes it
        self._has_news = False
        self._closed = False
        self._steps = 0

    # For callers.

    @property
    def calling_back(self) -> bool:
        """Whether the caller is a drafter, inside a round of this model."""
        return getattr(_this_thread, "model", None) is self.model

    @property
    def idle(self) -> bool:
        return not self._busy.locked()

    def submit(self, jobs: Sequence[Job], notify: Callable[[], object]) -> None:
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
        self.cache.clear()

    def after_fork(self) -> None:
        """In the child, which has no scheduler's thread. If that was at work, its jobs may be in any state."""
        was_at_work = self._has_news or not self.idle
        self._busy = threading.Lock()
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
        except MemoryError:  # the budget was too hopeful. The largest job ends, and the others prefill again.
            self.cache.clear()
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

        admitted: list[Job] = []
        room = self.budget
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
        self.cache.make_room(room)
        return admitted

    def step(self, jobs: list[Job]) -> None:
        """A prefill pass, a pass for one task, and a round for the sequences that were already decoding."""
        self._steps += 1
        rows = SHARED_CHUNK if any(job.decoding for job in jobs) else CHUNK
        for decoder in dict.fromkeys(job.decoder for job in jobs):  # nearly always one
            own = [job for job in jobs if job.decoder is decoder]
            decoding = [job for job in own if job.decoding]
            if others := [job for job in own if not job.decoding]:
                self._prefill(decoder, others, rows)
                self._after_prefill(decoder, others, rows)
            if decoding:
                # Very deep drafts do not fit one pass. They take turns, and the others have a round in every step.
                shallow, *deep = _passes(decoding)
                self._decode(decoder, shallow)
                if deep:
                    self._decode(decoder, deep[self._steps % len(deep)])

    def _decode(self, decoder: IDecoder, jobs: list[Job]) -> None:
        records = decoder.step({job.sequence: job.sequence.options.draft_tokens for job in jobs})
        for job in jobs:
            self._report(job, records[job.sequence].accepted if job.sequence in records else 0)

    def _prefill(self, decoder: IDecoder, jobs: list[Job], rows: int) -> None:
        if not (counts := self._share(jobs, rows)):
            return
        hidden = decoder.prefill({job.sequence: count for job, count in counts.items()})
        for job in counts:
            with failing_alone(job.sequence):
                job.note_rows(hidden[job.sequence])
            if job.sequence.error:
                job.end(job.sequence.error)
            elif job.sequence.state.length in job.marks:
                self.cache.save(job.sequence)

    def _after_prefill(self, decoder: IDecoder, jobs: list[Job], rows: int) -> None:
        """Replies get their first token, and one task takes a pass."""
        ready = [job for job in jobs if not job.done and not job.prefill_left and not job.decoding]
        replies = [job for job in ready if isinstance(job, ReplyJob)]
        if beginning := [job.sequence for job in replies if not job.sequence.finished]:
            decoder.begin_replies(beginning)
        for reply in replies:
            self._report(reply)
        if tasks := [job for job in ready if isinstance(job, Task)]:
            task = tasks[self._steps % len(tasks)]
            try:
                task.step(rows)
            except Exception as error:  # it shares no pass, so it fails alone
                task.end(error)

    def _share(self, jobs: list[Job], rows: int) -> dict[Job, int]:
        """Each prompt's rows in a prefill pass. Half are the oldest prompt's, so that it ends however many others come.

        The shortest have the rest, so that a quick question does not wait for a long document.
        """
        waiting = [job for job in jobs if job.prefill_left]
        turns = [(job, rows // 2) for job in waiting[:1]]
        turns += [(job, rows) for job in sorted(waiting, key=lambda job: job.prefill_left)]
        counts: dict[Job, int] = {}
        for job, most in turns:
            if rows and not job.started:
                self._start(job)
            given = counts.get(job, 0)
            position = job.sequence.state.length
            to_mark = min((mark - position for mark in job.marks if mark > position), default=job.prefill_left)
            if more := min(most, rows, min(job.prefill_left, to_mark) - given):
                counts[job] = given + more
                rows -= more
        return counts

    def _start(self, job: Job) -> None:
        job.started = True
        sequence = job.sequence
        if job.marks:
            job.marks.update(range(SNAPSHOT_EVERY, sequence.prompt_length, SNAPSHOT_EVERY))
        if job.reuses_prefix and len(sequence.tokens) == sequence.prompt_length:
            branch = self.cache.restore(sequence)
            if branch - sequence.state.length >= SHARED_CHUNK // 2:  # two texts part here, so a third may as well
                job.marks.add(branch)

    def _report(self, job: Job, accepted: int = 0) -> None:
        assert isinstance(job, ReplyJob)
        if job.sequence.error:
            return job.end(job.sequence.error)
        try:
            if job.sequence.finished:
                self.cache.save(job.sequence)  # the next turn of a chat starts with all this
        except MemoryError:
            self.cache.clear()
        job.publish(accepted)


def _passes(jobs: list[Job]) -> list[list[Job]]:
    """Groups of at most CHUNK rows, the shallowest drafts first."""
    groups: list[list[Job]] = []
    room = 0
    for job in sorted(jobs, key=lambda job: job.rows):
        if job.rows > room:
            groups.append([])
            room = CHUNK
        groups[-1].append(job)
        room -= job.rows
    return groups
