"""The engine that `load` returns. docs/API.md is the reference."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dotspec.decoders.choice import Chooser
from dotspec.engine import forking, waiting
from dotspec.engine.jobs import Job, ReplyJob
from dotspec.engine.prefix_cache import PrefixCache
from dotspec.engine.requests import JobMaker, is_chat
from dotspec.engine.scheduler import Scheduler
from dotspec.engine.wiring import WiredModels
from dotspec.errors import DotspecError, RequestError, SchemaError
from dotspec.keywords import ChatOptions, GenerateOptions, Messages, ScoreOptions
from dotspec.models import Model
from dotspec.options import recommended
from dotspec.results import Chunk, Completion

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompt = str | Sequence[int]

THINKING_SAMPLING = {"temperature": 0.6, "top_p": 0.95}  # Qwen, DeepSeek and SmolLM3 all ask for this: greedy loops


class Engine:
    """A loaded model. Any number of threads may use it at once, and their requests are batched.

    Calls are greedy unless given a `temperature`. Speculation is on, and never changes a token.
    Bad input raises a `RequestError`, after which the engine stays usable.
    """

    def __init__(self, wired: WiredModels, chat_template: str | None, scheduler: Scheduler) -> None:
        self.tokenizer = wired.model.tokenizer
        self.draft_model = wired.draft_model
        maker = JobMaker(Chooser(wired.model, wired.draft_model, wired.reason), chat_template)
        self._open: tuple[Scheduler, JobMaker] | None = scheduler, maker
        forking.schedulers.add(scheduler)

    @property
    def model(self) -> Model:
        """The network, for rounds by hand."""
        return self._maker.model

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self.model.context

    @property
    def recommended(self) -> dict[str, Any]:
        """The options that the model's author recommends: the file's sampling settings, or Ollama's parameters."""
        return recommended(self.model.weights.file.metadata)

    def default_options(self, messages: str | Messages | None = None, **options: Unpack[ChatOptions]) -> dict[str, Any]:
        """What the commands and the server use for options that are left out.

        That is `recommended`. Without a temperature there, a reply that will think gets 0.6, and top-p 0.95.
        """
        own = self.recommended
        if "temperature" not in own and messages is not None and self._maker.will_think(messages, options):
            return THINKING_SAMPLING | own
        return own

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue raw text, or a list of token ids. Text gets a BOS if the model wants one, and no template."""
        return self._reply(self._maker.reply(prompt, options, for_chat=False))

    def chat(self, messages: str | Messages, **options: Unpack[ChatOptions]) -> Completion:
        """Answer one user message, or a conversation in OpenAI's shape, through the model's chat template.

        The reply has the answer as `text`, any thinking as `reasoning`, and any calls of `tools` as `tool_calls`.
        Append its `message` to the conversation to go on.

        Raises:
            ContextError: The prompt leaves no room for a reply.
            SchemaError: The finished answer breaks `json_schema`, or a call breaks a strict tool's schema.
        """
        return self._reply(self._maker.reply(messages, options, for_chat=True))

    def stream(
        self, prompt_or_messages: Prompt | Messages, **options: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        """`generate`, or for a list of messages `chat`, as a chunk for each round.

        The request is checked now, and starts at the first `next`. Closing or dropping the stream ends it.
        """
        job = self._maker.reply(prompt_or_messages, options, is_chat(prompt_or_messages), streaming=True)
        return waiting.follow(self._scheduler, job)

    def astream(self, prompt_or_messages: Prompt | Messages, **options: Unpack[ChatOptions]) -> AsyncIterator[Chunk]:
        """`stream` for `async for`."""
        job = self._maker.reply(prompt_or_messages, options, is_chat(prompt_or_messages), streaming=True)
        return waiting.follow_async(self._scheduler, job)

    def generate_batch(self, prompts: Sequence[Prompt | Messages], **options: Unpack[ChatOptions]) -> list[Completion]:
        """Continue several prompts or conversations, which share each pass over the weights.

        Each gets the reply that it would get alone.

        Raises:
            SchemaError: For the first reply that breaks its schema, once all have ended. Its `replies` has them all.
        """
        if not isinstance(prompts, list | tuple):
            raise RequestError(f"generate_batch takes a list of prompts, not {type(prompts).__name__}.")
        if not prompts:
            return []
        maker = self._maker
        keywords, parsed = maker.parse(options, any(map(is_chat, prompts)))
        ready = [maker.prompt(prompt, is_chat(prompt), keywords, parsed) for prompt in prompts]
        window = 1 if hasattr(parsed.drafter, "observe") else waiting.WINDOW  # it is told of one text at a time
        jobs = (maker.reply_to(prompt, parsed) for prompt in ready)
        replies = waiting.complete(self._scheduler, jobs, _reply_or_breach, window)
        for number, reply in enumerate(replies):
            if isinstance(reply, SchemaError):
                error = SchemaError(f"prompts[{number}]: {reply}", reply.text)
                error.replies = replies
                raise error
        return cast(list[Completion], replies)

    def render(self, messages: str | Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The token ids that `chat` would prefill, given the same keywords. Only `max_prompt_tokens` limits them."""
        keywords, parsed = self._maker.parse(options, for_chat=True)
        return self._maker.render(messages, keywords, parsed.max_prompt_tokens).tokens

    def score(
        self, prompt: Prompt | Messages, choices: Sequence[Prompt], **options: Unpack[ScoreOptions]
    ) -> list[list[float]]:
        """For each choice, the log-probability of each of its tokens after the prompt, which is prefilled once.

        A choice's text is tokenized on its own, so give it its leading space.
        """
        return self._result(self._maker.score(prompt, choices, options))

    def hidden(self, tokens: Sequence[int]) -> np.ndarray:
        """The trunk's state after its final norm, for each token: float32, (tokens, dim)."""
        return self._result(self._maker.rows(tokens, as_logits=False))

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The scores of whatever may follow each token: float32, (tokens, vocabulary)."""
        return self._result(self._maker.rows(tokens, as_logits=True))

    def close(self) -> None:
        """End running requests with an error, stop the threads, and let go of the weights."""
        if self._open:
            scheduler, _ = self._open
            scheduler.close()
            scheduler.model.backend.close()
            self._open = None
            self.draft_model = None

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not self._open:
            return "Engine(closed)"
        file = self.model.weights.file
        return f"Engine({file.path.name!r}, context={self.context}, drafter={self._maker.chooser.main!r})"

    @property
    def _parts(self) -> tuple[Scheduler, JobMaker]:
        if (parts := self._open) is None:
            raise DotspecError("The engine is closed.")
        return parts

    @property
    def _maker(self) -> JobMaker:
        return self._parts[1]

    @property
    def _scheduler(self) -> Scheduler:
        scheduler = self._parts[0]
        if scheduler.calling_back:  # a round must not wait for itself
            return Scheduler(scheduler.model, PrefixCache(0), scheduler.budget)
        return scheduler

    def _reply(self, job: ReplyJob) -> Completion:
        return job.listener.checked(self._result(job))

    def _result(self, job: Job) -> Any:
        return waiting.complete(self._scheduler, [job], lambda done: done.result)[0]


def _reply_or_breach(job: ReplyJob) -> Completion | SchemaError:
    try:
        return job.listener.checked(job.result)
    except SchemaError as error:
        return error.with_traceback(None)  # which would keep the job
