"""Messages to a prompt, through the Jinja template that the model was trained with.

The template also tells two things that no metadata key does. Its source shows how the reply will mark thinking and
tool calls. And rendering it with made-up continuations shows where later prompts will part from this one, which
matters because recurrent state cannot rewind: it has to be saved at those places on the way through.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dotspec.chat.messages import clean_messages, clean_tools
from dotspec.chat.reply import ReplyForm
from dotspec.chat.tools import find_tool_form
from dotspec.errors import RequestError
from dotspec.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Messages = list[dict[str, Any]]
KEYWORDS = ("thinking", "tools", "chat_template_kwargs")  # of `render`, which `chat` takes beside the options
_THINKING_MARKERS = (("<|channel>thought", "<channel|>"), ("<think>", "</think>"))
_ADVICE = "Give one with chat_template= (--chat-template), or send raw text."


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    marks: tuple[int, ...]  # lengths of the prefixes that later prompts are likely to share; ascending, 1..len(tokens)
    form: ReplyForm


class ChatTemplate:
    """Compiled on first use, so that a missing or broken template blocks nothing but chat."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, override: str | None = None) -> None:
        source = metadata.get("tokenizer.chat_template") if override is None else override
        self._source = source if isinstance(source, str) else ""
        self._tokenizer = tokenizer

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """`thinking=None` leaves the template's default. `chat_template_kwargs` are further names for it to read."""
        conversation, functions = clean_messages(messages), clean_tools(tools)
        settings = self._settings(thinking, functions, chat_template_kwargs)
        text = self._text(conversation, settings)
        form = self._form(text, functions)

        probes = []
        for later in _later_conversations(conversation, functions):
            with suppress(RequestError):  # a template that refuses a probe only costs a mark
                probes.append(self._text(later, settings))
        tokens, *others = self._tokenizer.prompts([text, *probes])
        if not tokens:
            raise RequestError("The chat template made an empty prompt of these messages.")
        marks = {_shared_length(tokens, other) for other in others}
        return ChatPrompt(tokens, tuple(sorted(marks - {0})), form)

    @cached_property
    def _template(self) -> "Template":
        from dotspec.chat.sandbox import compile_template

        if not self._source:
            raise RequestError(f"The model has no chat template. {_ADVICE}")
        try:
            return compile_template(self._source)
        except Exception as error:
            raise RequestError(f"The chat template does not compile: {error}. {_ADVICE}") from None

    def _text(self, messages: Messages, settings: dict[str, Any]) -> str:
        from dotspec.chat.sandbox import render_template

        template = self._template
        try:
            return render_template(template, settings | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template failed on these messages: {str(error) or repr(error)}") from None

    def _settings(self, thinking: bool | None, tools: Messages, variables: Mapping[str, Any] | None) -> dict[str, Any]:
        if thinking is not None and not isinstance(thinking, bool):
            raise RequestError(f"thinking must be True, False or None, not {thinking!r}.")
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or "messages" in variables or "tools" in variables:
            raise RequestError("Template variables must be a mapping, and cannot replace messages or tools.")
        settings: dict[str, Any] = {"add_generation_prompt": True, "tools": tools or None}
        for name, token in (("bos_token", self._tokenizer.bos), ("eos_token", self._tokenizer.eos)):
            settings[name] = "" if token is None else self._tokenizer.decode([token])
        settings.update(variables)
        if thinking is not None:
            settings["enable_thinking"] = thinking
            settings.setdefault("thinking", thinking)  # DeepSeek's name for it
        return settings

    def _form(self, prompt: str, tools: Messages) -> ReplyForm:
        tool_form = find_tool_form(self._source) if tools else None
        if tools and tool_form is None:
            raise RequestError(
                "This model's chat template has no tool-call form that dotspec can read (those of Qwen3.5, Qwen2/3 "
                "and Gemma 4). Send the request without tools."
            )
        ending = prompt.rstrip()
        for opener, closer in _THINKING_MARKERS:
            known = opener in self._source or closer in self._source or closer in self._tokenizer.specials
            if known and not ending.endswith(closer):  # an empty, closed block is how templates switch thinking off
                return ReplyForm((opener, closer), ending.endswith(opener), tool_form, tuple(tools))
        return ReplyForm(tool_form=tool_form, tools=tuple(tools))


def _later_conversations(messages: Messages, tools: Messages) -> list[Messages]:
    """Stand-ins for what may come next: another turn, a tool's result, and a new chat with the same preamble."""
    later = [[*messages, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why"}]]
    if tools:
        name, call_id = tools[0]["function"]["name"], "call_0000"
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}
        result = {"role": "tool", "tool_call_id": call_id, "name": name, "content": "Yes"}
        later.append([*messages, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    if first is not None and (tools or messages[0]["role"] == "system"):
        question = "How" if messages[first]["content"].lstrip().startswith("W") else "Why"  # differs from the start
        later.append([*messages[:first], {"role": "user", "content": question}])
    return later


def _shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
