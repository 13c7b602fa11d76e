"""The two kinds of judge: a model behind an OpenAI-compatible endpoint, and a local one."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.request import Request, Result
from ctrlkit.errors import CtrlkitError, check_count, first_line
from ctrlkit.libraries import Library

openai = Library("openai")

MAX_CONCURRENCY = 64
_LOCAL_TOKENS = 256
_TIMEOUT = 300
_REFUSALS = (400, 413, 422)


@dataclass(frozen=True)
class Opinion:
    text: str
    finish_reason: str
    """`stop`, `length` if it was cut short, or `refused` if the judge wouldn't take this prompt."""


Keep = Callable[[str, Opinion], None]
"""Takes a prompt's key and its reply, as soon as that arrives."""


@dataclass(frozen=True)
class LocalJudge:
    model: str
    request: Request
    model_options: Mapping[str, Any]

    def ask(self, prompts: Mapping[str, str], keep: Keep) -> None:
        model = ControlledModel.from_base(self.model, **self.model_options)
        template = replace(self.request, max_tokens=self.request.max_tokens or _LOCAL_TOKENS)
        outcomes = model.generate_each(replace(template, prompt=each) for each in prompts.values())
        for key, outcome in zip(prompts, outcomes, strict=True):
            if isinstance(outcome, Result):
                keep(key, Opinion(outcome.text, outcome.finish_reason))
            else:
                keep(key, Opinion(str(outcome), "refused"))


class EndpointJudge:
    def __init__(self, asked: dict[str, Any], key_env: str | None, concurrency: int, retries: int) -> None:
        """`asked` is the judge as its results record it."""
        _check_endpoint(asked["endpoint"])
        check_count("send {} requests at once", concurrency, 1, MAX_CONCURRENCY)
        self._key = _read_key(key_env)
        self._endpoint, self._concurrency, self._retries = asked["endpoint"], concurrency, retries
        self._options: dict[str, Any] = {
            "model": asked["model"],
            "temperature": asked["temperature"],
            "max_completion_tokens": asked["max_tokens"] or openai.omit,
            # The client would otherwise send an OpenAI account's details from the environment to any server.
            "extra_headers": {
                "Authorization": f"Bearer {self._key}" if self._key else openai.omit,
                "OpenAI-Organization": openai.omit,
                "OpenAI-Project": openai.omit,
            },
        }

    def ask(self, prompts: Mapping[str, str], keep: Keep) -> None:
        stopped, lock = threading.Event(), threading.Lock()
        client = openai.OpenAI(
            base_url=self._endpoint,
            api_key="unused",
            timeout=_TIMEOUT,
            max_retries=self._retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

        def ask_one(key: str) -> None:
            if stopped.is_set():
                return
            try:
                reply = self._reply(client, prompts[key])
                with lock:
                    keep(key, reply)
            except Exception:
                stopped.set()
                raise

        with client, ThreadPoolExecutor(self._concurrency) as pool:
            list(pool.map(ask_one, prompts))

    def _reply(self, client: Any, prompt: str) -> Opinion:
        """No error is chained, and no text passed on unscrubbed, since a server may echo the key."""
        try:
            messages = [{"role": "user", "content": prompt}]
            choice = client.chat.completions.create(messages=messages, **self._options).choices[0]
            text = self._scrub(choice.message.content or "")
            return Opinion(text, "length" if choice.finish_reason == "length" else "stop")
        except openai.OpenAIError as error:
            cause, status = self._scrub(first_line(error))[:300], getattr(error, "status_code", None)
            if status in _REFUSALS:
                return Opinion(cause, "refused")
            if status in (401, 403):
                cause = f"status {status}: name a variable that holds its key with --api-key-env"
        except AttributeError, LookupError, TypeError, ValueError:
            cause = "its reply is not a chat completion"
        raise CtrlkitError(
            f"The judge at {self._endpoint} failed ({cause}). Check --endpoint and --model. "
            "The verdicts so far are kept, so the same command goes on from here."
        )

    def _scrub(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _check_endpoint(endpoint: str) -> None:
    """The address isn't repeated in these messages, as it may hold a secret."""
    try:
        parts = urlsplit(endpoint)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        good = False
    if not good or not endpoint.isprintable():
        raise CtrlkitError("The endpoint is not a web address. Write it like http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise CtrlkitError(
            "The endpoint is recorded with the results, so it can't hold a login or a query. "
            "Give a key through --api-key-env."
        )


def _read_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[\w.~+/=:-]+", key, re.ASCII):
        raise CtrlkitError(
            "The variable named by --api-key-env is unset, or holds characters that a key can't. "
            "Give the name of an environment variable, such as OPENAI_API_KEY, not the key itself."
        )
    return key
