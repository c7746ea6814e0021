"""/tokenize and /detokenize. llama.cpp and vLLM name their fields differently, and clients of both are served."""

from pydantic import Field, StrictInt

from dotspec.chat import KEYWORDS
from dotspec.server.body import Json
from dotspec.server.errors import ApiError
from dotspec.server.requests import Body, Many
from dotspec.server.service import Service

PROMPTS_COUNTED = 4  # clients count a text to learn how much to cut, so it may be this many times the prompt limit


class TokenizeRequest(Body):
    """The ids of `content` (llama.cpp), of `prompt` (vLLM), or of the prompt that `messages` make."""

    passed_on = frozenset(KEYWORDS)

    content: str | None = Field(None, examples=["Hello"])
    add_special: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Many[Json] | None = None

    def answer(self, service: Service) -> Json:
        tokenizer = service.engine.tokenizer
        options = self.options()
        if [self.content, self.prompt, self.messages].count(None) != 2:
            raise ApiError("Give one of content, prompt and messages.")
        if self.messages is not None:
            tokens = rendered(service, self.messages, options)
        else:
            special = options.pop("parse_special", True) is not False
            if options:
                raise ApiError(f"{min(options)} needs messages.", param=min(options))
            tokens = tokenizer.encode(self.content or self.prompt or "", special=special, limit=_most_tokens(service))
            wanted = self.add_special or (self.prompt is not None and self.add_special_tokens)
            if wanted and tokenizer.add_bos and tokenizer.bos is not None and tokens[:1] != [tokenizer.bos]:
                tokens = [tokenizer.bos, *tokens]
        return {"tokens": tokens, "count": len(tokens), "max_model_len": service.context}


class DetokenizeRequest(Body):
    """The text of `tokens`, as both `content` and `prompt`."""

    tokens: Many[StrictInt] = Field(examples=[[72, 105]])

    def answer(self, service: Service) -> Json:
        if len(self.tokens) > _most_tokens(service):
            raise ApiError(f"tokens may hold at most {_most_tokens(service):,} ids.", param="tokens")
        text = service.engine.tokenizer.decode(self.tokens)
        return {"content": text, "prompt": text}


def rendered(service: Service, messages: list[Json], options: Json) -> list[int]:
    options = options | {"max_prompt_tokens": _most_tokens(service)}
    return service.engine.render(messages, **options)


def _most_tokens(service: Service) -> int:
    return PROMPTS_COUNTED * service.context
