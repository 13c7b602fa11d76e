"""Models, answers and errors in OpenAI's form."""

import json
import secrets
import time
from typing import Any

from fastapi.responses import JSONResponse

from ctrlkit.core.dial import Dial, plain_number
from ctrlkit.core.request import Result
from ctrlkit.store.manifest import Manifest

Record = dict[str, Any]

_LONGEST_MESSAGE = 500
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OUTCOME = ("controls", "achieved", "missed", "decoding", "tokens_generated")


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def record(self) -> Record:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        # Both can quote the request, which may be huge.
        message, param = str(self)[:_LONGEST_MESSAGE], self.param and self.param[:_LONGEST_MESSAGE]
        kind = _ERROR_TYPES.get(self.status, kind)
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.record(), self.status, _ERROR_HEADERS.get(self.status))


def model_record(name: str, manifest: Manifest) -> Record:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ctrlkit",
        "method": manifest.method,
        "controls": {dial.name: _control(dial) for dial in manifest.dials},
    }


def _control(dial: Dial) -> Record:
    return {
        "min": plain_number(dial.trained[0]),
        "max": plain_number(dial.trained[1]),
        "step": dial.step and plain_number(dial.step),
        "description": dial.gauge.description if dial.gauge else "",
    }


class Reply:
    """One answer, whole or as server-sent events."""

    def __init__(self, model: str, include_usage: bool) -> None:
        self.id = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._include_usage = include_usage

    def whole(self, result: Result) -> Record:
        message = {"role": "assistant", "content": result.text, "refusal": None}
        choices = [_choice(result.finish_reason, message=message)]
        body = {"object": "chat.completion", "choices": choices, "usage": _usage(result)}
        return self._head | body | _outcome(result)

    def piece(self, **delta: str) -> str:
        return self._chunk([_choice(None, delta=delta)])

    def closing(self, result: Result) -> str:
        # The usage chunk repeats the outcome, so that the last chunk always has it.
        outcome = _outcome(result)
        end = self._chunk([_choice(result.finish_reason, delta={})], **outcome)
        usage = self._chunk([], usage=_usage(result), **outcome) if self._include_usage else ""
        return f"{end}{usage}data: [DONE]\n\n"

    def _chunk(self, choices: list[Record], **fields: Any) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return event(self._head | {"object": "chat.completion.chunk", "choices": choices} | usage | fields)


def event(record: Record) -> str:
    return f"data: {json.dumps(record)}\n\n"


def _choice(finish_reason: str | None, **content: Record) -> Record:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(result: Result) -> Record:
    prompt, kept = result.prompt_tokens, result.tokens_kept
    return {"prompt_tokens": prompt, "completion_tokens": kept, "total_tokens": prompt + kept}


def _outcome(result: Result) -> Record:
    return {name: getattr(result, name) for name in _OUTCOME}
