"""The public face: `load`, and the engine that it returns. docs/API.md is the reference."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import numpy as np

from dotspec.chat import KEYWORDS, ChatPrompt, ChatTemplate, ReplyForm
from dotspec.decoders.choice import Decoders
from dotspec.engine.loading import Plan, Progress, Source, plan
from dotspec.engine.machine import default_threads
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.engine.scheduler import Job, Scheduler
from dotspec.errors import DotspecError, RequestError
from dotspec.kernels.tape import Backend
from dotspec.models import CHUNK, Feed, Model
from dotspec.options import Options, whole_number
from dotspec.results import Chunk, Completion

Prompt = str | list[int]
Messages = list[dict[str, Any]]


def load(
    model: Source,
    *,
    draft: Source | None = None,
    head: Source | None = None,
    mtp: bool | str = "auto",
    threads: int | None = None,
    context: int | None = None,
    backend: str = "numba",
    chat_template: str | None = None,
    progress: Progress | None = None,
    cache_bytes: int | None = None,
) -> Engine:
    """Open a GGUF file, "hf:OWNER/REPO:QUANT" or "fable". `draft` is a draft model, and `head` lends an MTP head."""
    if backend not in ("numba", "numpy"):
        raise RequestError(f'backend must be "numba" or "numpy", not {backend!r}.')
    threads = default_threads() if threads is None else whole_number("threads", threads, 1, 1024)
    context = context if context is None else whole_number("context", context, 1)
    cache_bytes = cache_bytes if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0)
    if not isinstance(chat_template, str | None) or not (progress is None or callable(progress)):
        raise RequestError("chat_template must be Jinja source, and progress a function of (done, total).")
    planned = plan(model, draft, mtp, Backend(threads, compiled=backend == "numba"), head)
    planned.model.context = context or planned.model.context
    planned.load(progress)
    return Engine(planned, chat_template, default_cache_bytes(planned) if cache_bytes is None else cache_bytes)


def default_cache_bytes(planned: Plan) -> int:
    """Room for a chat of 8,192 tokens with a few snapshots along it."""
    layouts = [model.layout for model in (planned.model, planned.draft_model) if model]
    return max(64 << 20, sum(layout.bytes_for(8192) + 5 * layout.bytes_for(64) for layout in layouts))


class Engine:
    """A loaded model. Any number of threads may use it at once, and their requests are batched."""

    def __init__(self, planned: Plan, chat_template: str | None, cache_bytes: int) -> None:
        model = planned.model
        self.tokenizer = model.tokenizer
        self.draft_model = planned.draft_model
        self._template = ChatTemplate(model.weights.file.metadata, self.tokenizer, chat_template)
        self._open: Scheduler | None = Scheduler(model, PrefixCache(cache_bytes))
        self._decoders: Decoders | None = Decoders(model, self.draft_model)

    @property
    def model(self) -> Model:
        return self._scheduler.model

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue raw text, or a list of token ids."""
        return self._complete([self._job(self._raw(prompt), options)])[0]

    def generate_batch(self, prompts: list[Prompt], **options: Any) -> list[Completion]:
        """Continue several prompts, which share each pass over the weights."""
        if not isinstance(prompts, list | tuple):
            raise RequestError(f"generate_batch takes a list of prompts, not {type(prompts).__name__}.")
        jobs = [self._job(self._raw(prompt), options) for prompt in prompts]
        if hasattr(options.get("drafter"), "observe"):  # it is told of one text at a time
            return [self._complete([job])[0] for job in jobs]
        return self._complete(jobs)

    def chat(
        self, messages: Messages, *, thinking: bool | None = None, tools: Any = None, **options: Any
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        options |= {"thinking": thinking, "tools": tools}
        return self._complete([self._job(self._render(messages, options), options)])[0]

    def stream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> Iterator[Chunk]:
        """Yield a chunk for each round. The request is checked now, and starts at the first `next`."""
        return self._follow(self._streaming_job(prompt_or_messages, options))

    def astream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> AsyncIterator[Chunk]:
        """`stream` for asyncio."""
        return self._follow_async(self._streaming_job(prompt_or_messages, options))

    def render(self, messages: Messages, **keywords: Any) -> list[int]:
        """The prompt that `chat` would read, given the same keywords."""
        tokens = self._render(messages, keywords).tokens
        Options.parse(keywords, self.model.vocab_size)
        return tokens

    def hidden(self, tokens: list[int]) -> np.ndarray:
        """The trunk's state after its final norm, for each token: (tokens, dim)."""
        model = self.model
        tokens, state = model.check_tokens(tokens), model.create_state()
        if len(tokens) > model.context:
            raise RequestError(f"{len(tokens):,} tokens do not fit the context of {model.context:,}.")
        chunks = [model.forward([Feed(state, tokens[at : at + CHUNK])]) for at in range(0, len(tokens), CHUNK)]
        return np.concatenate(chunks) if chunks else np.empty((0, model.dim), np.float32)

    def logits(self, tokens: list[int]) -> np.ndarray:
        """The scores of whatever may follow each token: (tokens, vocabulary)."""
        hidden = self.hidden(tokens)
        logits = np.empty((len(hidden), self.model.vocab_size), np.float32)
        for at in range(0, len(hidden), 32):
            logits[at : at + 32] = self.model.logits(hidden[at : at + 32])
        return logits

    def close(self) -> None:
        """End running requests with an error, stop the threads, and let go of the weights."""
        scheduler, self._open = self._open, None
        if scheduler:
            scheduler.close()
            scheduler.model.backend.close()
            self._decoders = self.draft_model = None

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # From a call to a job.

    @property
    def _scheduler(self) -> Scheduler:
        if (scheduler := self._open) is None:
            raise DotspecError("The engine is closed.")
        if scheduler.calling_back:  # a round must not wait for itself
            return Scheduler(scheduler.model, PrefixCache(0))
        return scheduler

    def _raw(self, prompt: Prompt) -> ChatPrompt:
        tokens = self.tokenizer.prompt(prompt) if isinstance(prompt, str) else self.model.check_tokens(prompt)
        return ChatPrompt(tokens, (), ReplyForm())

    def _render(self, messages: Any, options: dict[str, Any]) -> ChatPrompt:
        """Takes the template's keywords out of `options`."""
        return self._template.render(messages, **{name: options.pop(name) for name in KEYWORDS if name in options})

    def _streaming_job(self, given: Any, options: dict[str, Any]) -> Job:
        is_chat = isinstance(given, list | tuple) and any(isinstance(item, Mapping) for item in given[:1])
        return self._job(self._render(given, options) if is_chat else self._raw(given), options, streaming=True)

    def _job(self, prompt: ChatPrompt, given: dict[str, Any], streaming: bool = False) -> Job:
        if (decoders := self._decoders) is None:
            raise DotspecError("The engine is closed.")
        turn = decoders.begin(prompt.tokens, Options.parse(given, decoders.model.vocab_size), prompt.form)
        return Job(turn, prompt.marks, streaming)

    # Waiting for it.

    @contextlib.contextmanager
    def _running(self, jobs: list[Job], notify: Any) -> Iterator[Scheduler]:
        scheduler = self._scheduler
        for job in jobs:
            job.notify = notify
        try:
            scheduler.submit(jobs)
            yield scheduler
        finally:  # also on Ctrl-C, and when a stream is dropped
            scheduler.cancel(jobs)

    def _complete(self, jobs: list[Job]) -> list[Completion]:
        news = threading.Semaphore(0)
        with self._running(jobs, news.release):
            for _ in jobs:
                news.acquire()
                if error := next((job.sequence.error for job in jobs if job.sequence.error), None):
                    raise error
        return [job.sequence.completion() for job in jobs]

    def _follow(self, job: Job) -> Iterator[Chunk]:
        news = threading.Semaphore(0)
        with self._running([job], news.release) as scheduler:
            while not job.done or job.chunks:
                news.acquire()
                yield from _next_chunk(job, scheduler)
        if job.sequence.error:
            raise job.sequence.error

    async def _follow_async(self, job: Job) -> AsyncIterator[Chunk]:
        news, loop = asyncio.Semaphore(0), asyncio.get_running_loop()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
                loop.call_soon_threadsafe(news.release)

        with self._running([job], notify) as scheduler:
            while not job.done or job.chunks:
                await news.acquire()
                for chunk in _next_chunk(job, scheduler):
                    yield chunk
        if job.sequence.error:
            raise job.sequence.error


def _next_chunk(job: Job, scheduler: Scheduler) -> list[Chunk]:
    chunks = [job.chunks.popleft()] if job.chunks else []
    if not job.done:
        scheduler.wake()  # the job may have paused for its reader
    return chunks
