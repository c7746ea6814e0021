"""The public face: `load`, and the engine that it returns. docs/API.md is the reference."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dotspec.chat import KEYWORDS, ChatPrompt, ChatTemplate, ReplyForm
from dotspec.decoders.choice import Decoders
from dotspec.engine import forking, scoring, waiting
from dotspec.engine.disk_cache import DiskCache, model_key
from dotspec.engine.jobs import Request, Task
from dotspec.engine.loading import Plan, Progress, Source, plan
from dotspec.engine.machine import default_threads, free_memory
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.engine.scheduler import Scheduler
from dotspec.errors import ContextError, DotspecError, RequestError
from dotspec.kernels.tape import Backend
from dotspec.models import Model
from dotspec.options import Options, recommended, whole_number
from dotspec.results import Chunk, Completion

Prompt = str | list[int]
Messages = list[dict[str, Any]]

DISK_BYTES = 8 << 30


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
    cache_dir: Source | None = None,
    disk_bytes: int | None = None,
    sequence_bytes: int | None = None,
) -> Engine:
    """Open a GGUF file, "hf:OWNER/REPO:QUANT", "ollama:NAME:TAG" or "fable". docs/API.md explains the arguments."""
    if backend not in ("numba", "numpy"):
        raise RequestError(f'backend must be "numba" or "numpy", not {backend!r}.')
    threads = default_threads() if threads is None else whole_number("threads", threads, 1, 1024)
    context = context if context is None else whole_number("context", context, 1)
    cache_bytes = cache_bytes if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0)
    disk_bytes = DISK_BYTES if disk_bytes is None else whole_number("disk_bytes", disk_bytes, 0)
    sequence_bytes = sequence_bytes if sequence_bytes is None else whole_number("sequence_bytes", sequence_bytes, 1)
    if not isinstance(chat_template, str | None) or not (progress is None or callable(progress)):
        raise RequestError("chat_template must be Jinja source, and progress a function of (done, total).")
    if not isinstance(cache_dir, str | os.PathLike | None) or cache_dir == "":
        raise RequestError(f"cache_dir must be the path of a folder, not {cache_dir!r}.")
    planned = plan(model, draft, mtp, Backend(threads, compiled=backend == "numba"), head)
    planned.model.context = context or planned.model.context
    disk = None
    if cache_dir is not None:
        # A file's times are not enough: on Windows and FAT none of them need change when it is overwritten.
        files = [(each.file.identity, each.file.fingerprint()) for each in planned.weights]
        key = model_key([backend, planned.model.supports_mtp, *files])
        disk = DiskCache(Path(os.path.expanduser(cache_dir)).absolute(), disk_bytes, key)
    planned.load(progress)
    cache = PrefixCache(default_cache_bytes(planned) if cache_bytes is None else cache_bytes, disk)
    budget = sequence_bytes or max(1 << 30, free_memory() * 3 // 4)
    return Engine(planned, chat_template, Scheduler(planned.model, cache, budget))


def default_cache_bytes(planned: Plan) -> int:
    """Room for a chat of 8,192 tokens with a few snapshots along it."""
    layouts = [model.layout for model in (planned.model, planned.draft_model) if model]
    return max(64 << 20, sum(layout.bytes_for(8192) + 5 * layout.bytes_for(64) for layout in layouts))


class Engine:
    """A loaded model. Any number of threads may use it at once, and their requests are batched."""

    def __init__(self, planned: Plan, chat_template: str | None, scheduler: Scheduler) -> None:
        model = planned.model
        self.tokenizer = model.tokenizer
        self.draft_model = planned.draft_model
        self._template = ChatTemplate(model.weights.file.metadata, self.tokenizer, chat_template)
        self._open: tuple[Scheduler, Decoders] | None = scheduler, Decoders(model, self.draft_model)
        forking.schedulers.add(scheduler)

    @property
    def model(self) -> Model:
        return self._parts[0].model

    @property
    def recommended(self) -> dict[str, Any]:
        """The sampling options that the model's author recommends."""
        return recommended(self.model.weights.file.metadata)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue raw text, or a list of token ids."""
        return self._complete(self._request(prompt, options, is_chat=False))

    def chat(
        self, messages: Messages, *, thinking: bool | None = None, tools: Any = None, **options: Any
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        return self._complete(self._request(messages, options | {"thinking": thinking, "tools": tools}, is_chat=True))

    def stream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> Iterator[Chunk]:
        """Yield a chunk for each round. The request is checked now, and starts at the first `next`."""
        request = self._request(prompt_or_messages, options, _is_chat(prompt_or_messages), streaming=True)
        return waiting.follow(self._scheduler, request)

    def astream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> AsyncIterator[Chunk]:
        """`stream` for asyncio."""
        request = self._request(prompt_or_messages, options, _is_chat(prompt_or_messages), streaming=True)
        return waiting.follow_async(self._scheduler, request)

    def generate_batch(self, prompts: list[Prompt | Messages], **options: Any) -> list[Completion]:
        """Continue several prompts or conversations, which share each pass over the weights."""
        if not isinstance(prompts, list | tuple):
            raise RequestError(f"generate_batch takes a list of prompts, not {type(prompts).__name__}.")
        if not prompts:
            return []
        keywords, parsed = self._parse(options, any(map(_is_chat, prompts)))
        ready = [self._prompt(prompt, _is_chat(prompt), keywords, parsed) for prompt in prompts]
        for extreme in (min, max) if len(ready) > waiting.WINDOW else ():  # a bad length is refused before any work
            self._begin(extreme(ready, key=lambda prompt: len(prompt.tokens)), parsed)
        window = 1 if hasattr(parsed.drafter, "observe") else waiting.WINDOW  # it is told of one text at a time
        return waiting.complete(self._scheduler, (self._begin(prompt, parsed) for prompt in ready), window)

    def render(self, messages: Messages, **keywords: Any) -> list[int]:
        """The prompt that `chat` would read, given the same keywords. Only `max_prompt_tokens` limits its length."""
        keywords, options = self._parse(keywords, is_chat=True)
        return self._template.render(messages, limit=options.max_prompt_tokens, **keywords).tokens

    def score(self, prompt: Prompt | Messages, choices: list[Prompt], **keywords: Any) -> list[list[float]]:
        """For each choice, the log-probability of each of its tokens after the prompt, which is read once."""
        if not isinstance(choices, list | tuple):
            raise RequestError(f"score takes a list of choices, not {type(choices).__name__}.")
        if unknown := keywords.keys() - {*KEYWORDS, "max_prompt_tokens"}:
            raise RequestError(f"score takes no option {min(unknown)!r}.")
        options = keywords | {"max_tokens": 0, "draft_tokens": 0}
        request, model = self._request(prompt, options, _is_chat(prompt), keeps_state=True), self.model
        tokens = [self._choice(choice) for choice in choices]
        longest = max(map(len, tokens), default=0)
        self._require_fit(request.prompt_length + longest)
        self._complete(request)
        need = request.need + min(len(tokens), scoring.CHOICES_TOGETHER) * model.layout.bytes_for(longest)
        return self._complete(Task(functools.partial(scoring.score_choices, model, request.sequence, tokens), need))

    def hidden(self, tokens: list[int]) -> np.ndarray:
        """The trunk's state after its final norm, for each token: (tokens, dim)."""
        return self._rows(tokens, as_logits=False)

    def logits(self, tokens: list[int]) -> np.ndarray:
        """The scores of whatever may follow each token: (tokens, vocabulary)."""
        return self._rows(tokens, as_logits=True)

    def close(self) -> None:
        """End running requests with an error, stop the threads, and let go of the weights."""
        if parts := self._open:
            parts[0].close()
            parts[0].model.backend.close()
            self._open = self.draft_model = None

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # From a call to a job. All this is on the caller's thread, so it holds up nobody else.

    @property
    def _parts(self) -> tuple[Scheduler, Decoders]:
        if (parts := self._open) is None:
            raise DotspecError("The engine is closed.")
        return parts

    @property
    def _scheduler(self) -> Scheduler:
        scheduler = self._parts[0]
        if scheduler.calling_back:  # a round must not wait for itself
            return Scheduler(scheduler.model, PrefixCache(0), scheduler.budget)
        return scheduler

    def _complete(self, job: Request | Task) -> Any:
        return waiting.complete(self._scheduler, [job])[0]

    def _request(self, given: Any, options: dict[str, Any], is_chat: bool, **kind: bool) -> Request:
        keywords, parsed = self._parse(options, is_chat)
        return self._begin(self._prompt(given, is_chat, keywords, parsed), parsed, **kind)

    def _parse(self, given: dict[str, Any], is_chat: bool) -> tuple[dict[str, Any], Options]:
        """The template's keywords, and the options."""
        keywords = {name: given[name] for name in KEYWORDS if is_chat and name in given}
        rest = {name: value for name, value in given.items() if name not in keywords}
        return keywords, Options.parse(rest, self.model.vocab_size)

    def _prompt(self, given: Any, is_chat: bool, keywords: dict[str, Any], options: Options) -> ChatPrompt:
        """Text that is far too long is refused before it is tokenized."""
        limit = min(self.model.context - 1, options.max_prompt_tokens or self.model.context)
        if is_chat:
            return self._template.render(given, limit=limit, **keywords)
        tokens = self.tokenizer.prompt(given, limit=limit) if isinstance(given, str) else self._ids(given)
        return ChatPrompt(tokens, (), ReplyForm())

    def _begin(self, prompt: ChatPrompt, options: Options, **kind: bool) -> Request:
        return Request(self._parts[1].begin(prompt.tokens, options, prompt.form), prompt.marks, **kind)

    def _choice(self, given: Any) -> list[int]:
        if not isinstance(given, str):
            return self._ids(given)
        tokens = self.tokenizer.encode(given, limit=self.model.context)
        # It goes on from the prompt, so it must not get the space that some vocabularies put before a text.
        return self.tokenizer.encode_ordinary(given) if self.tokenizer.special_ids.isdisjoint(tokens) else tokens

    def _rows(self, given: Any, as_logits: bool) -> np.ndarray:
        model, tokens = self.model, self._ids(given)
        work = functools.partial(scoring.read_rows, model, tokens, as_logits)
        return self._complete(Task(work, model.layout.bytes_for(len(tokens))))

    def _ids(self, given: Any) -> list[int]:
        if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
            self._require_fit(len(given))
        return self.model.check_tokens(given)

    def _require_fit(self, length: int) -> None:
        if length > self.model.context:
            raise ContextError(f"{length:,} tokens do not fit the context of {self.model.context:,}.")


def _is_chat(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(item, Mapping) for item in given[:1])
