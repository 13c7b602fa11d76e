"""The body of a chat completion request. Each parameter is honoured or refused by name."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.dial import Dial
from ctrlkit.core.request import Request
from ctrlkit.decoding.job import Job
from ctrlkit.errors import CtrlkitError, PluginError
from ctrlkit.serving.replies import ApiError
from ctrlkit.serving.settings import TOKENS, Settings

NEUTRAL: dict[str, list[Any]] = {
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "store": [False],
    "service_tier": ["auto", "default"],
}
"""Values that ask for what happens anyway. Many clients send them unasked."""
IGNORED = {
    *("metadata", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("tools", "functions", "parallel_tool_calls"),
}
"""Labels, hints about speed, and tools, which a model is free not to call unless `tool_choice` says so."""
MOST_ANSWERS = 128
_CHARACTERS_A_TOKEN = 16
"""Far more than real text has. It turns a huge prompt away before the tokenizer spends time on it."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """Null means unset. A reply that is sent back as history also has empty lists, such as tool_calls."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and (v != [] or k in cls.model_fields)}


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], Field(fail_fast=True)]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("it must be text, or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Parameters(_Strict):
    """What is None here takes its default from `Request`."""

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Any = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    user: Annotated[str, Field(max_length=256)] | None = None
    controls: dict[str, Any] | None = None
    decoding: str | None = None
    budget: float | None = None
    clamp: bool = False
    state_target: bool | None = None


_OPTIONS = [each.name for each in fields(Request) if each.name in Parameters.model_fields]


def read_parameters(body: bytes) -> Parameters:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body isn't JSON ({error}).") from None
    if not isinstance(given, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object with `messages` in it.")
    for name, value in given.items():
        known = name in Parameters.model_fields or name in IGNORED
        if not known and value not in (None, *NEUTRAL.get(name, ())):
            raise _unsupported(name)
    try:
        return Parameters.model_validate({k: v for k, v in given.items() if k in Parameters.model_fields})
    except ValidationError as errors:
        first = errors.errors()[0]
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
        if first["type"] == "extra_forbidden":
            raise _unsupported(name) from None
        raise ApiError(400, "invalid_value", f"Can't use `{name}`: {first['msg']}.", name) from None


def _unsupported(name: str) -> ApiError:
    lack = "call tools, as `{}` requires" if name in ("tool_choice", "function_call") else "honour `{}`"
    message = f"This server can't {lack.format(name)}. Leave it out."
    return ApiError(400, "unsupported_parameter", message, name)


def make_jobs(parameters: Parameters, model: ControlledModel, settings: Settings) -> list[Job]:
    """One for each answer. Whatever is wrong with a request is found here, before it joins a batch."""
    request = _request(parameters, settings)
    with _blaming("controls"):
        model.manifest.goals(request.controls, request.clamp)
    if settings.cap_max_tokens:
        request = _capped(request, model.dials[TOKENS])
    with _blaming("messages"):
        first = model.prepare(request)
    _check_length(len(first.prompt.ids), settings.max_prompt_tokens)
    seeds = [None if request.seed is None else request.seed + i for i in range(1, parameters.n)]
    return [first, *(model.prepare(replace(request, seed=seed)) for seed in seeds)]


def _request(parameters: Parameters, settings: Settings) -> Request:
    messages = [message.plain() for message in parameters.messages]
    least_tokens = sum(1 + len(message["content"]) // _CHARACTERS_A_TOKEN for message in messages)
    _check_length(least_tokens, settings.max_prompt_tokens)
    limits = [limit for limit in (parameters.max_tokens, parameters.max_completion_tokens) if limit]
    request = Request(messages, settings.controls)
    given: dict[str, Any] = {name: getattr(parameters, name) for name in _OPTIONS}
    given["max_tokens"] = min(limits, default=None)
    if parameters.top_p == 0:
        # That leaves only the likeliest token.
        given |= {"top_p": None, "temperature": 0.0}
    for name, value in given.items():
        if value is not None:
            with _blaming(name):
                request = replace(request, **{name: value})
    return request


def _capped(request: Request, dial: Dial) -> Request:
    """With `max_tokens` as a cap. Where no cap can be kept, it stays a cut."""
    if request.max_tokens is None or request.decoding == "plain":
        return request
    # The token that ends the answer counts towards `max_tokens`, but not towards the dial.
    room, (least, most) = request.max_tokens - 1, dial.limits
    own = dial.goal(request.controls.get(TOKENS, (None, most)), request.clamp)
    if not max(own.lower, least) <= room <= most:
        return request
    target = own.lower if math.isfinite(own.lower) else None, min(room, own.upper)
    return replace(request, controls={**request.controls, TOKENS: target}, max_tokens=None)


def _check_length(tokens: int, most: int) -> None:
    if tokens > most:
        message = f"The prompt is too long: this server takes up to {most:,} tokens. Shorten it."
        raise ApiError(400, "context_length_exceeded", message, "messages")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    # JSON's whole numbers can be too large for a float.
    except (CtrlkitError, OverflowError) as error:
        raise ApiError(400, "invalid_value", f"Can't use `{name}`: {error}", name) from None
