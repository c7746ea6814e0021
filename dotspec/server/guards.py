"""Who may use the server: whoever has the key or, where there is none, anyone but other sites' pages.

A browser lets any page send a POST to 127.0.0.1, and tells the server whose page it is in `Origin`. A site can also
point its own name at this machine, and then `Host` agrees with `Origin`. So only a name that no site can own passes as
the server's own.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dotspec.errors import RequestError
from dotspec.server.errors import ApiError


def key_check(key: str) -> Callable[..., Awaitable[None]]:
    """A dependency that demands `key`, in OpenAI's header or in Anthropic's."""
    if not key.strip():  # an unset shell variable must not leave the door open
        raise RequestError("The API key is empty. Give a key, or leave the option out.")
    wanted = hashlib.sha256(key.strip().encode()).digest()  # so that the time taken tells not even the key's length

    async def check(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
        header: Annotated[str | None, Depends(APIKeyHeader(name="x-api-key", auto_error=False))],
    ) -> None:
        given = [text.encode("latin-1").strip() for text in (bearer.credentials if bearer else "", header or "")]
        if not any(hmac.compare_digest(hashlib.sha256(text).digest(), wanted) for text in given):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise ApiError(message, 401, code="invalid_api_key")

    return check


def clean_origins(given: Iterable[str]) -> list[str]:
    """Origins as browsers spell them: in lower case, without a closing slash or the scheme's own port."""
    origins = []
    for origin in [given] if isinstance(given, str) else given:
        spelled = str(origin).strip().lower().removesuffix("/")
        if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^\s/?#*,@]+", spelled):
            raise RequestError(f"{origin!r} is not an origin. Give one such as http://localhost:3000, or * for all.")
        origins.append(re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", spelled))
    return origins


class OriginGuard:
    """Refuses a request that comes from a page, unless the page is the server's own or its origin is `allowed`."""

    def __init__(self, app: ASGIApp, allowed: list[str]) -> None:
        self._app = app
        self._allowed = allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        origin = headers.get("origin")
        if origin is None or origin in self._allowed or _is_own(origin, headers.get("host", "")):
            return await self._app(scope, receive, send)
        if scope["method"] == "GET" and re.search(r"/page/\w+\.js\Z", scope["path"]) and "/v1/" not in scope["path"]:
            return await self._app(scope, receive, send)  # the page must load, to say what is wrong
        message = (
            f"Pages of {origin[:100]!r} may not use this server. Name that origin with --allow-origin, or set a key."
        )
        await ApiError(message, 403, code="origin_not_allowed").response(scope["path"])(scope, receive, send)


def _is_own(origin: str, host: str) -> bool:
    try:
        name = urlsplit(origin).hostname or ""
        if name != "localhost":
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
