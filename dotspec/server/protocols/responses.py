"""OpenAI's /v1/responses, without state: a request brings its whole history.

Its tools may be grouped in namespaces, or take free text. The model sees plain functions: one in a namespace is called
NAMESPACE.NAME, and free text is the one argument, `input`.
"""

# ruff: noqa: RUF012 (pydantic copies a default)

import itertools
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from sse_starlette import ServerSentEvent

from dotspec.chat.messages import ORIGIN, present
from dotspec.server.body import Json
from dotspec.server.errors import ApiError
from dotspec.server.protocols.completions import OpenAiBody, format_schema
from dotspec.server.replies import BlockResponder, Events, OutputBlock, event, new_id
from dotspec.server.requests import (
    CHAT_OPTIONS,
    BodyPart,
    Generation,
    Ignored,
    Many,
    Settings,
    TokenCount,
    function_tool,
    or_text,
    past_call,
    unsupported,
)
from dotspec.server.service import Service

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NEEDING_STATE = ("item_reference", "additional_tools", "configuration_update", "compaction_trigger")  # items' types


class Named(BodyPart):
    name: str
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


class Function(Named):
    type: Literal["function", "custom"]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json = {}

    def for_chat(self) -> Json:
        if self.type == "function":
            return function_tool(
                self.full_name, description=self.description, parameters=self.parameters, strict=self.strict
            )
        grammar = (
            f"\nThe input follows this grammar:\n{self.format['definition']}" if "definition" in self.format else ""
        )
        return function_tool(self.full_name, description=(self.description or "") + grammar, parameters=_FREE_TEXT)


class Namespace(BodyPart):
    type: Literal["namespace"]
    name: str
    tools: Many[Function]


class CachedSearch(BodyPart):
    """Codex offers a search of the server's own copy of the web. There is none here, so it is left out."""

    type: Literal["web_search"]
    external_web_access: Literal[False]


class NamedChoice(Named):
    type: Literal["function", "custom"]


class AllowedTools(BodyPart):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[NamedChoice]


class Reasoning(Settings):
    effort: str | None = None
    summary: Ignored = None
    generate_summary: Ignored = None
    context: Ignored = None


class TextSettings(Settings):
    format: Json = {"type": "text"}
    verbosity: Ignored = None  # a hint, which agents send by default


