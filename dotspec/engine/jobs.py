"""What the scheduler runs. Every job prefills a sequence. A `ReplyJob` then decodes, and a `Task` does other work."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dotspec.decoders.interfaces import IDecoder
from dotspec.decoders.sequence import Sequence
from dotspec.engine.scoring import logits_by_row, logprobs_of, score_choices, scoring_bytes
from dotspec.engine.text import TextListener
from dotspec.errors import DotspecError, OutOfMemoryError
from dotspec.kv_cache import PAGE
from dotspec.options import most_drafts
from dotspec.results import Chunk, TokenLogprob

READ_AHEAD = 8  # chunks that a stream may be ahead of its reader before it pauses


class Job:
    """Once it is submitted, its caller only reads it and sets `cancelled`. All else is the scheduler's to change."""

    reuses_prefix = True  # false if it needs every row of the prompt
    decoding = False  # its next step is a round
    paused = False
    rows = 0  # the most that it can have in its next round

    def __init__(self, decoder: IDecoder, sequence: Sequence, marks: Iterable[int] = ()) -> None:
        self.decoder = decoder
        self.sequence = sequence
        self.marks = {*marks, sequence.prompt_length}  # the lengths at which to take snapshots
        self.started = False
        self.done = False
        self.cancelled = False
        self.error: BaseException | None = None
        self.result: Any = None
        self.notify: Callable[[], object] = lambda: None  # called on the scheduler's thread when there is news
        self._needs: dict[tuple[int, int], int] = {}  # `need` is asked at every step, and changes once a page

    @property
    def prefill_left(self) -> int:
        """Tokens of the prompt, and after an eviction of the reply too."""
        sequence = self.sequence
        return max(sequence.prompt_length, len(sequence.tokens) - 1) - sequence.state.length

    @property
    def need(self) -> int:
        """The bytes of state that it may hold after its next step."""
        sequence = self.sequence
        size = -(-(len(sequence.tokens) + self.rows) // PAGE) * PAGE, self.rows
        if size not in self._needs:
            layouts = [sequence.state.layout, *(sequence.saved_state.layouts if sequence.saved_state else ())]
            self._needs = {size: sum(layout.bytes_for(*size) for layout in layouts)}
        return self._needs[size]

    def note_rows(self, hidden: np.ndarray) -> None:
        """The trunk has just prefilled these rows."""
        if progress := self.sequence.options.prompt_progress:
            total = self.sequence.prompt_length
            progress(min(self.sequence.state.length, total), total)

    def evict(self) -> None:
        """Give up its state. Prefilling again gives the same bits, so this costs only time."""
        self.started = False
        try:
            self.sequence.release()
        except MemoryError as error:
            self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        is_raw = isinstance(error, MemoryError) and not isinstance(error, DotspecError)
        self.error = OutOfMemoryError() if is_raw else error
        with contextlib.suppress(MemoryError):
            self.sequence.release()  # a slow reader, or the error's traceback, may hold this job for long
        self.done = True
        self.notify()


class ReplyJob(Job):
    def __init__(
        self, decoder: IDecoder, sequence: Sequence, listener: TextListener, marks: Iterable[int], streaming: bool
    ) -> None:
        super().__init__(decoder, sequence, marks)
        self.listener = listener
        self.streaming = streaming
        self.chunks: deque[Chunk] = deque()
        self.prompt_logprobs: list[TokenLogprob] | None = None if sequence.options.prompt_logprobs is None else []
        self._observes = bool(sequence.drafter and sequence.drafter.needs_every_row)
        self.reuses_prefix = self.prompt_logprobs is None and not self._observes
        self._sent = 0  # tokens of the reply that are in chunks

    @property
    def prefill_left(self) -> int:
        is_needed = self.sequence.options.max_tokens or self.prompt_logprobs is not None
        return super().prefill_left if is_needed else 0

    @property
    def decoding(self) -> bool:  # type: ignore[override]
        return len(self.sequence.tokens) > self.sequence.prompt_length and not self.prefill_left

    @property
    def rows(self) -> int:  # type: ignore[override]
        return min(1 + most_drafts(self.sequence.options.draft_tokens), self.sequence.room)

    @property
    def paused(self) -> bool:  # type: ignore[override]
        return len(self.chunks) >= READ_AHEAD

    def note_rows(self, hidden: np.ndarray) -> None:
        super().note_rows(hidden)
        if (known := self.prompt_logprobs) is not None:
            sequence = self.sequence
            first_row = sequence.state.length - len(hidden)
            following = sequence.tokens[len(known) + 1 : min(sequence.state.length + 1, sequence.prompt_length)]
            alternatives = sequence.options.prompt_logprobs or 0
            known += logprobs_of(self.decoder.model, hidden[len(known) - first_row :], following, alternatives)

    def evict(self) -> None:
        if self._observes:  # it would be told of the text twice
            self.end(OutOfMemoryError("Other requests needed this one's memory. Send it again."))
        else:
            super().evict()

    def publish(self, accepted: int) -> None:
        """Hand over what is new. So many of the new tokens were drafts."""
        if self.sequence.finished:
            self.result = self.sequence.completion()
            self.result.prompt_logprobs = self.prompt_logprobs
        if self.streaming:
            self.chunks.append(self._chunk(accepted))
            self.notify()
        if self.sequence.finished:
            self.end()

    def _chunk(self, accepted: int) -> Chunk:
        sequence = self.sequence
        chunk = self.listener.chunk(sequence.tokens[sequence.prompt_length + self._sent :], self.result)
        chunk.accepted = accepted
        chunk.logprobs = sequence.logprobs and sequence.logprobs[self._sent :]
        chunk.round = sequence.log.rounds[-1] if sequence.log.rounds else None
        chunk.prompt_logprobs = None if self._sent else self.prompt_logprobs
        self._sent += len(chunk.tokens)
        return chunk


class Task(Job):
    def step(self, rows: int) -> None:
        """After the prefill: make at most one pass, over at most so many rows, and `end` when the result is ready."""
        raise NotImplementedError


class RowsTask(Task):
    """Each token's hidden state, or its logits."""

    reuses_prefix = False

    def __init__(self, decoder: IDecoder, sequence: Sequence, as_logits: bool) -> None:
        super().__init__(decoder, sequence)
        self.marks.clear()
        self._as_logits = as_logits
        width = decoder.model.vocab_size if as_logits else decoder.model.dim
        self.result = np.empty((sequence.prompt_length, width), np.float32)

    def note_rows(self, hidden: np.ndarray) -> None:
        rows = logits_by_row(self.decoder.model, hidden) if self._as_logits else hidden
        for position, row in enumerate(rows, self.sequence.state.length - len(hidden)):
            self.result[position] = row

    def step(self, rows: int) -> None:
        self.end()


class ScoreTask(Task):
    """The log-probabilities of several continuations of one prompt."""

    def __init__(self, decoder: IDecoder, sequence: Sequence, marks: Iterable[int], choices: list[list[int]]) -> None:
        super().__init__(decoder, sequence, marks)
        self._choices = choices
        self._choice_bytes = scoring_bytes(decoder.model, choices)
        self._passes: Any = None  # the generator, once it has begun

    @property
    def need(self) -> int:
        return super().need + self._choice_bytes

    def step(self, rows: int) -> None:
        try:
            if not self._passes:
                self._passes = score_choices(self.decoder.model, self.sequence, self._choices)
                next(self._passes)
            self._passes.send(rows)
        except StopIteration as stop:
            self.result = stop.value
            self.end()

    def evict(self) -> None:
        self._passes = None
        super().evict()
