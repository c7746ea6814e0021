"""Runs the app under uvicorn. The socket is opened here, so that a busy port is an error and not an exit."""

import contextlib
import errno
import logging
import socket
import sys
from collections.abc import Iterable

import uvicorn

from dotspec.engine import Engine
from dotspec.errors import DotspecError
from dotspec.options import whole_number
from dotspec.server.app import create_app
from dotspec.server.connections import watched_config
from dotspec.server.errors import logger
from dotspec.server.limits import DEFAULT_LIMITS, Limits
from dotspec.server.log import OnceAMinute

_ONCE_A_MINUTE = OnceAMinute()
GRACE_SECONDS = 3  # for running replies after Ctrl-C or SIGTERM, out of the five in which the command ends


def serve(
    engine: Engine,
    *,
    name: str,
    host: str = "127.0.0.1",
    port: int = 8080,
    api_key: str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    allow_origins: Iterable[str] = (),
    recommended: bool = True,
) -> None:
    """Serve until Ctrl-C or SIGTERM. Port 0 takes a free one. The address goes to stderr, and by default the log."""
    app = create_app(
        engine, name=name, api_key=api_key, limits=limits, allow_origins=allow_origins, recommended=recommended
    )
    config = watched_config(app, log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS)
    for library in ("asyncio", "uvicorn.error"):
        logging.getLogger(library).addFilter(_ONCE_A_MINUTE)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    with listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        address, port = listener.getsockname()[:2]
        address = f"[{address}]" if ":" in address else address
        print(f"Serving {name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        if sys.stderr.isatty():
            print(f"Watch it speculate at http://{address}:{port}/", file=sys.stderr)
        uvicorn.Server(config).run([listener])


def listen(host: str, port: int) -> socket.socket:
    port = whole_number("port", port, 0, 65535)
    if not host:  # to a socket that means every interface
        raise DotspecError("The host is empty. Give 127.0.0.1 for this machine only, or 0.0.0.0 for all.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise DotspecError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise DotspecError(f"Cannot listen on {host}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; events are small
    return listener
