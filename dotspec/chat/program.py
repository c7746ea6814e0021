"""One Jinja template, and what it shows of its model.

No metadata key says how a reply marks thinking and tool calls, or what a template refuses. Its source tells the
first, and rendering made-up conversations tells the second.
"""

import json
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from dotspec.chat import history, probes
from dotspec.chat.history import Repair
from dotspec.chat.messages import Conversation, Tools
from dotspec.chat.reply_form import find_reply_form
from dotspec.chat.shield import Shield
from dotspec.chat.tools import QWEN_JSON, find_tool_form
from dotspec.errors import RequestError
from dotspec.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

Variables = dict[str, Any]  # the template's variables, but for messages and tools
Switches = tuple[tuple[str, bool], ...]  # those of them that are true or false

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_ADVICE = "Give one with chat_template= (--chat-template), or send raw text."
_QUESTION = {"role": "user", "content": "Why?"}


class TemplateRefusal(RequestError):
    """The template raised an error on these messages."""


class Program:
    """Compiled on first use, so that a missing or broken template blocks nothing but chat."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._own_form = find_tool_form(source)
        self.tool_form = self._own_form or QWEN_JSON
        self.reply_form = find_reply_form(source, self.tool_form, tokenizer.specials)
        self._fit = lru_cache(32)(self._probe)

    def text(self, messages: Conversation, tools: Tools, settings: Variables, limit: int | None = None) -> str:
        """The prompt for a conversation, which is first repaired as far as this template needs it."""
        if "enable_thinking" in settings and self._reads_switch_word:
            messages = history.with_instruction(messages, "/think" if settings["enable_thinking"] else "/no_think")
        messages = history.paired(messages, self.tool_form)
        refusals = []
        for attempt, shown, repairs in self._attempts(messages, tools, settings):
            try:
                return self._text(self._repaired(attempt, repairs), shown, settings, limit)
            except TemplateRefusal as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def effort(self, wanted: str) -> str:
        """The nearest level of effort that the template takes; of two, the higher."""
        known = ("low", "medium", "high") if self.reply_form.harmony else EFFORTS  # its template prints any word
        nearest = sorted(known, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted) - 0.1))
        return next((level for level in nearest if self._try([_QUESTION], None, {"reasoning_effort": level})), wanted)

    def invites_thinking(self, settings: Variables) -> bool:
        """The template knows of thinking, and has not been switched off. Some switches leave no empty thought."""
        if not self.reply_form.harmony and not any(marker in self._source for marker in self.reply_form.thinking or ()):
            return False  # the markers are only in the vocabulary, as Qwen3-Coder's are
        on, off = self._switched_prompts
        return on == off or self._question(_switches(settings)) != off

    @cached_property
    def shield(self) -> Shield:
        return Shield(self._tokenizer, self._source, self.reply_form.thinking, self.tool_form)

    @cached_property
    def _reads_switch_word(self) -> bool:
        """Thinking is switched by a word in the messages, and not by a variable."""
        return "/no_think" in self._source and len(set(self._switched_prompts)) == 1

    @property
    def _switched_prompts(self) -> list[str]:
        """For a question, with thinking on and off."""
        return [self._question((("enable_thinking", on), ("thinking", on))) for on in (True, False)]

    def _question(self, switches: Switches) -> str:
        return self._try([_QUESTION], None, dict(switches))

    def _attempts(
        self, messages: Conversation, tools: Tools, settings: Variables
    ) -> Iterator[tuple[Conversation, Tools | None, Collection[Repair]]]:
        """What the probes call for. Then ever plainer ways, for a schema or a history that they did not foresee."""
        switches = _switches(settings)
        if tools and self._shows_tools:
            repairs = self._fit(switches, shown=True)
            yield messages, tools, repairs
            yield messages, list(map(_completed, tools)), repairs
        if tools:
            messages = history.with_tools_described(messages, tools, self.tool_form)
        yield messages, self._no_tools, self._fit(switches, foreign=bool(tools) and not self._own_form)
        yield messages, self._no_tools, history.REPAIRS

    @cached_property
    def _shows_tools(self) -> bool:
        """In a form that dotspec reads."""
        return bool(self._own_form) and probes.shows_tools(self._prober(probes.TOOLS, ()))

    def _probe(self, switches: Switches, shown: bool = False, foreign: bool = False) -> frozenset[Repair]:
        """`shown`: the template gets tools. `foreign`: the model is asked for a form that the template lacks."""
        as_text = {history.with_calls_as_text, history.with_results_as_text}
        render = self._prober(probes.TOOLS if shown else self._no_tools, switches)
        repairs = probes.needed_repairs(render, as_text if foreign else ())
        if history.with_calls_as_text in repairs and not self._own_form and not foreign:
            return self._fit(switches, foreign=True)  # a model that knows no calls knows no role for results either
        return repairs

    def _prober(self, tools: Tools | None, switches: Switches) -> probes.Render:
        from dotspec.chat.sandbox import MAX_RENDER_SECONDS

        prompts: dict[str, str] = {}  # most repairs leave most conversations as they are
        started = time.thread_time()

        def render(messages: Conversation, repairs: Collection[Repair]) -> str:
            if time.thread_time() > started + MAX_RENDER_SECONDS:
                raise RequestError(f"The chat template ran for more than {MAX_RENDER_SECONDS:g} seconds. {_ADVICE}")
            messages = self._repaired(history.paired(messages, self.tool_form), repairs)
            if (key := repr(messages)) not in prompts:
                prompts[key] = self._try(messages, tools, dict(switches))
            return prompts[key]

        return render

    def _repaired(self, messages: Conversation, repairs: Collection[Repair]) -> Conversation:
        for repair in history.REPAIRS:
            if repair in repairs:
                messages = repair(messages, self.tool_form)
        return messages

    def _try(self, messages: Conversation, tools: Tools | None = None, settings: Variables | None = None) -> str:
        """The prompt for a new turn, or "" if the template refuses the messages."""
        with suppress(TemplateRefusal):
            return self._text(messages, tools, (settings or {}) | {"add_generation_prompt": True})
        return ""

    def _text(self, messages: Conversation, tools: Tools | None, settings: Variables, limit: int | None = None) -> str:
        text = self._tokenizer.join(self._parts(messages, tools, settings), limit)
        if any("moved" in message for message in messages):
            text = self._tokenizer.join([history.with_text_restored(text, messages, self.tool_form)], limit)
        if settings["add_generation_prompt"] and text.endswith("<turn|>\n"):  # Gemma 4's, after some tools' results
            text += "<|turn>model\n"
        return text

    def _parts(self, messages: Conversation, tools: Tools | None, settings: Variables) -> Iterator[str]:
        from dotspec.chat.sandbox import RunawayError, render_template

        template = self._template
        given = {"messages": messages, "tools": tools}
        try:
            yield from render_template(template, self._defaults(tools) | settings | given)
        except Exception as error:  # a template is a program, and can fail in any way
            kind = RequestError if isinstance(error, RunawayError) else TemplateRefusal
            raise kind(f"The chat template failed on these messages: {str(error) or repr(error)}") from None

    @cached_property
    def _no_tools(self) -> Tools | None:
        """Some templates test whether `tools` is none, and those made for tools alone just loop over it."""
        return None if self._try([_QUESTION]) else []

    def _defaults(self, tools: Tools | None) -> Variables:
        tokens = {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        defaults = {name: "" if token is None else self._tokenizer.decode([token]) for name, token in tokens.items()}
        if self.tool_form.name == "firefunction":  # its names for what other templates get from transformers
            defaults |= {"functions": json.dumps(tools or [], indent=4), "datetime": f"{date.today():%b %d %Y}"}
        return defaults

    @cached_property
    def _template(self) -> "Template":
        from dotspec.chat.sandbox import compile_template

        if not self._source:
            raise RequestError(f"The model has no chat template. {_ADVICE}")
        try:
            return compile_template(self._source)
        except Exception as error:
            raise RequestError(f"The chat template does not compile: {error}. {_ADVICE}") from None


def _switches(settings: Variables) -> Switches:
    return tuple((name, value) for name, value in settings.items() if isinstance(value, bool))


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool with the fields that the protocols let it leave out."""
    function = {"description": ""} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    parameters["properties"] = {
        key: {"description": "", **schema} if isinstance(schema, dict) else schema
        for key, schema in parameters["properties"].items()
    }
    return tool | {"function": function | {"parameters": parameters}}
