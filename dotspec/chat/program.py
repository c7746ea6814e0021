"""One Jinja template, and what it shows of its model.

No metadata key says how a reply marks thinking and tool calls, or what a template refuses. Its source tells the
first, and rendering made-up conversations tells the second.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dotspec.chat import history
from dotspec.chat.history import Messages
from dotspec.chat.reply import THINKING_MARKERS
from dotspec.chat.tools import QWEN_JSON, find_tool_form
from dotspec.errors import RequestError
from dotspec.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_ADVICE = "Give one with chat_template= (--chat-template), or send raw text."


class Program:
    """Compiled on first use, so that a missing or broken template blocks nothing but chat."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._own_form = find_tool_form(source)
        self.tool_form = self._own_form or QWEN_JSON
        self.thinking = next(
            (
                pair
                for pair in THINKING_MARKERS
                if pair[0] in source or pair[1] in source or pair[1] in tokenizer.specials
            ),
            None,
        )

    def text(self, messages: Messages, settings: dict[str, Any], limit: int | None = None) -> str:
        """The prompt for a conversation, which is first rewritten as far as this template needs it."""
        if tools := settings["tools"]:
            if not self._own_form or not re.search(r"\btools\b", self._source):
                messages = history.with_tools_described(messages, tools, self.tool_form)
            if not self._own_form:
                messages, settings = history.with_calls_as_text(messages), settings | {"tools": None}
        messages = history.with_calls_for(self.tool_form, messages)
        if any(message["role"] == "system" for message in messages):
            messages = self._fit_system(messages)
        text = self._tokenizer.join(self._parts(messages, settings), limit)
        if settings["add_generation_prompt"] and text.endswith("<turn|>\n"):  # Gemma 4's, after some tools' results
            text += "<|turn>model\n"
        return text

    def effort(self, wanted: str) -> str:
        """The nearest level of effort that the template takes; of two, the higher."""
        nearest = sorted(EFFORTS, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted) - 0.1))
        return next((level for level in nearest if self._try("user", reasoning_effort=level)), wanted)

    @cached_property
    def shield(self) -> Callable[[str], str]:
        """Some user-defined tokens are markers, such as <think>. Others are words, such as <table> or an indent."""
        known = self._source + history.TAGS + "".join(self.thinking or ())
        return self._tokenizer.shield(
            lambda text: bool(
                re.fullmatch(r"<[|｜].+>", text) or (re.fullmatch(r"<.+>|\[.+\]", text) and text in known)
            )
        )

    @cached_property
    def _fit_system(self) -> Callable[[Messages], Messages]:
        """Templates refuse system messages that they have no place for, or drop them without a word."""
        if not self._try("system", "user"):
            return history.without_system if self._try("user") else list
        several = self._try("system", "system", "user", "assistant", "system", "user")
        return list if all(f"Words {i}" in several for i in (0, 1, 4)) else history.with_one_system

    def _try(self, *roles: str, **variables: Any) -> str:
        """The prompt for messages with these roles, or "" if the template refuses them."""
        messages = [{"role": role, "content": f"Words {i}"} for i, role in enumerate(roles)]
        with suppress(RequestError):
            return "".join(self._parts(messages, {"add_generation_prompt": True, "tools": None} | variables))
        return ""

    def _parts(self, messages: Messages, settings: dict[str, Any]) -> Iterator[str]:
        from dotspec.chat.sandbox import render_template

        template, tokenizer = self._template, self._tokenizer
        tokens = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        texts = {name: "" if token is None else tokenizer.decode([token]) for name, token in tokens.items()}
        try:
            yield from render_template(template, texts | settings | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template failed on these messages: {str(error) or repr(error)}") from None

    @cached_property
    def _template(self) -> "Template":
        from dotspec.chat.sandbox import compile_template

        if not self._source:
            raise RequestError(f"The model has no chat template. {_ADVICE}")
        try:
            return compile_template(self._source)
        except Exception as error:
            raise RequestError(f"The chat template does not compile: {error}. {_ADVICE}") from None
