"""The routes."""

import time
from collections.abc import Iterable
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from dotspec import __version__
from dotspec.engine import Engine
from dotspec.errors import DotspecError
from dotspec.server.body import Json
from dotspec.server.errors import ApiError, explain
from dotspec.server.exchange import Exchange
from dotspec.server.guards import OriginGuard, clean_origins, key_check
from dotspec.server.limits import DEFAULT_LIMITS, Limits
from dotspec.server.log import RequestLog
from dotspec.server.protocols import completions, messages, responses, tokens
from dotspec.server.replies import Responder
from dotspec.server.requests import Body
from dotspec.server.service import Service

POSTS: dict[str, tuple[type[Body], type[Responder] | None]] = {
    "/v1/chat/completions": (completions.ChatRequest, completions.ChatResponder),
    "/v1/completions": (completions.TextRequest, completions.TextResponder),
    "/v1/responses": (responses.ResponsesRequest, responses.ResponsesResponder),
    "/v1/messages": (messages.MessagesRequest, messages.MessagesResponder),
    "/v1/messages/count_tokens": (messages.CountRequest, None),
    "/tokenize": (tokens.TokenizeRequest, None),
    "/detokenize": (tokens.DetokenizeRequest, None),
}
_SCHEMA_PLACE = "#/components/schemas/{model}"
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}  # Windows' own table can be wrong
_PAGE_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"  # the page talks to this server alone


def create_app(
    engine: Engine,
    *,
    name: str,
    api_key: str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    allow_origins: Iterable[str] = (),
    recommended: bool = True,
) -> FastAPI:
    """An ASGI app that serves `engine` as the model `name`. The caller still owns the engine, and closes it."""
    service = Service(engine, name, limits, recommended)
    origins = clean_origins(allow_origins)
    started = int(time.time())
    app = _App(title="dotspec", version=__version__, redoc_url=None)
    guarded = APIRouter(dependencies=[] if api_key is None else [Depends(key_check(api_key))])

    for path, (request, responder) in POSTS.items():
        _add_post(guarded, path, service, request, responder)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(name)]}

    @guarded.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Json:
        if wanted != name:
            raise ApiError(f"This server has one model, {name!r}.", 404, param="model", code="model_not_found")
        loaded = {"mtp": engine.model.supports_mtp, "model": engine.draft_model is not None, "lookup": True}
        card = {"id": name, "object": "model", "created": started, "owned_by": "dotspec"}
        return card | {"max_model_len": service.context, "drafters": [kind for kind in loaded if loaded[kind]]}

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

    for file in files("dotspec.server").joinpath("page").iterdir():
        if media_type := _PAGE_TYPES.get(PurePath(file.name).suffix):
            _add_page_file(app, file.name, file.read_bytes(), media_type)

    app.include_router(guarded)
    for kind in (ApiError, DotspecError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    if api_key is None and "*" not in origins:
        app.add_middleware(OriginGuard, allowed=origins)
    app.add_middleware(RequestLog)
    return app


def _add_page_file(app: FastAPI, name: str, content: bytes, media_type: str) -> None:
    @app.get("/" if name == "index.html" else f"/page/{name}", include_in_schema=False)
    async def page_file() -> Response:
        return Response(content, media_type=media_type, headers={"Content-Security-Policy": _PAGE_POLICY})


def _add_post(
    router: APIRouter, path: str, service: Service, request: type[Body], responder: type[Responder] | None
) -> None:
    async def exchange() -> Response:
        return Exchange(service, request, responder)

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
