"""Messages to a prompt, through the Jinja template that the model was trained with. docs/CHAT.md has the keywords.

Rendering the template with made-up continuations also shows where later prompts will part from this one. That matters
because recurrent state cannot rewind: it has to be saved at those places on the way through.
"""

import hashlib
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from dotspec.chat.calls import CallRules
from dotspec.chat.messages import Conversation, Tools, chosen_tools, clean_messages, clean_tools
from dotspec.chat.program import EFFORTS, Program, TemplateRefusal, Variables
from dotspec.chat.reply_form import ReplyForm
from dotspec.errors import ContextError, RequestError
from dotspec.options import whole_number
from dotspec.tokenizer import Tokenizer
from dotspec.tokenizer.tokenizer import SHIELD

KEYWORDS = (  # of `render`, which `chat` takes beside the options
    "thinking", "thinking_budget", "reasoning_effort", "tools", "tool_choice", "parallel_tool_calls",
    "continue_final_message", "add_generation_prompt", "parse_special", "chat_template_kwargs",
)  # fmt: skip
_CUT = f"{SHIELD}:{SHIELD}"  # marks where a continued message ends
_UNLIKE = "\x01"  # content that no message begins with


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    marks: tuple[int, ...]  # ends of messages where later prompts are likely to branch off; ascending, 1..len(tokens)
    form: ReplyForm
    thinks: bool = False  # the reply is likely to begin with a thought


class ChatTemplate:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, override: str | None = None) -> None:
        def program(*names: str) -> Program:
            sources = [override, *(metadata.get("tokenizer.chat_template" + name) for name in names)]
            return Program(next((source for source in sources if isinstance(source, str)), ""), tokenizer)

        self._default = program("", ".default")
        self._for_tools = program(".tool_use", "", ".default")
        self._tokenizer = tokenizer

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        thinking: bool | None = None,
        thinking_budget: int | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        parse_special: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> ChatPrompt:
        """None leaves a default. A prompt that surely has more than `limit` tokens is refused early."""
        _check_flags(
            thinking=thinking,
            parallel_tool_calls=parallel_tool_calls,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
            parse_special=parse_special,
        )
        budget = None if thinking_budget is None else whole_number("thinking_budget", thinking_budget, 0)
        if continue_final_message and add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true.")
        if limit is not None and isinstance(messages, list | tuple) and len(messages) > limit:
            raise ContextError(f"{len(messages):,} messages cannot fit a prompt of {limit:,} tokens. Send fewer.")
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping) or "messages" in variables or "tools" in variables:
            raise RequestError("Template variables must be a mapping, and cannot replace messages or tools.")
        try:
            conversation = clean_messages(messages)
            offered = clean_tools(tools)
            functions, required = chosen_tools(tool_choice, offered)
            shown = offered if functions else []
            program = self._for_tools if shown else self._default
            if not parse_special:
                conversation = program.shield.messages(conversation, continued=bool(continue_final_message))
                shown = program.shield.strings(shown)
                variables = program.shield.variables(variables)
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply.") from None
        settings = _settings(program, thinking, reasoning_effort, variables)
        if add_generation_prompt is not None:
            settings["add_generation_prompt"] = add_generation_prompt

        write = _continuing if continue_final_message else _beginning
        text, form = write(program, conversation, shown, settings, limit)
        later_texts = []
        for later in _later_conversations(conversation[:-1] if continue_final_message else conversation, shown):
            with suppress(TemplateRefusal):  # it only costs a mark
                later_texts.append(program.text(later, shown, settings))
        tokens, *others = self._tokenizer.prompts([text, *later_texts])
        if not tokens:
            raise RequestError("The chat template made an empty prompt of these messages.")
        marks = {_shared_length(tokens, other) for other in others}

        calls = None
        if functions:
            named = isinstance(tool_choice, Mapping) and tool_choice["type"] == "function"
            calls = CallRules(
                program.tool_form,
                functions,
                required,
                parallel=parallel_tool_calls is not False and not named,
                narrowed=len(functions) < len(shown),
                salt=hashlib.sha256(repr(tokens).encode()).hexdigest(),
            )
        form = replace(form, calls=calls, budget=budget if form.thinking else None)
        thinks = form.opened or (not form.closed and program.invites_thinking(settings))
        return ChatPrompt(tokens, tuple(sorted(marks - {0})), form, thinks)


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | None):
            raise RequestError(f"{name} must be True, False or None, not {reprlib.repr(value)}.")


