"""Requests to a server, good and bad."""

import http.client
import json
from contextlib import closing, contextmanager

import openai
from live import PATIENCE

CHAT = "/v1/chat/completions"


def said(content="the cat?"):
    return [{"role": "user", "content": content}]


def body(words=12, **changes):
    return {"messages": said(), "controls": {"word_count": words}} | changes


def connect(url):
    return closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE))


@contextmanager
def abandoned(url, record):
    """A request whose client hangs up when the block ends."""
    with connect(url) as connection:
        connection.request("POST", CHAT, json.dumps(record))
        yield connection


def client_of(live, key="unused"):
    return openai.OpenAI(base_url=f"{live.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def ask(client, words=12, extra=(), **options):
    extra_body = {"controls": {"word_count": words}, **dict(extra)}
    return client.chat.completions.create(
        **{"model": "ctrlkit", "messages": said()} | options, extra_body=extra_body
    )


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and 0 < len(error["message"]) <= 500
    return response.status_code, error["code"], error["param"]


BAD_VALUES = [
    ({"controls": {"word_count": 21}}, "controls"),
    ({"controls": {"word_count": 4.5}}, "controls"),
    ({"controls": {"word_count": True}}, "controls"),
    ({"controls": {"word_count": "nan"}}, "controls"),
    ({"controls": {"word_count": 10**400}}, "controls"),
    ({"controls": {"word_count": [9, 3]}}, "controls"),
    ({"controls": {"x" * 5000: 3}}, "controls"),
    ({"controls": [5]}, "controls"),
    ({"temperature": 1e300}, "temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"n": 0}, "n"),
    ({"stop": ["a", ""]}, "stop"),
    ({"stop": {"a": 1}}, "stop"),
    ({"presence_penalty": 2.5}, "presence_penalty"),
    ({"state_target": "yes"}, "state_target"),
    ({"n": 129}, "n"),
    ({"seed": True}, "seed"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"stream": "yes"}, "stream"),
    ({"decoding": "beam"}, "decoding"),
    ({"budget": 1000}, "budget"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": said(" ")}, "messages"),
    ({"messages": said(5)}, "messages[0].content"),
    ({"messages": said([{"type": "image_url"}])}, "messages[0].content[0].type"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "assistant", "content": "x"}]}, "messages"),
    ({"messages": [{"role": "user", "content": "x", "audio": "Ada"}]}, "messages[0].audio"),
]
NOT_JSON = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe",
    b"[" * 9000,
    b'{"temperature": NaN}',
    b'{"seed": ' + b"9" * 9000 + b"}",
    json.dumps(body(messages=said("\ud800"))).encode(),
]
