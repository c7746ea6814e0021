"""OpenAI's /v1/chat/completions and /v1/completions, whose shapes are nearly the engine's own."""

# ruff: noqa: RUF012 (pydantic copies a default)

import time
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt
from sse_starlette import ServerSentEvent

from dotspec.results import Chunk, TokenLogprob
from dotspec.server.body import Json
from dotspec.server.errors import ApiError
from dotspec.server.limits import MAX_LOGPROBS
from dotspec.server.protocols.figures import Speller, timings, usage
from dotspec.server.replies import Events, Responder, event, new_id
from dotspec.server.requests import (
    CHAT_OPTIONS,
    OPTIONS,
    AlternativeCount,
    Body,
    BodyPart,
    Generation,
    Ignored,
    Many,
    TokenCount,
    or_text,
    unsupported,
)
from dotspec.server.service import Service

Salt = Annotated[Any, Field(description="Stands in for cache_salt.")]
DONE = ServerSentEvent("[DONE]", sep="\n")


class OpenAiBody(Body):
    """With the fields that label a request for OpenAI's records and routing."""

    stream: bool = False
    user: Salt = None
    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    safety_identifier: Salt = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None


class StreamOptions(BodyPart):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class TextPart(BodyPart):
    text: str


class Prediction(BodyPart):
    content: Annotated[Many[TextPart], or_text(lambda text: {"text": text})]


class ChoicesBody(OpenAiBody):
    n: int = Field(1, ge=1)
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: TokenCount | None = None
    response_format: Json = {"type": "text"}
    prediction: Prediction | str | None = None
    # Features that dotspec lacks, with the values that ask for none of them.
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    modalities: Many[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    functions: list[Any] = Field([], max_length=0)
    function_call: Literal["none", "auto"] = "none"
    cache_prompt: Literal[True] = True

    def _generation(self, prompts: list[Any], **translated: Any) -> Generation:
        for name, value in (self.stream_options.model_extra or {}).items():
            if value is not False:
                raise unsupported(f"stream_options.{name}")
        schema = format_schema(self.response_format, "response_format")
        prediction = self.prediction
        if schema is not None and "json_schema" in self.model_fields_set:
            raise ApiError("Give response_format or json_schema, not both.", param="response_format")
        if isinstance(prediction, Prediction):
            prediction = "".join(part.text for part in prediction.content)
        translated |= {"max_tokens": self.max_completion_tokens, "json_schema": schema, "prediction": prediction}
        return Generation(prompts, self.options(**translated), self.n)


def format_schema(given: Json, name: str) -> Json | None:
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema", "schema": dict(schema)}:  # as the other protocols write it
            return schema
        case {"type": "json_object"}:
            return given.get("schema") or {"type": "object"}  # llama.cpp's clients put a schema here
    raise ApiError(f'{name} must have the type "text", "json_object", or "json_schema" with a schema.', param=name)


class ChatRequest(ChoicesBody):
    """Answers `messages` through the model's chat template."""

    passed_on = CHAT_OPTIONS

    messages: Many[Json] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0
    echo: Literal[False] = False

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self._generation([self.messages], logprobs=self.top_logprobs if self.logprobs else None)


class TextRequest(ChoicesBody):
    """Continues `prompt`: a string, a list of token ids, or a list of those."""

    passed_on = OPTIONS

    prompt: str | Many[StrictInt] | Many[str | Many[StrictInt]] = Field(examples=["Once upon a time"])
    logprobs: AlternativeCount | None = None
    echo: bool = False

    def generation(self) -> Generation:
        prompt = self.prompt
        prompts: Any = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        return self._generation(prompts, logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None)


class ChoicesResponder(Responder):
    id_prefix: str
    objects: tuple[str, str]  # what a whole reply is called, and an event

    def __init__(self, body: ChoicesBody, generation: Generation, service: Service) -> None:
        super().__init__(body, generation, service)
        self._heading = {
            "id": new_id(self.id_prefix),
            "object": self.objects[body.stream],
            "created": int(time.time()),
            "model": self.model,
        }
        self._spellers = [Speller(self.tokenizer) for _ in self.choices]
        self._begun: set[int] = set()  # choices that have been spelled in part
        self._logprobs_held = 0

    def add(self, index: int, chunk: Chunk) -> None:
        super().add(index, chunk)
        if chunk.logprobs and not self.body.stream:
            self._hold_logprobs(len(chunk.logprobs))

    def events(self, index: int, chunk: Chunk) -> Events:
        first = index not in self._begun
        element = self._element(index, [chunk])
        if first or chunk.text or chunk.reasoning or chunk.logprobs or chunk.finish_reason or "trace" in element:
            data = self._heading | {"choices": [element]}
            if self.body.stream_options.include_usage:
                data["usage"] = None
            if all(choice.finish_reason for choice in self.choices):
                data["timings"] = timings(self.choices)
            yield event(data)

    def closing(self) -> Events:
        if self.body.stream_options.include_usage:
            yield event(self._with_totals([]))
        yield DONE

    def failure(self, error: ApiError) -> Events:
        yield event(error.for_openai())
        yield DONE

    def whole(self) -> Json:
        return self._with_totals([self._element(i, choice.chunks) for i, choice in enumerate(self.choices)])

    def _with_totals(self, elements: list[Json]) -> Json:
        totals = {"usage": usage(self.choices, self.generation.n), "timings": timings(self.choices)}
        return self._heading | {"choices": elements} | totals

    def _hold_logprobs(self, tokens: int) -> None:
        self._logprobs_held += tokens * (1 + self.generation.options["logprobs"])
        if self._logprobs_held > MAX_LOGPROBS:
            message = f"A reply may hold {MAX_LOGPROBS:,} logprobs, alternatives included. Split the request."
            raise ApiError(message, param="logprobs")

    def _element(self, index: int, chunks: list[Chunk]) -> Json:
        """An element of `choices`, for one chunk or for all."""
        element = {"index": index, **self._content(index, chunks), "finish_reason": chunks[-1].finish_reason}
        if self.generation.options.get("trace"):
            element["trace"] = [self._spellers[index].round(chunk) for chunk in chunks]
        self._begun.add(index)
        return element

    @abstractmethod
    def _content(self, index: int, chunks: list[Chunk]) -> Json: ...


class ChatResponder(ChoicesResponder):
    id_prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, chunks: list[Chunk]) -> Json:
        said: Any = chunks[-1] if self.body.stream else chunks[-1].completion
        calls = [call | {"id": new_id("call_")} for call in said.tool_calls]
        if self.body.stream:
            calls = [{"index": i, **call} for i, call in enumerate(calls)]
            message: Json = {} if index in self._begun else {"role": "assistant", "content": ""}
        else:
            message = {"role": "assistant", "content": None if calls else ""}
        fields = {"content": said.text, "reasoning_content": said.reasoning, "tool_calls": calls}
        message |= {name: value for name, value in fields.items() if value}
        entries = [entry for chunk in chunks for entry in chunk.logprobs or ()]
        logprobs = self._spellers[index].chat_logprobs(entries) if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}


