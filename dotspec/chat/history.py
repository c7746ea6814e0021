"""Repairs of a conversation, for a template that would refuse it or drop a part of it.

Each returns new messages, and changes only the place that needs it. So a history that grows keeps its earlier prompt as
a prefix, as far as the template does. program.py finds out which repairs a template needs.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import count, groupby
from string import Template
from typing import Any

from dotspec.chat.messages import Conversation, Message, Tools
from dotspec.chat.tools import ToolForm, pieces, written
from dotspec.chat.values import as_json
from dotspec.tokenizer.tokenizer import SHIELD

Repair = Callable[[Conversation, ToolForm], Conversation]

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_NOTHING = SHIELD  # content that a template takes for text, and that encodes to no token
_MOVED = re.compile(rf"{SHIELD}#(\d+)#")  # see `with_text_moved`
_INSTRUCTIONS = """You have access to the following tools:
<tools>
{tools}
</tools>

To call a tool, reply in exactly this format:
{example}
The result will come in the next message. When you have what you need, answer the user in plain words."""


def paired(messages: Conversation, form: ToolForm) -> Conversation:
    """Every call has an id. Its result has that id and its name, and results come in the order of their calls."""
    new: Conversation = []
    numbers = count()
    for message, answered, strays in _rounds(messages):
        calls = []
        results = []
        for call, result in answered:
            name = call["function"]["name"]
            call_id = Template(form.call_id or "call_$id").substitute(name=name, id=next(numbers))
            call_id = call_id if form.call_id else call.get("id", call_id)
            function = {"name": name, "arguments": _Addable(call["function"]["arguments"])}
            calls.append({"id": call_id, "type": "function", "function": function})
            if result:
                results.append({"name": name} | result | {"tool_call_id": call_id})
        new += [message | {"tool_calls": calls} if calls else message, *results, *strays]
    return new


def with_tools_described(messages: Conversation, tools: Tools, form: ToolForm) -> Conversation:
    listed = "\n".join(map(as_json, tools))
    example = form.write([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
    return with_instruction(messages, _INSTRUCTIONS.format(tools=listed, example=example))


def with_instruction(messages: Conversation, text: str) -> Conversation:
    """Text at the end of the first system message, which is added if there is none."""
    first = int(messages[0]["role"] == "system")
    return [_joined([*messages[:first], {"role": "system", "content": text}]), *messages[first:]]


# The repairs


def with_strays_mended(messages: Conversation, form: ToolForm) -> Conversation:
    """A result without its call becomes a user's message, and a call without its result gets an empty one."""
    new: Conversation = []
    for message, answered, strays in _rounds(messages):
        new.append(_as_user(message) if message["role"] == "tool" else message)
        for call, result in answered:
            empty = {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": _NOTHING}
            new.append(result or empty)
        new += map(_as_user, strays)
    return new


def with_calls_as_text(messages: Conversation, form: ToolForm) -> Conversation:
    def spelled(message: Message) -> Message:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        calls = form.write([call["function"] for call in message["tool_calls"]])
        return rest | {"content": _preamble(message["content"], form) + calls}

    return [spelled(message) if "tool_calls" in message else message for message in messages]


def with_results_as_text(messages: Conversation, form: ToolForm) -> Conversation:
    return _as_users(messages, "tool")


def with_one_system(messages: Conversation, form: ToolForm) -> Conversation:
    """The leading system messages as one. A later one keeps its place, and so the prefix before it, as a user's."""
    at = _leading_systems(messages)
    return ([_joined(messages[:at])] if at else []) + without_system(messages[at:], form)


def without_system(messages: Conversation, form: ToolForm) -> Conversation:
    return _as_users(messages, "system")


def with_turns_joined(messages: Conversation, form: ToolForm) -> Conversation:
    """A user's or an assistant's messages in a row as one, unless a call comes between their texts."""
    runs: list[Conversation] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if (
            message["role"] in ("user", "assistant")
            and message["role"] == last.get("role")
            and "tool_calls" not in last
        ):
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def with_turns_ended(messages: Conversation, form: ToolForm) -> Conversation:
    """An assistant whom a user interrupted among its calls ends its turn, and no message is quite empty."""
    new: Conversation = []
    for message in messages:
        if message["role"] == "user" and new and (new[-1]["role"] == "tool" or "tool_calls" in new[-1]):
            new.append({"role": "assistant", "content": _NOTHING})
        empty = not message["content"].strip() and "tool_calls" not in message
        new.append(message | {"content": message["content"] + _NOTHING} if empty else message)
    return new


def with_user_first(messages: Conversation, form: ToolForm) -> Conversation:
    at = _leading_systems(messages)
    return messages if at < len(messages) and messages[at]["role"] == "user" else _with_empty_user(messages)


def with_user_last(messages: Conversation, form: ToolForm) -> Conversation:
    return [*messages, {"role": "user", "content": _NOTHING}] if messages[-1]["role"] == "assistant" else messages


def with_any_user(messages: Conversation, form: ToolForm) -> Conversation:
    """Templates tell a wrapped result from a user's question by its tag."""
    asked = any(m["role"] == "user" and not m["content"].startswith(RESULT_TAGS[0]) for m in messages)
    return messages if asked else _with_empty_user(messages)


def with_single_calls(messages: Conversation, form: ToolForm) -> Conversation:
    """A message for each call, with its result after it."""
    new: Conversation = []
    for message, answered, strays in _rounds(messages):
        for call, result in answered:
            new += filter(None, [message | {"tool_calls": [call]}, result])
            message = {"role": "assistant", "content": ""}
        new += strays if answered else [message]
    return new


def with_short_ids(messages: Conversation, form: ToolForm) -> Conversation:
    """Mistral's ids are nine letters and digits."""

    def short(call_id: Any) -> str:
        text = str(call_id)
        return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    def shortened(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message

    return list(map(shortened, messages))


def with_text_moved(messages: Conversation, form: ToolForm) -> Conversation:
    """For templates that show either a message's text or its calls.

    The text is set aside, and the first call's name gets a tag by which `with_text_restored` finds its place.
    """

    def moved(index: int, message: Message) -> Message:
        first, *others = message["tool_calls"]
        first = first | {"function": first["function"] | {"name": f"{SHIELD}#{index}#{first['function']['name']}"}}
        return message | {"content": "", "tool_calls": [first, *others], "moved": message["content"]}

    return [moved(i, m) if m["content"] and "tool_calls" in m else m for i, m in enumerate(messages)]


def with_text_restored(prompt: str, messages: Conversation, form: ToolForm) -> str:
    opening = written(form.start + form.call)
    opener = opening[: opening.index(pieces(opening)[0])] + pieces(opening)[0]
    texts = {str(i): message["moved"] for i, message in enumerate(messages) if "moved" in message}
    parts = _MOVED.split(prompt)  # text at even places, and the indices of messages at odd ones
    for at in range(1, len(parts), 2):
        before = parts[at - 1]
        if text := texts.pop(parts[at], ""):
            place = before.rfind(opener, -2 * len(opening))
            place = len(before) if place < 0 else place
            parts[at - 1] = before[:place] + _preamble(text, form) + before[place:]
    return "".join(parts[::2])


def with_thoughts(messages: Conversation, form: ToolForm) -> Conversation:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


# In the order in which they are applied.
REPAIRS: tuple[Repair, ...] = (
    with_strays_mended,
    with_calls_as_text,
    with_results_as_text,
    without_system,
    with_one_system,
    with_any_user,
    with_user_first,
    with_user_last,
    with_turns_joined,
    with_single_calls,
    with_turns_ended,
    with_short_ids,
    with_text_moved,
    with_thoughts,
)


def _rounds(messages: Conversation) -> Iterator[tuple[Message, list[tuple[Message, Message | None]], Conversation]]:
    """Each message, its calls with their results, and the other results that directly follow those."""
    at = 0
    while at < len(messages):
        message = messages[at]
        calls = message.get("tool_calls", ())
        results: dict[str | None, deque[Message]] = defaultdict(deque)  # by id; without one, by their order
        at += 1
        while calls and at < len(messages) and messages[at]["role"] == "tool":
            results[messages[at].get("tool_call_id")].append(messages[at])
            at += 1
        answered = []
        for call in calls:
            waiting = results.get(call.get("id")) or results.get(None)
            answered.append((call, waiting.popleft() if waiting else None))
        yield message, answered, [result for waiting in results.values() for result in waiting]


class _Addable(dict[str, Any]):
    """Most templates take arguments as a mapping, and some as a string."""

    def __str__(self) -> str:
        return as_json(self)

    def __radd__(self, text: str) -> str:
        return text + str(self)


def _leading_systems(messages: Conversation) -> int:
    return next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _with_empty_user(messages: Conversation) -> Conversation:
    at = _leading_systems(messages)
    return [*messages[:at], {"role": "user", "content": _NOTHING}, *messages[at:]]


def _preamble(text: str, form: ToolForm) -> str:
    """An assistant's words before its calls, which end a line where the calls do."""
    return text and Template(form.preamble).substitute(text=text) + "\n" * (form.between == "\n")


def _as_user(message: Message) -> Message:
    wrapped = f"\n{message['content']}\n".join(RESULT_TAGS)
    return {"role": "user", "content": wrapped if message["role"] == "tool" else message["content"]}


def _as_users(messages: Conversation, role: str) -> Conversation:
    """A role's messages as a user's, joined with any beside them, since many templates want turns to alternate."""
    new: Conversation = []
    for _, group in groupby(messages, lambda message: message["role"] in (role, "user")):
        run = list(group)
        if any(message["role"] == role for message in run):
            run = [_joined([_as_user(message) for message in run])]
        new += run
    return new


def _joined(messages: Conversation) -> Message:
    merged = {key: value for message in messages for key, value in message.items()}
    return merged | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}
