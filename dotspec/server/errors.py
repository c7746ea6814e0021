"""Every failure, in the shapes that OpenAI's and Anthropic's clients turn into exceptions."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastapi.responses import JSONResponse

from dotspec.errors import ContextError, DotspecError, OutOfMemoryError, RequestError, SchemaError

logger = logging.getLogger("dotspec.server")

TOO_LONG = "context_length_exceeded"  # clients trim their history when they see this code
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        text: str | None = None,
    ) -> None:
        # A message may quote the request, and JSON inside one of its strings can spell a lone surrogate.
        self.message = message.encode(errors="backslashreplace").decode()
        self.status = status
        self.param = param
        self.code = code
        self._written = {} if text is None else {"text": text}  # by the model, where that broke a schema
        super().__init__(self.message)

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code, **self._written}
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        opening = "prompt is too long: " if self.code == TOO_LONG else ""  # that protocol has these words for a code
        error: dict[str, Any] = {"type": kind, "message": opening + self.message, **self._written}
        if self.param == "thread":  # the SDK's tool runner asks for one, and on this code sends whole histories instead
            error["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        return {"type": "error", "error": error}

    def response(self, path: str) -> JSONResponse:
        body = self.for_anthropic() if "/v1/messages" in path else self.for_openai()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def explain(error: Exception, paths: Iterable[Path] = ()) -> ApiError:
    """What the client is told about an exception. Of the server's `paths` it learns only the files' names."""
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, DotspecError):
        logger.error("A request failed", exc_info=error)
        return ApiError("The server failed on this request. Its log has the details.", 500)
    message = str(error)
    for path in paths:
        message = message.replace(str(path), path.name)
    if isinstance(error, SchemaError):  # not a 5xx, on which clients would ask again for the same answer
        return ApiError(message, code="schema_violation", text=error.text)
    if isinstance(error, RequestError):
        return ApiError(message, code=TOO_LONG if isinstance(error, ContextError) else None)
    if isinstance(error, OutOfMemoryError):
        return ApiError(message, 503, code="out_of_memory")
    logger.warning("%s", error)  # the engine is closed, or its weights are damaged
    return ApiError(message, 503)
