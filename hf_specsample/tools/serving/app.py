"""The routes. The event loop only passes text on: requests are prepared on other threads, and run by the worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import fields
from .answers import Answer, Json, as_event
from .errors import ApiError
from .gate import Access, Gate
from .routes.chat import ChatAnswer
from .routes.completions import CompletionAnswer
from .routes.responses import ResponseAnswer
from .routes.transcriptions import TranscriptionAnswer
from .served import Served
from .worker import Worker

_PREPARING = 32  # requests at a time, as some may be waiting for a download
_EVENTS = "text/event-stream"
_ANSWERS: dict[str, Callable[[Served, bytes], Answer]] = {
    "/v1/chat/completions": ChatAnswer,
    "/v1/completions": CompletionAnswer,
    "/v1/responses": ResponseAnswer,
}


class _Named(fields.Fields):
    model: str | None = None


def make_app(served: Served, worker: Worker, access: Access) -> ASGIApp:
    app, started = FastAPI(openapi_url=None, redirect_slashes=False), int(time.time())
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    models = {
        name: dict(id=name, object="model", created=started, owned_by="hf_specsample", max_model_len=served.context)
        for name in served.names
    }

    threads = ThreadPoolExecutor(_PREPARING)

    async def answer(kind: Callable[[Served, Any], Answer], given: Any) -> Response:
        return await _respond(worker, await asyncio.wrap_future(threads.submit(kind, served, given)))

    async def write(request: Request) -> Response:
        return await answer(_ANSWERS[request.scope["path"]], await request.body())

    for path in _ANSWERS:
        app.post(path)(write)

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await answer(TranscriptionAnswer, await _form_of(request))

    @app.get("/v1/models")
    async def list_models() -> Json:
        return dict(object="list", data=list(models.values()))

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Json:
        if name not in models:
            raise ApiError("model", f"this server has no {name!r}", 404, "model_not_found")
        return models[name]

    @app.post("/load_model")
    async def load_model(request: Request) -> Response:
        """`transformers chat` starts with it. It loads nothing."""
        served.require(fields.parsed(_Named, await request.body()).model)
        return Response(as_event(dict(status="ready", model=served.names[0], cached=True)), media_type=_EVENTS)

    @app.get("/health")
    async def health() -> Json:
        return dict(status="ok")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus.generate_latest(worker.metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    guarded = _counted(Gate(app, access), worker)
    if not access.origins:
        return guarded
    return CORSMiddleware(guarded, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


async def _respond(worker: Worker, answer: Answer) -> Response:
    if answer.is_streamed:
        return StreamingResponse(_stream(worker, answer), headers={"Cache-Control": "no-cache"}, media_type=_EVENTS)
    async with contextlib.aclosing(worker.results(answer.tasks)) as results:
        async for index, result in results:
            list(answer.add(index, result))
    whole = answer.whole()
    return PlainTextResponse(whole) if isinstance(whole, str) else JSONResponse(whole)


async def _stream(worker: Worker, answer: Answer) -> AsyncIterator[str]:
    yield "".join(map(as_event, answer.opening()))
    try:
        async with contextlib.aclosing(worker.results(answer.tasks)) as results:
            async for index, result in results:
                yield "".join(map(as_event, answer.add(index, result)))
    except ApiError as error:
        yield "".join(map(as_event, answer.failure(error)))
    else:
        yield "".join(map(as_event, answer.closing()))


async def _form_of(request: Request) -> dict[str, Any]:
    given: dict[str, Any] = {}
    async with request.form(max_files=1) as form:
        for name, value in form.multi_items():
            if name.endswith("[]"):
                given[name[:-2]] = form.getlist(name)
            else:
                given[name] = value if isinstance(value, str) else await value.read()
    return given


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(None, f"{error.detail}: {request.method} {request.scope['path']}", error.status_code)
    return ApiError.of(error).response()


def _counted(app: ASGIApp, worker: Worker) -> ASGIApp:
    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "")  # never a client's own words
                worker.metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        await app(scope, receive, count)

    return counted
