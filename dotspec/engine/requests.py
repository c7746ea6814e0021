"""From a call's arguments to a job. All this is on the caller's thread, so it holds up nobody else."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dotspec.chat import KEYWORDS, ChatPrompt, ChatTemplate, ReplyForm
from dotspec.decoders.choice import Chooser
from dotspec.decoders.sequence import Sequence, check_prompt_length
from dotspec.drafters.foreign import ForeignDrafter
from dotspec.engine.functions import as_tools
from dotspec.engine.jobs import ReplyJob, RowsTask, ScoreTask
from dotspec.engine.text import text_rules
from dotspec.errors import ContextError, RequestError
from dotspec.keywords import ScoreOptions
from dotspec.options import Options
from dotspec.rules import Rules


def is_chat(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(item, Mapping) for item in given[:1])


class PreparedPrompt(NamedTuple):
    chat: ChatPrompt
    for_drafter: list[int] | None = None  # the same conversation in a draft model's own template and tokens


class JobMaker:
    def __init__(self, chooser: Chooser, chat_template: str | None) -> None:
        self.chooser = chooser
        self.model = chooser.model
        self.tokenizer = chooser.model.tokenizer
        self._metadata = chooser.model.weights.file.metadata
        self._template = ChatTemplate(self._metadata, self.tokenizer, chat_template)
        self._drafter_template = None
        if isinstance(drafter := chooser.by_name.get("model"), ForeignDrafter):
            self._drafter_template = ChatTemplate(drafter.model.weights.file.metadata, drafter.model.tokenizer)

    def parse(self, given: Mapping[str, Any], for_chat: bool) -> tuple[dict[str, Any], Options]:
        """The template's keywords, and the options."""
        keywords = {name: given[name] for name in KEYWORDS if for_chat and name in given}
        rest = {name: value for name, value in given.items() if name not in keywords}
        if "tools" in keywords:
            keywords["tools"] = as_tools(keywords["tools"])
        return keywords, Options.parse(rest, self.model.vocab_size)

    def render(self, messages: Any, keywords: dict[str, Any], limit: int | None) -> ChatPrompt:
        return self._template.render(self._conversation(messages), limit=limit, **keywords)

    def prompt(self, given: Any, for_chat: bool, keywords: dict[str, Any], options: Options) -> PreparedPrompt:
        """Text that is far too long is refused before it is tokenized."""
        limit = min(self.model.context - 1, options.max_prompt_tokens or self.model.context)
        if for_chat:
            prompt = self.render(given, keywords, limit)
        else:
            tokens = self.tokenizer.prompt(given, limit=limit) if isinstance(given, str) else self._ids(given)
            prompt = ChatPrompt(tokens, (), ReplyForm())
        check_prompt_length(len(prompt.tokens), self.model.context, options.max_prompt_tokens)
        if for_chat and self._drafter_template and options.draft_tokens and options.drafter in ("auto", "model"):
            with contextlib.suppress(RequestError):  # then it reads the target's prompt
                return PreparedPrompt(
                    prompt, self._drafter_template.render(self._conversation(given), **keywords).tokens
                )
        return PreparedPrompt(prompt)

    def will_think(self, messages: Any, given: Mapping[str, Any]) -> bool:
        """Whether the template leaves the reply free to think. A system message can switch that off too."""
        system = [message for message in messages[:1] if _is_system(message)] if is_chat(messages) else []
        switches = {name: given.get(name) for name in ("thinking", "reasoning_effort", "chat_template_kwargs")}
        with contextlib.suppress(RequestError):  # the request itself will say what is wrong
            return self.render([*system, {"role": "user", "content": "Hi"}], switches, self.model.context).thinks
        return False

    def reply(self, given: Any, keywords: Mapping[str, Any], for_chat: bool, streaming: bool = False) -> ReplyJob:
        chat_keywords, options = self.parse(keywords, for_chat)
        return self.reply_to(self.prompt(given, for_chat, chat_keywords, options), options, streaming)

    def reply_to(self, prepared: PreparedPrompt, options: Options, streaming: bool = False) -> ReplyJob:
        prompt = prepared.chat
        decoder, drafters, reason = self.chooser.choose(options)
        states = {
            drafter: drafter.create_state(prompt.tokens, options, prepared.for_drafter)
            if isinstance(drafter, ForeignDrafter)
            else drafter.create_state(prompt.tokens, options)
            for drafter in drafters
        }
        mask, listener = text_rules(self.tokenizer, self.model.vocab_size, prompt.form, options)
        sequence = Sequence(self.model, prompt.tokens, options, Rules(mask, listener), states, reason)
        return ReplyJob(decoder, sequence, listener, prompt.marks, streaming)

    def score(self, given: Any, choices: Any, keywords: Mapping[str, Any]) -> ScoreTask:
        if not isinstance(choices, list | tuple):
            raise RequestError(f"score takes a list of choices, not {type(choices).__name__}.")
        if unknown := keywords.keys() - ScoreOptions.__annotations__.keys():
            raise RequestError(f"score takes no option {min(unknown)!r}.")
        chat_keywords, options = self.parse({**keywords, "draft_tokens": 0}, is_chat(given))
        prompt = self.prompt(given, is_chat(given), chat_keywords, options).chat
        tokens = [self._choice(choice) for choice in choices]
        self._require_fit(len(prompt.tokens) + max(map(len, tokens), default=0))
        return ScoreTask(self.chooser.decoder, self._bare_sequence(prompt.tokens, options), prompt.marks, tokens)

    def rows(self, given: Any, as_logits: bool) -> RowsTask:
        return RowsTask(self.chooser.decoder, self._bare_sequence(self._ids(given), Options()), as_logits)

    def _bare_sequence(self, tokens: list[int], options: Options) -> Sequence:
        return Sequence(self.model, tokens, options, self.model.rules_for(options), {})

    def _conversation(self, given: Any) -> Any:
        """The messages, after those that the model brings along: a Modelfile's SYSTEM and MESSAGE lines."""
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not is_chat(messages):
            return messages
        system = self._metadata.get("general.system_prompt")
        examples = self._metadata["general.messages"] if is_chat(self._metadata.get("general.messages")) else []
        if _is_system(messages[0]):
            return [messages[0], *examples, *messages[1:]]
        default = [{"role": "system", "content": system}] if system and isinstance(system, str) else []
        return [*default, *examples, *messages]

    def _choice(self, given: Any) -> list[int]:
        if not isinstance(given, str):
            return self._ids(given)
        tokens = self.tokenizer.encode(given, limit=self.model.context)
        # It goes on from the prompt, so it must not get the space that some vocabularies put before a text.
        return self.tokenizer.encode_ordinary(given) if self.tokenizer.special_ids.isdisjoint(tokens) else tokens

    def _ids(self, given: Any) -> list[int]:
        if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
            self._require_fit(len(given))
        return self.model.check_tokens(given)

    def _require_fit(self, length: int) -> None:
        if length > self.model.context:
            raise ContextError(f"{length:,} tokens do not fit the context of {self.model.context:,}.")


def _is_system(message: Mapping[str, Any]) -> bool:
    return message.get("role") in ("system", "developer")
