"""The routes."""

from __future__ import annotations

import time
from collections.abc import Iterable
from importlib.resources import files
from typing import TYPE_CHECKING

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from dotspec import __version__
from dotspec.errors import DotspecError
from dotspec.server.body import Json
from dotspec.server.calls import Body
from dotspec.server.errors import ApiError, explain
from dotspec.server.exchange import Exchange
from dotspec.server.guards import OriginGuard, clean_origins, key_check
from dotspec.server.limits import DEFAULT_LIMITS, Limits
from dotspec.server.protocols import completions, messages, responses, tokens
from dotspec.server.replies import Reply
from dotspec.server.service import Service

if TYPE_CHECKING:
    from dotspec.engine import Engine

POSTS: dict[str, tuple[type[Body], type[Reply] | None]] = {
    "/v1/chat/completions": (completions.ChatRequest, completions.ChatReply),
    "/v1/completions": (completions.TextRequest, completions.TextReply),
    "/v1/responses": (responses.ResponsesRequest, responses.ResponsesReply),
    "/v1/messages": (messages.MessagesRequest, messages.MessagesReply),
    "/v1/messages/count_tokens": (messages.CountRequest, None),
    "/tokenize": (tokens.TokenizeRequest, None),
    "/detokenize": (tokens.DetokenizeRequest, None),
}
_SCHEMA_PLACE = "#/components/schemas/{model}"
_PAGE_POLICY = (  # the page can load nothing, and talk to this server alone
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "frame-ancestors 'none'"
)


def create_app(
    engine: Engine,
    *,
    name: str,
    api_key: str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    allow_origins: Iterable[str] = (),
    recommended: bool = False,
    aliases: Iterable[str] = (),
) -> FastAPI:
    """An ASGI app that serves `engine` as the model `name`. The caller still owns the engine, and closes it."""
    service, origins = Service(engine, name, limits, recommended), clean_origins(allow_origins)
    names, started = {name, *aliases}, int(time.time())
    page = files("dotspec.server").joinpath("page.html").read_bytes()
    app = _App(title="dotspec", version=__version__, redoc_url=None)
    guarded = APIRouter(dependencies=[] if api_key is None else [Depends(key_check(api_key))])

    for path, (request, reply) in POSTS.items():
        _add_post(guarded, path, service, request, reply)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(name)]}

    @guarded.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Json:
        if wanted not in names:
            raise ApiError(f"This server has one model, {name!r}.", 404, param="model", code="model_not_found")
        context = engine.model.context
        return {"id": wanted, "object": "model", "created": started, "owned_by": "dotspec", "max_model_len": context}

    @guarded.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        """Where lm-eval finds this, it uses /tokenize and needs no tokenizer of its own."""
        ends = {"bos_token": engine.tokenizer.bos, "eos_token": engine.tokenizer.eos}
        return {key: None if token is None else engine.tokenizer.decode([token]) for key, token in ends.items()}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Json:
        engine.model  # noqa: B018 (a closed engine raises)
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def front_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    app.include_router(guarded)
    for kind in (ApiError, DotspecError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    if api_key is None and "*" not in origins:
        app.add_middleware(OriginGuard, allowed=origins)
    return app


def _add_post(router: APIRouter, path: str, service: Service, request: type[Body], reply: type[Reply] | None) -> None:
    async def exchange() -> Response:
        return Exchange(service, request, reply)

    content = {"application/json": {"schema": {"$ref": _SCHEMA_PLACE.format(model=request.__name__)}}}
    described = {"requestBody": {"required": True, "content": content}}
    router.post(path, name=request.__name__, description=request.__doc__, openapi_extra=described)(exchange)


class _App(FastAPI):
    def openapi(self) -> Json:
        """An exchange reads its own body, within the limits and off the event loop, so FastAPI sees no models."""
        described = super().openapi()
        models = [(request, "validation") for request, _ in POSTS.values()]
        schemas = described.setdefault("components", {}).setdefault("schemas", {})
        if "ChatRequest" not in schemas:
            schemas |= models_json_schema(models, ref_template=_SCHEMA_PLACE)[1]["$defs"]  # type: ignore[arg-type]
        return described


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return explain(error).response(path)
    response = ApiError(f"{error.detail}: {request.method} {path}", error.status_code).response(path)
    response.headers.update(error.headers or {})
    return response
