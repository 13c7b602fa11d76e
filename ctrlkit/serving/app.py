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
from ctrlkit.serving.decoder import Answer, Decoder
from ctrlkit.serving.guard import Guard
from ctrlkit.serving.parameters import make_job, read_parameters
from ctrlkit.serving.replies import ApiError, Reply, event, model_record
from ctrlkit.serving.settings import Settings

logger = logging.getLogger(__name__)

ANY_MODEL = "ctrlkit"
"""A second name for whichever model is being served."""
_BODY_SECONDS = 30
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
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
        running, waiting = len(decoder.running), len(decoder.waiting)
        return JSONResponse({"status": "ok", "running": running, "waiting": waiting})

    async def describe(request: Request) -> Response:
        _check_name(asked := request.path_params.get("name"), name)
        return JSONResponse({"object": "list", "data": [record]} if asked is None else record)

    async def complete(request: Request) -> Response:
        parameters = read_parameters(await _read_body(request, settings.max_body_bytes))
        _check_name(parameters.model, name)
        answer = decoder.submit(make_job(parameters, model, settings.max_prompt_tokens))
        watchers.add(watcher := asyncio.create_task(_cancel_when_gone(request, decoder, answer)))
        watcher.add_done_callback(watchers.discard)

        reply = Reply(name, parameters.stream_options.include_usage)
        if parameters.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            events = _events(answer, reply, parameters.user)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        while isinstance(outcome := await answer.get(), str):
            pass
        _log(reply, parameters.user, outcome)
        return JSONResponse(reply.whole(outcome)) if isinstance(outcome, Result) else outcome.response()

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


async def _cancel_when_gone(request: Request, decoder: Decoder, answer: Answer) -> None:
    """After the body, the only message left is that the client has gone or the response is over."""
    await request.receive()
    decoder.cancel(answer)


def _check_name(asked: str | None, name: str) -> None:
    if asked not in (None, name, ANY_MODEL):
        message = f"This server's model is '{name}'. Ask for that, or for '{ANY_MODEL}'."
        raise ApiError(404, "model_not_found", message, "model")


async def _events(answer: Answer, reply: Reply, user: str | None) -> AsyncIterator[str]:
    yield reply.piece(role="assistant", content="")
    while isinstance(outcome := await answer.get(), str):
        yield reply.piece(content=outcome)
    _log(reply, user, outcome)
    yield reply.closing(outcome) if isinstance(outcome, Result) else event(outcome.record())


def _log(reply: Reply, user: str | None, outcome: Result | ApiError) -> None:
    """Never the prompt or the answer."""
    summary = outcome.summary() if isinstance(outcome, Result) else outcome.code
    logger.info("%s%s  %s", reply.id, f" for {user!r}" if user else "", summary)


async def _read_body(request: Request, most: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise ApiError(413, "body_too_large", f"The body is over {most:,} bytes. Shorten it.")
    except (TimeoutError, ClientDisconnect):
        message = f"The body didn't arrive within {_BODY_SECONDS} seconds. Send it again."
        raise ApiError(408, "body_timeout", message) from None
    return bytes(body)


async def _page(request: Request) -> Response:
    name, kind = _PAGE[request.scope["path"]]
    content = (Path(__file__).parent / "page" / name).read_bytes()
    return Response(content, headers=_PAGE_HEADERS, media_type=kind)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):
        return ApiError(500, "internal_error", "The request failed. See the server's log.").response()
    message = f"{error.detail}. This server has POST /v1/chat/completions, GET /v1/models and GET /health."
    response = ApiError(error.status_code, "unknown_route", message).response()
    response.headers.update(error.headers or {})
    return response
