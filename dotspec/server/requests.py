"""The one request that the server runs, and what the protocols' request models have in common.

A model declares the fields that it translates, and those that change nothing. Any other must be an option of the
engine, which checks its value, or it is refused by name. So no field that matters is ever dropped.
"""

import dataclasses
import difflib
import reprlib
import sys
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError, model_validator

from dotspec.chat import KEYWORDS
from dotspec.chat.messages import present
from dotspec.options import Options
from dotspec.server.body import Json, parse_body
from dotspec.server.errors import ApiError
from dotspec.server.limits import MAX_ALTERNATIVES, MAX_REQUEST_STOPS

_THE_SERVERS = {"max_prompt_tokens", "prompt_logprobs", "prompt_progress", "cache_reuse"}  # no client may set these
OPTIONS = frozenset({field.name for field in dataclasses.fields(Options)} - _THE_SERVERS | {"repetition_penalty"})
CHAT_OPTIONS = OPTIONS | frozenset(KEYWORDS)
# What llama.cpp's and vLLM's clients mean by -1.
_MINUS_ONE = {"seed": None, "top_k": 0, "max_tokens": sys.maxsize, "thinking_budget": None}

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would make a million errors
AlternativeCount = Annotated[StrictInt, Field(ge=0, le=MAX_ALTERNATIVES)]
TokenCount = Annotated[StrictInt, Field(ge=-1)]
Ignored = Annotated[Any, Field(description="Any value; no effect.")]


@dataclasses.dataclass
class Generation:
    """What every protocol's request becomes."""

    prompts: list[Any]  # each a text, token ids, or messages in the chat protocol's shape
    options: Json  # keywords of `engine.astream`
    n: int = 1  # choices for each prompt, which are neighbours

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.n


def or_text(wrap: Callable[[str], Json]) -> BeforeValidator:
    """For a list that may be given as a string, which then stands for one item."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


class BodyPart(BaseModel):
    """A piece of a request. Its unknown fields, such as `id` and `cache_control`, are notes on it, and pass."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return present(given) if isinstance(given, dict) else given


class Settings(BodyPart):
    """A piece of a request whose every field asks for something."""

    model_config = ConfigDict(extra="forbid")


def _list_options(schema: Json, body: type["Body"]) -> None:
    """For /docs, whose "Try it out" starts from the example."""
    schema["examples"] = [{name: field.examples[0] for name, field in body.model_fields.items() if field.examples}]
    for name in sorted(body.passed_on):
        schema["properties"].setdefault(name, {"description": "See docs/API.md and docs/SERVER.md."})


class Body(BodyPart):
    model_config = ConfigDict(json_schema_extra=_list_options)
    passed_on: ClassVar[frozenset[str]] = frozenset()  # undeclared fields that go to the engine as they are

    model: Ignored = None

    @classmethod
    def read(cls, data: bytes) -> "Body":
        try:
            body = cls.model_validate(parse_body(data))
        except ValidationError as error:
            raise _invalid(error.errors()[0]) from None
        for name in body.model_extra or {}:
            if name not in cls.passed_on:
                near = difflib.get_close_matches(name[:100], {*cls.passed_on, *cls.model_fields}, 1, cutoff=0.7)
                raise unsupported(name, *near)
        return body

    def options(self, **translated: Any) -> Json:
        """The engine's keywords: those that came under their own names, and over them the `translated` ones."""
        options = (self.model_extra or {}) | present(translated)
        if "repetition_penalty" in options:
            options["repeat_penalty"] = options.pop("repetition_penalty")
        options |= {name: meaning for name, meaning in _MINUS_ONE.items() if options.get(name) == -1}
        if options.get("tool_choice") == "none":  # so it does not matter what kinds they are
            options.pop("tools", None)
        if isinstance(options.get("stop"), list) and len(options["stop"]) > MAX_REQUEST_STOPS:
            raise ApiError(f"stop may hold at most {MAX_REQUEST_STOPS} strings.", param="stop")
        if isinstance(variables := options.get("chat_template_kwargs"), dict):
            options["chat_template_kwargs"] = variables = present(variables)
            options["thinking"] = variables.pop("enable_thinking", options.get("thinking"))
        return options


def function_tool(name: str, **function: Any) -> Json:
    """A tool, a choice of one, or a call of one, in the chat protocol's shape."""
    return {"type": "function", "function": {"name": name, **present(function)}}


def past_call(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"id": call_id} | function_tool(name, arguments=arguments)


def unsupported(name: str, near: str | None = None) -> ApiError:
    advice = f"Did you mean {near}?" if near else "Leave it out."
    return ApiError(f"{name[:100]} is not supported. {advice}", param=name[:100], code="unsupported_parameter")


def _invalid(error: Any) -> ApiError:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])[1:200]
    if error["type"] == "extra_forbidden":
        return unsupported(path)
    given = "" if error["type"] == "missing" else f" It is {reprlib.repr(error['input'])}."
    code = "unsupported_parameter" if error["type"] in ("literal_error", "union_tag_invalid") else None
    return ApiError(f"{path}: {error['msg'][:500]}.{given}", param=path, code=code)