class TextResponder(ChoicesResponder):
    id_prefix = "cmpl-"
    objects = "text_completion", "text_completion"

    def __init__(self, body: TextRequest, generation: Generation, service: Service) -> None:
        super().__init__(body, generation, service)
        self._echoes: list[tuple[str, list[int]]] = []  # each prompt's text and tokens
        for prompt in generation.prompts if body.echo else ():
            given_as_text = isinstance(prompt, str)
            tokens = self.tokenizer.prompt(prompt) if given_as_text else prompt
            self._echoes.append((prompt if given_as_text else Speller(self.tokenizer).text(tokens), tokens))
            if body.logprobs is not None:
                self._hold_logprobs(len(tokens) * generation.n)

    def _content(self, index: int, chunks: list[Chunk]) -> Json:
        text = "".join(chunk.text for chunk in chunks)
        speller = self._spellers[index]
        entries: list[TokenLogprob | int] = [entry for chunk in chunks for entry in chunk.logprobs or ()]
        if self._echoes and index not in self._begun:
            echo, tokens = self._echoes[index // self.generation.n]
            text = echo + text
            entries = [tokens[0], *(chunks[0].prompt_logprobs or ()), *entries]
            speller.offset = len(echo) - len(Speller(self.tokenizer).text(tokens))  # a BOS is not in the text
        return {"text": text, "logprobs": None if self.body.logprobs is None else speller.text_logprobs(entries)}
