"""A line of an OpenAI Batch file: `custom_id`, `method`, `url`, and the request as `body`."""

from typing import Any

from dotspec.errors import RequestError

_URLS = ("/v1/chat/completions", "/v1/completions")
_IGNORED = ("model", "user", "metadata", "store", "stream", "service_tier", "prompt_cache_key", "safety_identifier")


def request_of(url: Any, body: dict[str, Any]) -> dict[str, Any]:
    """`prompt` or `messages`, and options. A field that dotspec lacks is left for the engine to refuse by name."""
    if url not in _URLS and f"/v1{url}" not in _URLS:  # Azure leaves the version out
        raise RequestError(f"Its url is {url!r}, and only {' and '.join(_URLS)} can be answered.")
    request = {name: value for name, value in body.items() if name not in _IGNORED and value is not None}
    if not isinstance(request.get("messages"), list) and not isinstance(request.get("prompt"), str):
        raise RequestError('Its body has neither "messages" nor a "prompt" that is text.')
    if request.pop("n", 1) != 1:
        raise RequestError("Its n is not 1. Repeat the line for each answer.")
    if "max_completion_tokens" in request:
        request["max_tokens"] = request.pop("max_completion_tokens")
    alternatives = request.pop("top_logprobs", 0)
    if isinstance(request.get("logprobs"), bool):
        request["logprobs"] = alternatives if request["logprobs"] else None
    match request.pop("response_format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"type": "json_object"}:
            request["json_schema"] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            request["json_schema"] = schema
        case _:
            raise RequestError("Its response_format must be text, json_object, or json_schema with a schema.")
    return request
