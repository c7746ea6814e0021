"""A conversation, rewritten for a template that cannot take it as it is. Each function returns new messages."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from typing import Any

from dotspec.chat import tools as forms
from dotspec.chat.calls import ToolForm

Messages = list[dict[str, Any]]

TAGS = "<tool_call></tool_call><tool_response></tool_response>"  # that stand in where a template has none
_EXAMPLES = {
    forms.QWEN_JSON: '<tool_call>{"name": "NAME", "arguments": {"KEY": "VALUE"}}</tool_call>',
    forms.DEEPSEEK: f'{forms.CALLS_BEGIN}{forms.CALL_BEGIN}NAME{forms.SEPARATOR}{{"KEY": "VALUE"}}'
    f"{forms.CALL_END}{forms.CALLS_END}",
    forms.DEEPSEEK_FENCED: f'{forms.CALLS_BEGIN}{forms.CALL_BEGIN}function{forms.SEPARATOR}NAME\n```json\n{{"KEY": '
    f'"VALUE"}}\n```{forms.CALL_END}{forms.CALLS_END}',
}
_INSTRUCTIONS = """You have access to the following tools:
<tools>
{tools}
</tools>

To call a tool, reply in exactly this format:
{example}
The result will come in the next message. When you have what you need, answer the user in plain words."""


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def shielded(messages: Messages, shield: Callable[[str], str]) -> Messages:
    """The program writes the system's and the assistant's text, and may mean the control tokens in it."""
    return [
        map_strings(message, shield)
        if message["role"] in ("user", "tool")
        else message | {key: map_strings(message[key], shield) for key in ("name", "tool_calls") if key in message}
        for message in messages
    ]


def with_one_system(messages: Messages) -> Messages:
    """The leading system messages as one. A later one keeps its place, and so the prefix before it, as a user's."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return _joined(leading) + without_system(messages[len(leading) :])


def without_system(messages: Messages) -> Messages:
    return _as_users(messages, "system", "{}")


def with_tools_described(messages: Messages, tools: Messages, form: ToolForm) -> Messages:
    if form not in _EXAMPLES:
        return messages
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    description = [{"role": "system", "content": _INSTRUCTIONS.format(tools=listed, example=_EXAMPLES[form])}]
    count = int(messages[0]["role"] == "system")
    return _joined(messages[:count] + description) + messages[count:]


def with_calls_as_text(messages: Messages) -> Messages:
    """Calls in Qwen's JSON form, which most models have seen, and their results as a user's words."""

    def written(message: dict[str, Any]) -> dict[str, Any]:
        calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
        lines = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
        return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *lines]))}

    messages = [written(message) if "tool_calls" in message else message for message in messages]
    return _as_users(messages, "tool", "<tool_response>\n{}\n</tool_response>")


def with_calls_for(form: ToolForm, messages: Messages) -> Messages:
    """Past calls as the templates of a form demand them."""
    if form in (forms.MISTRAL, forms.MISTRAL_LIST):
        messages = [m | {"tool_call_id": _short(m.get("tool_call_id"))} if m["role"] == "tool" else m for m in messages]
        return _map_calls(messages, lambda call: call | {"id": _short(call.get("id"))})
    if form in (forms.DEEPSEEK, forms.DEEPSEEK_FENCED):  # R1's shows calls only if the content is none
        messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]
        return _map_calls(
            messages, lambda c: c | {"function": c["function"] | {"arguments": _Addable(c["function"]["arguments"])}}
        )
    if form is forms.LLAMA:  # one call a message
        return [part for m in messages for part in [m | {"tool_calls": [c]} for c in m.get("tool_calls", ())] or [m]]
    return messages


class _Addable(dict[str, Any]):
    """Some of DeepSeek's templates take arguments as a mapping, and others add them to a string."""

    def __radd__(self, text: str) -> str:
        return text + json.dumps(self, ensure_ascii=False)


def _short(call_id: Any) -> str:
    """Mistral's ids are nine letters and digits."""
    text = str(call_id)
    return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def _map_calls(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _as_users(messages: Messages, role: str, layout: str) -> Messages:
    """A role's messages as a user's, joined with any beside them, since many templates want turns to alternate."""
    result: Messages = []
    for _, group in groupby(messages, lambda message: message["role"] in (role, "user")):
        run = list(group)
        if any(message["role"] == role for message in run):
            run = _joined(
                [{"role": "user", "content": layout.format(m["content"])} if m["role"] == role else m for m in run]
            )
        result += run
    return result


def _joined(messages: Messages) -> Messages:
    return [first | {"content": "\n\n".join(message["content"] for message in messages)} for first in messages[:1]]
