"""Anthropic's /v1/messages, and its count_tokens."""

# ruff: noqa: RUF012 (pydantic copies a default)

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from sse_starlette import ServerSentEvent

from dotspec.chat.messages import ORIGIN, made_text, present
from dotspec.results import Chunk
from dotspec.server.body import Json
from dotspec.server.errors import ApiError
from dotspec.server.protocols.completions import format_schema
from dotspec.server.protocols.tokens import rendered
from dotspec.server.replies import BlockResponder, Events, OutputBlock, event, new_id
from dotspec.server.requests import (
    CHAT_OPTIONS,
    Body,
    BodyPart,
    Generation,
    Ignored,
    Many,
    Settings,
    function_tool,
    or_text,
    past_call,
)
from dotspec.server.service import Service

SIGNATURE = "unsigned"  # clients send thinking back only if it has one
# Claude Code's first system block. It is for Anthropic's books and differs each time, so no prefix would be reused.
_BILLING = "x-anthropic-billing-header:"
_AS_TEXT = or_text(lambda text: {"type": "text", "text": text})


class TextBlock(BodyPart):
    type: Literal["text"]
    text: str


class BlockMessage(BodyPart):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Json], _AS_TEXT] = []

    def for_chat(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own there. All other blocks are parts, which the engine reads."""
        parts = []
        calls = []
        for block in map(present, self.content):
            if block.get("type") == "tool_result":
                text = "Error: " * bool(block.get("is_error")) + made_text(block.get("content", ""))
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
            elif block.get("type") == "tool_use":
                calls.append(past_call(block.get("id"), block.get("name"), block.get("input")))
            else:
                parts.append(block)
        if parts or calls or not self.content:
            yield {"role": self.role, "content": parts, "tool_calls": calls}


class ToolDefinition(BodyPart):
    type: Literal["custom"] = "custom"  # the others run at Anthropic, or have schemas that only its models know
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(Settings):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Settings):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Ignored = None


class OutputConfig(Settings):
    effort: str | None = None
    format: Json | None = None


class KeepThinking(Settings):
    """The one edit of the history that changes nothing. Claude Code asks for it."""

    type: str = Field(pattern="^clear_thinking")
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class ContextManagement(Settings):
    edits: Many[KeepThinking] = []


class MessagesRequest(Body):
    """Answers `messages`, or goes on from the last one if it is the assistant's."""

    passed_on = CHAT_OPTIONS - {"logprobs", "trace"}

    messages: Many[BlockMessage] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    system: Annotated[Many[TextBlock], _AS_TEXT] = []
    stream: bool = False
    stop_sequences: Many[str] | None = None
    tools: Many[ToolDefinition] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # the older name of output_config.format
    context_management: ContextManagement = ContextManagement()
    metadata: Ignored = None
    cache_control: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None
    inference_geo: Ignored = None
    diagnostics: Ignored = None

    def generation(self) -> Generation:
        system = "\n\n".join(block.text for block in self.system if not block.text.startswith(_BILLING))
        messages = [{"role": "system", "content": system}] if system else []
        for i, message in enumerate(self.messages):
            messages += [turn | {ORIGIN: f"messages[{i}]"} for turn in message.for_chat()]
        choice = self.tool_choice
        shape = self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled"
        options = self.options(
            stop=self.stop_sequences,
            tools=[
                function_tool(tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict)
                for tool in self.tools
            ],
            tool_choice={"any": "required", "tool": function_tool(choice.name)}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=thinks,
            thinking_budget=self.thinking.budget_tokens,
            reasoning_effort=self.output_config.effort if thinks else None,
            json_schema=format_schema(shape, "output_config.format") if shape else None,
        )
        continued = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        return Generation([messages], {"continue_final_message": continued} | options)


class CountRequest(MessagesRequest):
    """Counts the tokens of the prompt that /v1/messages would read."""

    def answer(self, service: Service) -> Json:
        generation = self.generation()
        return {"input_tokens": len(rendered(service, generation.prompts[0], generation.options))}


class MessagesResponder(BlockResponder):
    def __init__(self, body: MessagesRequest, generation: Generation, service: Service) -> None:
        super().__init__(body, generation, service)
        self._service = service
        self._stop_string: str | None = None
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}

    def add(self, index: int, chunk: Chunk) -> None:
        super().add(index, chunk)
        self._stop_string = chunk.stop_string

    def opening(self) -> Events:
        prompt = rendered(self._service, self.generation.prompts[0], self.generation.options)
        usage = {"input_tokens": len(prompt), "output_tokens": 0}  # the last event tells how many were cached
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=self._message | empty)

    def ping(self) -> Events:
        yield _event("ping")

    def begin(self, block: OutputBlock) -> Events:
        yield _event("content_block_start", index=len(self.blocks) - 1, content_block=_content(block))

    def grow(self, block: OutputBlock, text: str) -> Events:
        if block.kind == "call":
            yield self._delta("input_json", partial_json=text)
        else:
            yield self._delta(block.kind, **{block.kind: text})

    def end(self, block: OutputBlock) -> Events:
        if block.kind == "thinking":
            yield self._delta("signature", signature=SIGNATURE)
        yield _event("content_block_stop", index=len(self.blocks) - 1)

    def closing(self) -> Events:
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Events:
        yield event(error.for_anthropic(), named=True)

    def summary(self) -> Json:
        return self._message | {"content": list(map(_content, self.blocks)), "usage": self._usage()} | self._ending()

    def _delta(self, kind: str, **fields: str) -> ServerSentEvent:
        return _event("content_block_delta", index=len(self.blocks) - 1, delta={"type": f"{kind}_delta", **fields})

    def _ending(self) -> Json:
        reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
        reason = reasons.get(self.choices[0].finish_reason or "", "stop_sequence" if self._stop_string else "end_turn")
        return {"stop_reason": reason, "stop_sequence": self._stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        stats = self.choices[0].stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,  # this protocol counts the two apart
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.choices[0].token_count,
            "output_tokens_details": {"thinking_tokens": stats.thinking_tokens},
        }


def _event(kind: str, **fields: Any) -> ServerSentEvent:
    return event({"type": kind, **fields}, named=True)


def _content(block: OutputBlock) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.text else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(block.text or "{}")}
