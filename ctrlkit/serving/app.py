"""The routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.request import Result
from ctrlkit.serving.decoder import Decoder, Item, News
from ctrlkit.serving.guard import Guard
from ctrlkit.serving.parameters import Parameters, make_jobs, read_parameters
from ctrlkit.serving.replies import ApiError, Reply, event, model_record
from ctrlkit.serving.settings import Settings

logger = logging.getLogger(__name__)

ANY_MODEL = "ctrlkit"
"""A second name for whichever model is being served."""
_BODY_SECONDS = 30
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE = {
    f"/{file.name}".removesuffix("index.html"): file
    for file in (Path(__file__).parent / "page").iterdir()
    if file.suffix in _MEDIA_TYPES
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(model: ControlledModel, decoder: Decoder, settings: Settings) -> FastAPI:
    name = settings.name or (model.folder or Path(model.manifest.base_model)).resolve().name
    record = model_record(name, model.manifest)
    # The event loop holds its tasks only weakly.
    watchers: set[asyncio.Task[None]] = set()

    async def health(request: Request) -> Response:
        status = decoder.status
        return JSONResponse({"status": status} | decoder.load, 200 if status == "ok" else 503)

    async def describe(request: Request) -> Response:
        _check_name(asked := request.path_params.get("name"), name)
        return JSONResponse({"object": "list", "data": [record]} if asked is None else record)

    async def complete(request: Request) -> Response:
        parameters = read_parameters(await _read_body(request, settings.max_body_bytes))
        _check_name(parameters.model, name)
        if parameters.n > decoder.capacity:
            message = f"This server writes at most {decoder.capacity} answers at once. Lower `n`."
            raise ApiError(400, "invalid_value", message, "n")
        jobs = make_jobs(parameters, model, settings)
        reply = Reply(name, jobs[0].goals, parameters.stream_options.include_usage)
        news = decoder.submit(jobs)
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, decoder, news)))
        watcher.add_done_callback(watchers.discard)

        if parameters.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            events = _events(news, reply, parameters)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        items = _follow(news, reply, parameters)
        return reply.whole({index: item async for index, item in items if isinstance(item, Result)})

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _refuse)
    # FastAPI's own documentation pages load their scripts from the network.
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.add_middleware(Guard, api_key=settings.api_key, keyless_paths={"/health", *_PAGE})
    app.add_route("/v1/chat/completions", complete, ["POST"])
    app.add_route("/v1/models", describe)
    app.add_route("/v1/models/{name:path}", describe)
    app.add_route("/health", health)
    for path in _PAGE:
        app.add_route(path, _page)
    return app


async def _cancel_when_gone(request: Request, decoder: Decoder, news: News) -> None:
    """After the body, the only message left is that the client has gone or the response is over."""
    await request.receive()
    decoder.cancel(news)


def _check_name(asked: str | None, name: str) -> None:
    if asked not in (None, name, ANY_MODEL):
        message = f"This server's model is '{name}'. Ask for that, or for '{ANY_MODEL}'."
        raise ApiError(404, "model_not_found", message, "model")


async def _follow(news: News, reply: Reply, parameters: Parameters) -> AsyncIterator[Item]:
    """Until every answer has its result. It logs how each ended, but never the prompt or the answer."""
    label = reply.id + (f" for {parameters.user!r}" if parameters.user else "")
    unfinished = parameters.n
    while unfinished:
        if isinstance(item := await news.get(), ApiError):
            logger.info("%s  %s", label, item.code)
            raise item
        if isinstance(item[1], Result):
            logger.info("%s  %s", label, item[1].summary())
            unfinished -= 1
        yield item


async def _events(news: News, reply: Reply, parameters: Parameters) -> AsyncIterator[str]:
    yield "".join(reply.piece(index, role="assistant", content="") for index in range(parameters.n))
    results = {}
    try:
        async for index, item in _follow(news, reply, parameters):
            if isinstance(item, Result):
                results[index] = item
                yield reply.ending(index, item)
            else:
                yield reply.piece(index, content=item)
    except ApiError as error:
        yield event(error.record())
    else:
        yield reply.closing(results)


async def _read_body(request: Request, most: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise ApiError(413, "body_too_large", f"The body is over {most:,} bytes. Shorten it.")
    except TimeoutError, ClientDisconnect:
        message = f"The body didn't arrive within {_BODY_SECONDS} seconds. Send it again."
        raise ApiError(408, "body_timeout", message) from None
    return bytes(body)


async def _page(request: Request) -> Response:
    file = _PAGE[request.scope["path"]]
    return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):
        return ApiError(500, "internal_error", "The request failed. See the server's log.").response()
    message = f"{error.detail}. This server has POST /v1/chat/completions, GET /v1/models and GET /health."
    response = ApiError(error.status_code, "unknown_route", message).response()
    response.headers.update(error.headers or {})
    return response
