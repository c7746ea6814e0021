"""OpenAI-shaped messages and tools, checked and brought into the one shape that every template reads.

Content becomes a string and tool-call arguments a mapping. The caller's objects are never changed.

What a user sends is refused if the model cannot read it. What a tool or a model made is mended instead: an agent sends
it again on every turn, so a refusal would end its session for good.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dotspec.chat.values import as_json
from dotspec.errors import RequestError

Message = dict[str, Any]
Conversation = list[Message]
Tools = list[dict[str, Any]]

ORIGIN = "dotspec.origin"  # a key under which a protocol says what errors should call a message
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type
_MEDIA = re.compile("image|audio|video|file|document|screenshot")  # in the type of a part
_MEDIA_KEYS = ("source", "data", "url", "image_url", "file_data", "file_id", "file_url")  # or it is only a record
_THOUGHT = re.compile("thinking|reasoning")
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{200,}")


def clean_messages(messages: Any) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list such as [{'role': 'user', 'content': 'Hello'}].")
    cleaned: Conversation = []
    in_loop = False  # the assistant has called a tool, and not yet answered
    for i, given in enumerate(messages):
        cleaned.append(message := _message(given, f"messages[{i}]", in_loop))
        if message["role"] in ("assistant", "tool"):
            in_loop = message["role"] == "tool" or "tool_calls" in message
    return cleaned


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def without_surrogates(value: Any) -> Any:
    """Clients that count in UTF-16 cut characters in half. Each half becomes U+FFFD."""
    return map_strings(value, lambda text: text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text))


def clean_tools(tools: Any) -> Tools:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise RequestError("tools must be a list of {'type': 'function', 'function': {'name': ..., ...}}.")
    cleaned = []
    for i, tool in enumerate(tools):
        function = _function(tool, f"tools[{i}]")
        parameters = function.get("parameters", {})
        if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties", {}), Mapping):
            raise RequestError(f"The parameters of tools[{i}] must be the JSON schema of an object.")
        function = present({"strict": tool.get("strict")}) | function  # some clients put it beside the function
        if not isinstance(function.get("strict", False), bool):
            raise RequestError(f"strict in tools[{i}] must be true or false.")
        cleaned.append({"type": "function", "function": function})
    return cleaned


def chosen_tools(choice: Any, tools: Tools) -> tuple[dict[str, dict[str, Any]], bool]:
    """The functions that a `tool_choice` leaves to the model, by name, and whether it must call one."""
    offered = {tool["function"]["name"]: tool["function"] for tool in tools}
    match choice:
        case "none":
            return {}, False
        case None | "auto" | "required":
            names = list(offered)
            required = choice == "required"
        case {"type": "function"}:
            names = [_function(choice, "tool_choice")["name"]]
            required = True
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = [_function(tool, "Each allowed tool")["name"] for tool in allowed]
            required = mode == "required"
        case _:
            raise RequestError('tool_choice must be "none", "auto", "required", a named function or allowed_tools.')
    if set(names) - offered.keys() or (required and not names):
        raise RequestError("tool_choice demands a tool that is not in tools.")
    return {name: offered[name] for name in names}, required


def _message(message: Any, where: str, in_loop: bool) -> Message:
    """Clients put a tool's images into a user's message beside its result, so that one counts as the tool's."""
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a mapping with a role and content, not {type(message).__name__}.")
    where = str(message.get(ORIGIN, where))[:100]
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where} has the role {role!r}; expected one of {', '.join(_ROLES)}.")
    role = _ROLES[role]
    from_user = role in ("system", "user") and not in_loop
    if from_user and "content" not in message:
        raise RequestError(f"{where} has no content.")
    cleaned = present(message) | {"role": role}
    cleaned.pop(ORIGIN, None)
    if role == "assistant":
        cleaned = _with_thought(cleaned)
    if "tool_call_id" in cleaned:
        cleaned["tool_call_id"] = str(cleaned["tool_call_id"])
    content = cleaned.get("content", "")
    content = content or cleaned.get("refusal", content)
    cleaned["content"] = _sent_text(content, where) if from_user else made_text(content)
    calls = cleaned.pop("tool_calls", [cleaned.pop("function_call")] if "function_call" in cleaned else [])
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list.")
    if calls and role == "assistant":
        cleaned["tool_calls"] = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return cleaned if from_user else without_surrogates(cleaned)


def _with_thought(message: Message) -> Message:
    """Clients and templates have several names for an assistant's thinking, and some make it a part of the content."""
    thoughts = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    if _is_parts(parts := message.get("content", "")):
        inside = [part for part in parts if _THOUGHT.search(part["type"])]
        thoughts.append("\n".join(str(part.get("thinking", part.get("text", ""))) for part in inside))
        message["content"] = [part for part in parts if not _THOUGHT.search(part["type"])]
    thought = next((text for text in thoughts if text and isinstance(text, str)), None)
    return message | ({"reasoning_content": thought, "thinking": thought} if thought else {})


def _is_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("type"), str) for part in content
    )


def made_text(content: Any) -> str:
    """What a tool or a model made, whatever its shape. Parts go on lines of their own."""
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, map(_made_part, content))) if _is_parts(content) else as_json(content)


def _made_part(part: Mapping[str, Any]) -> str:
    if (text := _text_of(part)) is not None:
        return text
    match part:
        case {"source": {"type": "text", "data": str(text)}}:  # Anthropic's document of plain text
            return text
    if (media := _MEDIA.search(part["type"])) and not part.keys().isdisjoint((part["type"], *_MEDIA_KEYS)):
        return f"[{media[0]} omitted: this model reads only text]"
    return _BASE64.sub("...", as_json(part))


def _sent_text(content: Any, where: str) -> str:
    """What a user sent, which must be text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where}.content must be a string or a list of text parts, not {type(content).__name__}.")
    for part in content:
        kind = str(part.get("type", "text")) if isinstance(part, Mapping) else "text"
        if kind not in _TEXT_KEYS:
            raise RequestError(f"{where} has a part of type {kind[:100]!r}; dotspec reads text only.")
        if not isinstance(part, Mapping) or _text_of(part) is None:
            raise RequestError(f"Each part of {where}.content must look like {{'type': 'text', 'text': '...'}}.")
    return "\n".join(filter(None, map(_text_of, content)))


def _text_of(part: Mapping[str, Any]) -> str | None:
    text = part.get(_TEXT_KEYS.get(part.get("type", "text"), ""))
    return text if isinstance(text, str) else None


def _call(call: Any, where: str) -> dict[str, Any]:
    """A model once wrote it, and if it wrote badly the conversation must still go on."""
    function = call.get("function") or call.get("custom") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function:
        raise RequestError(f"{where} must be a mapping with a name and arguments.")
    arguments = function.get("arguments", {"input": function["input"]} if "input" in function else None)
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments} if arguments else {}
    identity = {"id": str(call["id"])} if call.get("id") else {}
    name = str(function.get("name") or "unknown")
    return identity | {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}


def _function(wrapper: Any, where: str) -> dict[str, Any]:
    """The function inside a tool or a choice of one. transformers also allows it bare, without the wrapper."""
    if not isinstance(wrapper, Mapping) or wrapper.get("type", "function") != "function":
        raise RequestError(f"{where} must be a mapping of type 'function'.")
    function = wrapper.get("function", wrapper)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError(f"{where} needs a function with a name.")
    return present(function)


def present(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send null for fields they do not use, while templates test whether a key exists."""
    return {key: value for key, value in mapping.items() if value is not None}
