"""OpenAI-shaped messages and tools, checked and brought into the one shape that every template reads.

Content becomes a string and tool-call arguments a mapping. The caller's objects are never changed.
"""

import json
from collections.abc import Mapping
from typing import Any

from dotspec.errors import RequestError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def clean_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list such as [{'role': 'user', 'content': 'Hello'}].")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def clean_tools(tools: Any) -> list[dict[str, Any]]:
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
        cleaned.append({"type": "function", "function": function})
    return cleaned


def chosen_tools(choice: Any, tools: list[dict[str, Any]]) -> tuple[dict[str, dict[str, Any]], bool]:
    """The functions that a `tool_choice` leaves to the model, by name, and whether it must call one."""
    offered = {tool["function"]["name"]: tool["function"] for tool in tools}
    match choice:
        case "none":
            return {}, False
        case None | "auto" | "required":
            names, required = list(offered), choice == "required"
        case {"type": "function"}:
            names, required = [_function(choice, "tool_choice")["name"]], True
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names, required = [_function(tool, "Each allowed tool")["name"] for tool in allowed], mode == "required"
        case _:
            raise RequestError('tool_choice must be "none", "auto", "required", a named function or allowed_tools.')
    if set(names) - offered.keys() or (required and not names):
        raise RequestError("tool_choice demands a tool that is not in tools.")
    return {name: offered[name] for name in names}, required


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a mapping with a role and content, not {type(message).__name__}.")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where} has the role {role!r}; expected one of {', '.join(_ROLES)}.")
    if "content" not in message and role != "assistant":
        raise RequestError(f"{where} has no content.")
    cleaned = _present(message) | {"role": _ROLES[role], "content": _text(message.get("content"), where)}
    if role == "assistant":
        cleaned["content"] = cleaned["content"] or _text(cleaned.get("refusal"), where)
        if isinstance(cleaned.get("reasoning"), str):  # clients use either name, and most templates only this one
            cleaned.setdefault("reasoning_content", cleaned["reasoning"])
    calls = cleaned.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list.")
    if calls:
        cleaned["tool_calls"] = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return cleaned


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where}.content must be a string or a list of text parts, not {type(content).__name__}.")
    return "".join(_part(part, where) for part in content)


def _part(part: Any, where: str) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
    if kind not in ("text", "refusal"):
        raise RequestError(f"{where} has a part of type {kind!r}; dotspec reads text only.")
    if not isinstance(part, Mapping) or not isinstance(part.get(kind), str):
        raise RequestError(f"Each part of {where}.content must look like {{'type': 'text', 'text': '...'}}.")
    return part[kind]


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):  # a model once wrote them, and if it wrote badly the conversation must still go on
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
        arguments = arguments if isinstance(arguments, dict) else {}
    if not isinstance(arguments, Mapping):
        raise RequestError(f"The arguments of {where} must be a JSON object.")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": function | {"arguments": dict(arguments)}}


def _function(wrapper: Any, where: str) -> dict[str, Any]:
    """The function inside a tool or a call. transformers also allows it bare, without the wrapper."""
    if not isinstance(wrapper, Mapping) or wrapper.get("type", "function") != "function":
        raise RequestError(f"{where} must be a mapping of type 'function'.")
    function = wrapper.get("function", wrapper)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError(f"{where} needs a function with a name.")
    return _present(function)


def _present(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send null for fields they do not use, while templates test whether a key exists."""
    return {key: value for key, value in mapping.items() if value is not None}
