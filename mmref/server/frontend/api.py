"""The HTTP routes."""

import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

import msgspec
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from mmref.errors import RequestError
from mmref.limits import LIMITS
from mmref.server.frontend.pipeline import CLIENT_GONE, Chat, Pipeline, check_body_size
from mmref.server.frontend.responses import Capabilities, ChatCompletion, ErrorBody, WorkerState, error_body
from mmref.server.frontend.schema import ChatRequest
from mmref.topology import STAGES

routes = APIRouter(responses={"default": {"model": ErrorBody, "description": "An error, in OpenAI's shape."}})


class WorkerPool(Protocol):
    """What the routes report of the workers."""

    def states(self) -> list[WorkerState]: ...

    async def refresh(self) -> None:
        """Bring the workers' metrics up to date."""


def _pipeline(request: Request) -> Pipeline:
    pipeline: Pipeline = request.app.state.pipeline
    return pipeline


def _workers(request: Request) -> WorkerPool:
    pool: WorkerPool = request.app.state.workers
    return pool


@routes.post("/v1/chat/completions", responses={200: {"model": ChatCompletion, "content": {"text/event-stream": {}}}})
async def chat_completions(request: Request) -> Response:
    """Answer a conversation, whole or as server-sent events. An error after the first token is the last event."""
    chat = Chat(_pipeline(request), _body(request), partial(_until_disconnect, request))
    await chat.progressed.wait()  # the status line waits for the first token, so that most errors get a true status
    if not chat.error and chat.completion.request.stream:
        return StreamingResponse(_events(chat), media_type="text/event-stream", headers={"cache-control": "no-cache"})
    return Response(msgspec.json.encode(await chat.whole()), media_type="application/json")


async def _body(request: Request) -> AsyncIterator[bytes]:
    check_body_size(int(request.headers.get("content-length", 0)))
    try:
        async for piece in request.stream():
            yield piece
    except ClientDisconnect:
        raise RequestError("the client hung up", CLIENT_GONE) from None


async def _until_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _events(chat: Chat) -> AsyncIterator[bytes]:
    try:
        async with aclosing(chat.chunks()) as updates:
            async for chunks in updates:
                yield b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
    except RequestError as error:
        yield b"data: %b\n\n" % msgspec.json.encode(error_body(error.message, error.status))
    yield b"data: [DONE]\n\n"


@routes.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    """List the one served model."""
    model = {"id": _pipeline(request).model_name, "object": "model", "created": 0, "owned_by": "mmref"}
    return {"object": "list", "data": [model]}


@routes.get("/health")
async def health(request: Request) -> dict[str, str]:
    """200 when every stage has a worker that has passed its warmup, and otherwise 503. Needs no API key."""
    router = _pipeline(request).runtime.router
    if missing := [name for stage, name in STAGES.items() if not router.candidates(stage)]:
        raise RequestError(f"no worker is ready for {', '.join(missing)}", 503)
    return {"status": "ready"}


@routes.get("/get_model_info", include_in_schema=False)
@routes.get("/model_info")
async def model_info(request: Request) -> Capabilities:
    """What this server takes, and its limits. Also at `/get_model_info`."""
    pipeline = _pipeline(request)
    settings, info = pipeline.settings, pipeline.runtime.info
    modalities = info.modalities if settings.enable_multimodal else []
    return {
        "model_path": settings.model,
        "served_model_name": pipeline.model_name,
        "model_type": info.model_type,
        "architectures": info.architectures,
        "pattern": str(settings.topology),
        "dtype": info.dtype,
        "has_image_understanding": "image" in modalities,
        "has_video_understanding": "video" in modalities,
        "has_audio_understanding": "audio" in modalities,
        "accepts_embeddings": settings.enable_multimodal and settings.enable_mm_embeds,
        "mm_processor_kwargs": info.options,
        "limits": {
            "context_length": pipeline.runtime.router.context_length,
            "max_requests": settings.max_requests,
            "request_timeout": settings.request_timeout,
            **asdict(LIMITS),
        },
    }


@routes.get("/workers")
async def workers(request: Request) -> list[WorkerState]:
    """Each worker process, in the pattern's order."""
    return _workers(request).states()


@routes.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics. `mmref_requests_in_flight`, `mmref_kv_pages_in_use` and `mmref_transfers_open` idle at 0."""
    await _workers(request).refresh()
    return Response(generate_latest(_pipeline(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _error_response(message: str, status: int, param: str | None = None) -> Response:
    headers = {429: {"retry-after": "1"}, 503: {"retry-after": "5"}, 401: {"www-authenticate": "Bearer"}}
    return JSONResponse(error_body(message, status, param), status, headers.get(status))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return _error_response(error.message, error.status, error.param)
    assert isinstance(error, HTTPException)
    return JSONResponse(error_body(error.detail, error.status_code), error.status_code, error.headers)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app = app
        self.key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        allowed = scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), self.key)
        if allowed or scope["path"] == "/health":
            await self.app(scope, receive, send)
        else:
            await _error_response("the API key is missing or wrong", 401)(scope, receive, send)


def _new_app() -> FastAPI:
    app = FastAPI(title="mmref", docs_url=None, redoc_url=None)  # those pages would load scripts from a CDN
    app.include_router(routes)
    return app


def openapi() -> dict[str, Any]:
    """The chat route reads its own body, to bound it, so its schema is added here."""
    document = _new_app().openapi()
    body = ChatRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= body.pop("$defs") | {"ChatRequest": body}
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/ChatRequest"}}}
    document["paths"]["/v1/chat/completions"]["post"]["requestBody"] = {"required": True, "content": content}
    return document


def create_app(pipeline: Pipeline, workers: WorkerPool, api_key: str | None) -> FastAPI:
    app = _new_app()
    app.state.pipeline, app.state.workers = pipeline, workers
    app.openapi = openapi  # type: ignore[method-assign]
    app.add_exception_handler(RequestError, _on_error)
    app.add_exception_handler(HTTPException, _on_error)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    return app