class ResponsesRequest(OpenAiBody):
    """Answers `input`, which holds the whole history."""

    passed_on = CHAT_OPTIONS - {"logprobs", "trace"}

    input: Annotated[Many[Json], or_text(lambda text: {"role": "user", "content": text})] = Field(examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Many[Annotated[Function | Namespace | CachedSearch, Field(discriminator="type")]] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextSettings = TextSettings()
    include: Many[str] = []  # all but one name parts that no reply here has
    truncation: Ignored = None  # a history that is too long is refused either way
    stream_options: Ignored = None
    client_metadata: Ignored = None
    max_tool_calls: Ignored = None  # of built-in tools
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0

    def generation(self) -> Generation:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include: message.output_text.logprobs")
        choice: Any = self.tool_choice
        if isinstance(choice, NamedChoice):
            choice = function_tool(choice.full_name)
        elif isinstance(choice, AllowedTools):
            allowed = {"mode": choice.mode, "tools": [function_tool(tool.full_name) for tool in choice.tools]}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
        options = self.options(
            max_tokens=self.max_output_tokens,
            tools=[function.for_chat() for function in self.functions()],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            json_schema=format_schema(self.text.format, "text.format"),
        )
        return Generation([self._messages()], options)

    def functions(self) -> Iterator[Function]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from (function.model_copy(update={"namespace": tool.name}) for function in tool.tools)
            elif isinstance(tool, Function):
                yield tool

    def _messages(self) -> list[Json]:
        """An assistant's turn is a run of items here, and one message to a template."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for i, item in enumerate(self.input):
            message = _as_message(present(item), f"input[{i}]")
            if messages and messages[-1]["role"] == message["role"] == "assistant":
                for key in ("content", "tool_calls"):
                    messages[-1][key] += message[key]
            else:
                messages.append(message | {ORIGIN: f"input[{i}]"})
        if not messages:
            raise ApiError("input must not be empty.", param="input")
        return messages


def _as_message(item: Json, where: str) -> Json:
    """An item in the chat protocol's shape. The engine checks and mends what it holds."""
    kind = item.get("type", "message")
    turn: Json = {"role": "assistant", "content": [], "tool_calls": []}
    if kind in _NEEDING_STATE:
        raise unsupported(f"{where}.type {kind}")
    if kind in ("function_call", "custom_tool_call"):
        arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
        name = _full_name(item.get("namespace"), item.get("name", ""))
        return turn | {"tool_calls": [past_call(item.get("call_id"), name, arguments)]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":
        parts = _parts(item.get("content") or item.get("summary", []))
        return turn | {"content": [part | {"type": "thinking"} for part in parts]}
    if kind != "message":  # the work of a tool that runs at OpenAI, from a session that began there
        return {"role": "tool", "tool_call_id": kind, "content": [item]}
    if item.get("role") == "assistant":
        return turn | {"content": _parts(item.get("content", []))}
    return {"role": item.get("role")} | present({"content": item.get("content")})


def _parts(content: Any) -> list[Json]:
    listed = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"type": "text", "text": str(part)} for part in listed]


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class ResponsesResponder(BlockResponder):
    def __init__(self, body: ResponsesRequest, generation: Generation, service: Service) -> None:
        super().__init__(body, generation, service)
        self._functions = {function.full_name: function for function in body.functions()}
        self._numbers = itertools.count()
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": generation.options["temperature"],
            "tools": [],
            "tool_choice": "auto",
        } | body.model_dump(include={"tools", "tool_choice", "metadata"}, exclude_unset=True)

    def opening(self) -> Events:
        yield self._event("response.created", response=self._response)
        yield from self.ping()

    def ping(self) -> Events:
        yield self._event("response.in_progress", response=self._response)  # Codex does not count a comment as life

    def begin(self, block: OutputBlock) -> Events:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        yield self._event("response.output_item.added", output_index=len(self.blocks) - 1, item=item)
        if block.kind != "call":
            yield self._inside(block, "content_part.added", part=_part(block))

    def grow(self, block: OutputBlock, text: str) -> Events:
        if block.kind == "thinking":
            yield self._inside(block, "reasoning_text.delta", delta=text)
        elif block.kind == "text":
            yield self._inside(block, "output_text.delta", delta=text, logprobs=[])
        elif self._functions[block.name].type == "function":
            yield self._inside(block, "function_call_arguments.delta", delta=text)

    def end(self, block: OutputBlock) -> Events:
        item = self._item(block)
        if block.kind == "thinking":
            yield self._inside(block, "reasoning_text.done", text=block.text)
        elif block.kind == "text":
            yield self._inside(block, "output_text.done", text=block.text, logprobs=[])
        elif "arguments" in item:
            yield self._inside(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        else:
            yield self._inside(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._inside(block, "custom_tool_call_input.done", input=item["input"])
        if block.kind != "call":
            yield self._inside(block, "content_part.done", part=_part(block))
        yield self._event("response.output_item.done", output_index=len(self.blocks) - 1, item=item)

    def closing(self) -> Events:
        response = self.summary()
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> Events:
        details = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        yield self._event("error", **details, param=error.param, **error.for_openai())
        yield self._event("response.failed", response=self._response | {"status": "failed", "error": details})

    def summary(self) -> Json:
        choice = self.choices[0]
        cut = choice.finish_reason == "length"
        return self._response | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": choice.stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": choice.stats.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": choice.token_count,
                "output_tokens_details": {"reasoning_tokens": choice.stats.thinking_tokens},
                "total_tokens": choice.stats.prompt_tokens + choice.token_count,
            },
        }

    def _item(self, block: OutputBlock) -> Json:
        cut = block.kind != "call" and block is self.blocks[-1] and self.choices[0].finish_reason == "length"
        item: Json = {"id": _item_id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        function = self._functions[block.name]
        item |= present({"call_id": f"call_{block.id}", "name": function.name, "namespace": function.namespace or None})
        if function.type == "function":
            return item | {"type": "function_call", "arguments": block.text}
        text = json.loads(block.text).get("input") if block.text else None
        return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else block.text}

    def _inside(self, block: OutputBlock, kind: str, **fields: Any) -> ServerSentEvent:
        place = {"item_id": _item_id(block), "output_index": len(self.blocks) - 1}
        return self._event(
            f"response.{kind}", **place, **({} if block.kind == "call" else {"content_index": 0}), **fields
        )

    def _event(self, kind: str, **fields: Any) -> ServerSentEvent:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, named=True)


def _item_id(block: OutputBlock) -> str:
    return {"thinking": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: OutputBlock) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
