"""The server's log: a line for each request, with its figures and never its text."""

import logging
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dotspec.server.errors import logger
from dotspec.server.protocols.figures import timings
from dotspec.server.replies import Choice

HUNG_UP = 499  # as nginx logs it


@dataclass
class LogEntry:
    status: int | None = None  # of the outcome; a stream that fails has sent 200 by then
    code: str | None = None  # an error's; its message may quote the request
    choices: list[Choice] = field(default_factory=list)


def log_entry(scope: Scope) -> LogEntry:
    return scope.setdefault("dotspec.log_entry", LogEntry())


class RequestLog:
    """Middleware. It leaves out what succeeds without a POST: the page's files, and polls of /health and /metrics."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry = log_entry(scope)
        started = time.monotonic()

        async def send_and_note(message: Message) -> None:
            entry.status = entry.status or message.get("status")
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            status = entry.status or 500
            if scope["method"] == "POST" or status >= 400:
                outcome = f"{status} {entry.code}" if entry.code else status
                request = f"{scope['method'][:10]} {quote(scope['path'][:60])}"
                logger.info("%s %s in %.2f s%s", request, outcome, time.monotonic() - started, _figures(entry.choices))


def _figures(choices: list[Choice]) -> str:
    if not choices:
        return ""
    figures = timings(choices)
    if not all(choice.finish_reason for choice in choices):  # the others come with the last chunk
        return f": reply {figures['predicted_n']} tokens, unfinished"
    return (
        ": prompt {total} tokens ({cache_n} cached) at {prompt_per_second:.0f} tokens/s, "
        "reply {predicted_n} tokens at {predicted_per_second:.1f} tokens/s, "
        "{draft_n_accepted} of {draft_n} drafts accepted"
    ).format(total=figures["cache_n"] + figures["prompt_n"], **figures)


class OnceAMinute(logging.Filter):
    """For the complaints of asyncio and uvicorn, which a client can cause thousands of times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._last_logged: dict[tuple[str, int], float] = {}  # by the line of source that logs

    def filter(self, record: logging.LogRecord) -> bool:
        source = record.pathname, record.lineno
        if record.levelno >= logging.WARNING and record.created < self._last_logged.get(source, 0) + 60:
            return False
        self._last_logged[source] = record.created
        return True
