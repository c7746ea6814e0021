"""What the scheduler runs: a `Request` for a reply, or a `Task`, which is any other use of the model."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from dotspec.decoders.interfaces import Turn
from dotspec.drafters.planner import DEEPEST
from dotspec.engine.prefix_cache import saved_state
from dotspec.engine.scoring import logprobs_of
from dotspec.errors import DotspecError, OutOfMemoryError
from dotspec.kv_cache import PAGE
from dotspec.models import Model
from dotspec.options import MAX_DEPTH
from dotspec.results import Chunk, TokenLogprob

READ_AHEAD = 8  # chunks that a stream may be ahead of its reader before it pauses


class Job:
    """Once it is submitted, its caller only reads it and sets `cancelled`. All else is the scheduler's to change."""

    def __init__(self) -> None:
        self.started = self.done = self.cancelled = False
        self.error: BaseException | None = None
        self.result: Any = None
        self.notify: Callable[[], object] = lambda: None  # called on the scheduler's thread when there is news

    @property
    def need(self) -> int:
        """The bytes of state that it may hold after its next step."""
        raise NotImplementedError

    @property
    def paused(self) -> bool:
        return False

    def evict(self) -> None:
        """Give up its state. Reading the text again gives the same bits, so this costs only time."""
        raise NotImplementedError

    def end(self, error: BaseException | None = None) -> None:
        is_raw = isinstance(error, MemoryError) and not isinstance(error, DotspecError)
        self.error = OutOfMemoryError() if is_raw else error
        self.done = True
        self.notify()


class Task(Job):
    """`work()` is a generator that is sent a number of rows, makes one pass over at most so many, and yields."""

    def __init__(self, work: Callable[[], Generator[None, int, Any]], need: int) -> None:
        super().__init__()
        self._work, self._steps, self._need = work, work(), need

    @property
    def need(self) -> int:
        return self._need

    def step(self, rows: int) -> None:
        try:
            if not self.started:
                self.started = True
                next(self._steps)
            self._steps.send(rows)
        except StopIteration as stop:
            self.result = stop.value
            self.end()
        except Exception as error:  # it shares no pass, so it fails alone
            self.end(error)

    def evict(self) -> None:
        self.started, self._steps = False, self._work()


class Request(Job):
    def __init__(self, turn: Turn, marks: tuple[int, ...], streaming: bool = False, keeps_state: bool = False) -> None:
        """With `keeps_state` the prompt is read even if no reply is wanted, and the state outlives the request."""
        super().__init__()
        self.turn, self.sequence, self.streaming, self.keeps_state = turn, turn.sequence, streaming, keeps_state
        self.prompt_length = self.sent = len(self.sequence.tokens)
        self.marks = {*marks, self.prompt_length}  # where to take snapshots
        self.chunks: deque[Chunk] = deque()
        options = self.sequence.options
        self.prompt_logprobs: list[TokenLogprob] | None = None if options.prompt_logprobs is None else []
        self._reads = bool(options.max_tokens) or keeps_state or self.prompt_logprobs is not None
        self._depth = DEEPEST if options.draft_tokens == "auto" else min(options.draft_tokens, MAX_DEPTH)
        saved = saved_state(self.sequence)
        self._layouts = [self.sequence.state.layout, *(saved.layouts if saved else ())]
        self._sized, self._need = (0, 0), 0  # it is asked at every step, and changes once a page

    @property
    def unread(self) -> int:
        """Tokens to read before its next round: of the prompt, and after an eviction of the reply too."""
        length = max(self.prompt_length, len(self.sequence.tokens) - 1)
        return length - self.sequence.state.length if self._reads else 0

    @property
    def replying(self) -> bool:
        return len(self.sequence.tokens) > self.prompt_length and not self.unread

    @property
    def rows(self) -> int:
        """The most that it can have in its next round."""
        return min(1 + self._depth, self.sequence.room)

    @property
    def need(self) -> int:
        if (size := (-(-(len(self.sequence.tokens) + self.rows) // PAGE) * PAGE, self.rows)) != self._sized:
            self._sized, self._need = size, sum(layout.bytes_for(*size) for layout in self._layouts)
        return self._need

    @property
    def paused(self) -> bool:
        return len(self.chunks) >= READ_AHEAD

    def note_rows(self, model: Model, hidden: np.ndarray) -> None:
        """The trunk has just read these rows of the text."""
        if (known := self.prompt_logprobs) is not None:
            sequence = self.sequence
            start, end = sequence.state.length - len(hidden), min(sequence.state.length + 1, self.prompt_length)
            following = sequence.tokens[len(known) + 1 : end]
            known += logprobs_of(model, hidden[len(known) - start :], following, sequence.options.prompt_logprobs or 0)

    def evict(self) -> None:
        if (drafter := self.sequence.drafter) and drafter.needs_every_row:  # it would be told of the text twice
            return self.end(OutOfMemoryError("Other requests needed this one's memory. Send it again."))
        self.started = False
        try:
            self._forget()
        except MemoryError as error:
            self.end(error)

    def publish(self, accepted: int = 0) -> None:
        sequence = self.sequence
        if sequence.error:
            return self.end(sequence.error)
        if self.streaming:
            self.chunks.append(self._chunk(accepted))
            self.sent = len(sequence.tokens)
            self.notify()
        if sequence.finished:
            self.result = sequence.completion()
            self.result.prompt_logprobs = self.prompt_logprobs
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        super().end(error)
        if error or not self.keeps_state:  # a slow reader, or the error's traceback, may hold this job for long
            with contextlib.suppress(MemoryError):
                self._forget()

    def _forget(self) -> None:
        sequence, drafter = self.sequence, self.sequence.drafter
        sequence.untold, sequence.last_pass = [], None
        sequence.state.clear()
        if drafter and drafter.saved:
            sequence.drafters[drafter] = drafter.create_state(sequence.tokens, sequence.options)

    def _chunk(self, accepted: int) -> Chunk:
        sequence, reply = self.sequence, self.sequence.reply
        logprobs = sequence.logprobs and sequence.logprobs[self.sent - self.prompt_length :]
        chunk = Chunk(*reply.take(), sequence.tokens[self.sent :], accepted, logprobs)
        chunk.call_deltas = reply.take_calls()
        chunk.round = sequence.rounds[-1] if sequence.rounds else None
        if self.sent == self.prompt_length:
            chunk.prompt_logprobs = self.prompt_logprobs
        if sequence.finished:
            chunk.finish_reason, chunk.stats = sequence.finish_reason, sequence.stats
            chunk.tool_calls, chunk.stop_string = reply.tool_calls, reply.stop_string
        return chunk