def _settings(program: Program, thinking: bool | None, effort: Any, variables: Mapping[str, Any]) -> Variables:
    settings = {"add_generation_prompt": True, **variables}
    if effort is not None:
        if effort not in ("none", *EFFORTS):
            raise RequestError(f"reasoning_effort must be one of none, {', '.join(EFFORTS)}.")
        if effort != "none":
            settings.setdefault("reasoning_effort", program.effort(effort))
        thinking = settings.get("enable_thinking", effort != "none") if thinking is None else thinking
    if thinking is not None:
        settings["enable_thinking"] = thinking
        settings.setdefault("thinking", thinking)  # DeepSeek's and Granite's name for it
    if program.reply_form.harmony and settings.get("enable_thinking") is False:
        settings.setdefault("reasoning_effort", "low")
    return settings


def _beginning(
    program: Program, messages: Conversation, tools: Tools, settings: Variables, limit: int | None
) -> tuple[str, ReplyForm]:
    """The prompt for a new turn. An empty, closed thought at its end is how templates switch thinking off."""
    text = program.text(messages, tools, settings, limit)
    form = program.reply_form
    if not form.thinking:
        return text, form
    if form.harmony:  # its template has no such switch, and the end of any message looks like that of a thought
        closed = settings.get("enable_thinking") is False and settings["add_generation_prompt"]
        return text + "".join(form.thinking) * closed, replace(form, closed=closed)
    opened, closed = map(text.rstrip().endswith, form.thinking)
    if closed:
        return text, replace(form, closed=True, unmarked=False)
    asked = not opened and settings.get("enable_thinking") is True and program.invites_thinking(settings)
    return text, replace(form, opened=opened, asked=asked)


def _continuing(
    program: Program, messages: Conversation, tools: Tools, settings: Variables, limit: int | None
) -> tuple[str, ReplyForm]:
    """The prompt that ends inside the last message: in its answer, or in its thinking if it has no more."""
    *earlier, last = messages
    if last["role"] != "assistant" or "tool_calls" in last:
        raise RequestError("continue_final_message needs a last message from the assistant, with no tool calls.")
    answer = last["content"]
    thought = last.get("reasoning_content")
    opener, closer = program.reply_form.thinking or ("", "")
    if answer.lstrip().startswith(opener) and closer not in answer:
        thought = answer.lstrip().removeprefix(opener)
        answer = ""
    if not answer and earlier:
        text, form = _beginning(program, earlier, tools, settings | {"add_generation_prompt": True}, limit)
        if not opener or thought is None or form.closed:
            return text, form
        start = text if form.opened else text + opener + "\n" * (not form.harmony)
        return start + thought.lstrip("\n"), replace(form, opened=True, continued=bool(thought.strip()))
    messages = [*earlier, last | {"content": answer + _CUT}]
    text, found, _ = program.text(messages, tools, settings | {"add_generation_prompt": False}, limit).rpartition(_CUT)
    if not found:
        raise RequestError("The chat template leaves out the last message, so it cannot be continued.")
    return text, replace(program.reply_form, closed=True, continued=True)


def _later_conversations(messages: Conversation, tools: Tools) -> list[Conversation]:
    """Stand-ins for what may come next: another turn, a tool's result, and another question after the same preamble.

    Each parts from this conversation where a message begins, so no mark tells anything about the inside of one.
    """
    later = [[*messages, {"role": "assistant", "content": _UNLIKE}, {"role": "user", "content": _UNLIKE}]]
    if tools:
        call = {"id": "call_0000", "function": {"name": tools[0]["function"]["name"], "arguments": {}}}
        result = {"role": "tool", "tool_call_id": "call_0000", "content": _UNLIKE}
        later.append([*messages, {"role": "assistant", "content": "", "tool_calls": [call]}, result])
    # The first and the last of the messages with which a user opens: agents put their context before the question.
    opening = takewhile(lambda message: message["role"] in ("system", "user"), messages)
    questions = [i for i, message in enumerate(opening) if message["role"] == "user"]
    for at in {*questions[:1], *questions[-1:]}:
        if at or tools:
            later.append([*messages[:at], {"role": "user", "content": _UNLIKE}])
    return later


def _shared_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
