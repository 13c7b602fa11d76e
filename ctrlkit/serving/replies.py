"""Models, answers and errors in OpenAI's form."""

import json
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.responses import JSONResponse

from ctrlkit.core.dial import ROUNDING, Dial, Goal, plain_number
from ctrlkit.core.request import Result
from ctrlkit.store.manifest import Manifest

Record = dict[str, Any]

_LONGEST_MESSAGE = 500
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OUTCOME = ("controls", "achieved", "missed", "complete", "decoding", "tokens_generated")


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
    ends = map(plain_number, (*dial.limits, *dial.trained))
    return dict(zip(("min", "max", "usual_min", "usual_max"), ends, strict=True)) | {
        "step": dial.step and plain_number(dial.step),
        "description": dial.gauge.description if dial.gauge else "",
    }


def _accepted(goal: Goal) -> list[float | None]:
    """The lowest and highest values that meet a target, with None for an open end."""
    slack = goal.dial.tolerance(goal.lower) if goal.lower == goal.upper else 0.0
    if step := goal.dial.step:
        slack = math.floor(slack / step + ROUNDING) * step
    ends = goal.lower - slack, goal.upper + slack
    return [plain_number(float(f"{end:.12g}")) if math.isfinite(end) else None for end in ends]


class Reply:
    """A request's answers, whole or as server-sent events. `results` are by the answer's index."""

    def __init__(self, model: str, goals: Sequence[Goal], include_usage: bool) -> None:
        self.id = f"chatcmpl-{secrets.token_hex(12)}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._accepted = {goal.dial.name: _accepted(goal) for goal in goals if goal.dial.gauge}
        self._include_usage = include_usage

    def whole(self, results: Mapping[int, Result]) -> JSONResponse:
        choices = [
            _choice(i, result.finish_reason, message=_message(result)) | self._outcome(result)
            for i, result in sorted(results.items())
        ]
        body = {"object": "chat.completion", "choices": choices, "usage": _usage(results)}
        # For clients that drop the fields that they don't know.
        missed = ",".join(sorted({name for result in results.values() for name in result.missed}))
        record = self._head | body | self._outcome(results[0])
        return JSONResponse(record, headers={"X-Ctrlkit-Missed": missed})

    def piece(self, index: int, **delta: str) -> str:
        return self._chunk([_choice(index, None, delta=delta)])

    def ending(self, index: int, result: Result) -> str:
        outcome = self._outcome(result)
        return self._chunk([_choice(index, result.finish_reason, delta={}) | outcome], **outcome)

    def closing(self, results: Mapping[int, Result]) -> str:
        # The usage chunk repeats the outcome, so that the last chunk always has it.
        usage = self._chunk([], usage=_usage(results), **self._outcome(results[0]))
        return f"{usage if self._include_usage else ''}data: [DONE]\n\n"

    def _chunk(self, choices: list[Record], **fields: Any) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return event(self._head | {"object": "chat.completion.chunk", "choices": choices} | usage | fields)

    def _outcome(self, result: Result) -> Record:
        return {name: getattr(result, name) for name in _OUTCOME} | {"accepted": self._accepted}


def event(record: Record) -> str:
    return f"data: {json.dumps(record)}\n\n"


def _choice(index: int, finish_reason: str | None, **content: Record) -> Record:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _message(result: Result) -> Record:
    return {"role": "assistant", "content": result.text, "refusal": None}


def _usage(results: Mapping[int, Result]) -> Record:
    prompt, kept = results[0].prompt_tokens, sum(result.tokens_kept for result in results.values())
    return {"prompt_tokens": prompt, "completion_tokens": kept, "total_tokens": prompt + kept}
