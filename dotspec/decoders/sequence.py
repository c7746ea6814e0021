"""One reply in the making: its tokens, its state in the target, and the rules that pick and end it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dotspec.chat import Reply, ReplyForm
from dotspec.errors import RequestError
from dotspec.nn.output import ShortList
from dotspec.options import Options
from dotspec.results import Completion, Stats, TokenLogprob
from dotspec.sampling.constraints import Constraint
from dotspec.sampling.sampler import Sampler, token_logprob

if TYPE_CHECKING:
    from dotspec.decoders.base import Decoder

RAW = ReplyForm()


class Sequence:
    """Between rounds the trunk has read every token but the newest: `state.length == len(tokens) - 1`."""

    def __init__(self, decoder: Decoder, prompt: list[int], options: Options, form: ReplyForm = RAW) -> None:
        model, tokenizer = decoder.model, decoder.model.tokenizer
        if not prompt:
            raise RequestError("The prompt is empty.")
        if len(prompt) >= model.context:
            raise RequestError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room in the context of {model.context:,}. "
                "Shorten it, or load the model with a larger context."
            )
        if options.max_prompt_tokens and len(prompt) > options.max_prompt_tokens:
            raise RequestError(
                f"The prompt has {len(prompt):,} tokens, and the limit is {options.max_prompt_tokens:,}. Shorten it."
            )
        self.decoder, self.options = decoder, options
        self.tokens = list(prompt)  # the prompt, then the reply
        self.limit = min(len(prompt) + options.max_tokens, model.context)
        self.stats = Stats(decoder.mode, prompt_tokens=len(prompt))

        self.state = model.create_state()
        self.drafter_state: Any = decoder.create_state()
        self.short_list: ShortList | None = None
        self.last_hidden = np.empty((0, model.dim), np.float32)  # the trunk's, at the last position that it kept

        self.sampler = Sampler(options, tokenizer.suppressed)
        self.constraint = None
        if options.constraints:
            self.constraint = Constraint(tokenizer, model.vocab_size, form, **options.constraints)
        self.end_tokens = tokenizer.end_tokens
        self.reply = Reply(tokenizer, self.constraint.form if self.constraint else form, options.stop)
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.finish_reason: str | None = None if options.max_tokens else "length"
        self.error: BaseException | None = None  # what ended this sequence, and only this one

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        return self.limit - len(self.tokens)

    def emit(self, logits: np.ndarray) -> int:
        """Pick the next token from the target's logits and add it to the reply. Every token comes through here."""
        token = self.sampler.pick(logits, self.tokens, self.constraint.allowed() if self.constraint else None)
        if self.constraint:
            self.constraint.advance(token)
        self.tokens.append(token)
        if self.logprobs is not None:
            self.logprobs.append(token_logprob(logits, token, self.options.logprobs or 0))
        if self.ends_reply(token) or self.reply.add(token) or self._constraint_has_no_end_token():
            self._finish("stop")
        elif not self.room:
            self._finish("length")
        return token

    def ends_reply(self, token: int) -> bool:
        return token in self.end_tokens and not self.options.ignore_eos

    def _constraint_has_no_end_token(self) -> bool:
        return self.constraint is not None and not self.end_tokens and self.constraint.finished

    def _finish(self, reason: str) -> None:
        self.reply.finish()
        self.finish_reason = "tool_calls" if self.reply.tool_calls and reason == "stop" else reason

    def completion(self) -> Completion:
        reply, tokens = self.reply, self.tokens[self.stats.prompt_tokens :]
        reason = self.finish_reason or ""
        return Completion(reply.text, reply.reasoning, reply.tool_calls, tokens, reason, self.logprobs, self.stats)
