"""OpenAI's and Anthropic's protocols over an engine. docs/SERVER.md is the manual.

Every protocol is a translation at each end of one path. A request's bytes become JSON (`body`), and a module of
`protocols` turns that into a `Generation` (`requests`). `exchange` runs its `choices` while the client stays, and the
protocol's `Responder` (`replies`) encodes the engine's chunks. `app` holds the routes, `guards` decides who may use
them, and `limits` how many at once. `listening` and `connections` have the sockets.
"""

from importlib.util import find_spec

from dotspec.errors import DotspecError

if not all(map(find_spec, ("fastapi", "uvicorn", "sse_starlette", "prometheus_client"))):
    raise DotspecError("The server needs the server extra: pip install 'dotspec[server]'.")

from dotspec.server.app import create_app
from dotspec.server.limits import Limits
from dotspec.server.listening import serve

__all__ = ["Limits", "create_app", "serve"]
