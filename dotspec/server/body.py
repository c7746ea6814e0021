"""A request's bytes to a JSON object that is safe to hand on.

Python's parser accepts more than the code after it can handle: NaN, numbers that no float can hold, lone surrogates
and nesting that exhausts the stack. All of that is refused here, once.
"""

import asyncio
import json
from typing import Any

from fastapi import Request

from dotspec.chat.messages import without_surrogates
from dotspec.chat.values import strict_json
from dotspec.server.errors import ApiError
from dotspec.server.limits import BODY_SILENCE_SECONDS, MAX_NESTING, MAX_VALUES

Json = dict[str, Any]

_HISTORY = ("messages", "system", "input", "instructions", "tools")  # an agent sends these again on every turn


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(f"The request is larger than the limit of {limit:,} bytes.", 413, code="request_too_large")
    if float(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    parts = request.stream()
    try:
        while part := await asyncio.wait_for(anext(parts, b""), BODY_SILENCE_SECONDS):
            body += part
            if len(body) > limit:  # a chunked body declares no length
                raise too_large
    except asyncio.TimeoutError:
        raise ApiError(f"No more of the request came for {BODY_SILENCE_SECONDS:g} seconds.", 408) from None
    return bytes(body)


def parse_body(body: bytes) -> Json:
    if sum(map(body.count, b",[{")) > MAX_VALUES:
        message = f"The request has more than {MAX_VALUES:,} commas and opening brackets."
        raise ApiError(message, 413, code="request_too_large")
    too_deep = ApiError(f"The request is nested more than {MAX_NESTING} levels deep.")
    try:
        fields = strict_json(body)
        if isinstance(fields, dict):
            fields |= {name: without_surrogates(fields[name]) for name in _HISTORY if name in fields}
        json.dumps(fields, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep from None
    except UnicodeEncodeError:
        raise ApiError("The request is not valid Unicode: it has a lone surrogate.") from None
    except ValueError as error:
        raise ApiError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The request must be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return fields
