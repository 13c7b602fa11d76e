import asyncio
import gc
import http.client
import json
import logging
import os
import random
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import Mock

import openai
import psutil
import pytest
import tiny
from live import PATIENCE, serving, wait_until
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from ctrlkit import CtrlkitError
from ctrlkit.core.request import MODES
from ctrlkit.decoding.job import Job
from ctrlkit.serving.parameters import Parameters
from ctrlkit.serving.server import Server
from ctrlkit.serving.settings import Settings, is_loopback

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


@pytest.fixture(scope="module")
def live(run):
    with serving(run, name="toys/one", max_prompt_tokens=200, max_body_bytes=20_000) as live:
        yield live


@pytest.fixture(scope="module")
def client(live):
    with client_of(live) as client:
        yield client


def test_the_openai_client_gets_the_librarys_answer_and_its_values(client, model):
    reply, expected = ask(client, 9), model.generate("the cat?", {"word_count": 9})
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "stop")
    assert reply.controls == reply.achieved == {"word_count": 9}
    assert (reply.missed, reply.decoding, reply.model) == ([], "search", "toys/one")
    assert reply.tokens_generated == expected.tokens_generated
    counts = expected.prompt_tokens, expected.tokens_kept
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
    assert reply.usage.total_tokens == sum(counts)


@pytest.mark.parametrize("decoding", MODES)
def test_a_stream_adds_up_to_the_whole_reply(client, decoding):
    options = {"words": [10, 16], "extra": {"decoding": decoding}, "temperature": 1.5, "seed": 3}
    whole = ask(client, **options)
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert last.achieved == chunks[-1].achieved == whole.achieved


def test_text_is_sent_while_the_answer_is_unfinished(live, client):
    with live.held(after=4):
        stream = ask(client, 20, {"decoding": "single-pass"}, stream=True)
        assert next(stream).choices[0].delta.role == "assistant" and next(stream).choices[0].delta.content
    assert list(stream)[-1].achieved == {"word_count": 20}


def test_models_show_each_controls_range(client, model):
    [listed] = client.models.list()
    control = listed.controls["word_count"]
    assert (control["min"], control["max"], control["step"]) == (*model.dials["word_count"].trained, 1)
    assert client.models.retrieve("toys/one") == listed and ask(client, model=listed.id).achieved
    for call in (lambda: client.models.retrieve("other"), lambda: ask(client, model="other")):
        with pytest.raises(openai.NotFoundError, match="toys/one"):
            call()


def test_parameters_are_honoured(client, model, caplog):
    def text(**options):
        return ask(client, **options).choices[0].message.content

    options = {"temperature": 2, "top_p": 0.9, "seed": 7}
    assert text(**options) == model.generate("the cat?", {"word_count": 12}, **options).text
    assert text(**options) != text(**options | {"seed": 8})
    assert text(**options | {"top_p": 1e-9}) == text()
    for name in ("max_tokens", "max_completion_tokens"):
        reply = ask(client, **{"max_tokens": 9} | {name: 3})
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)
        assert reply.missed == ["word_count"]
    assert ask(client, 900, {"clamp": True}).controls == {"word_count": 20}
    reply = ask(client, extra={"budget": 1}, **options)
    assert reply.tokens_generated == reply.usage.completion_tokens
    assert text(n=1, frequency_penalty=0.0, stop=None, tools=[], response_format={"type": "text"}) == text()
    with caplog.at_level(logging.INFO, "ctrlkit"):
        reply = ask(client, user="ada\nlovelace")
    assert rf"{reply.id} for 'ada\nlovelace'" in caplog.text and "cat" not in caplog.text


def test_a_conversation_in_any_of_openais_shapes(client, model):
    first = ask(client).choices[0].message
    parts = [{"type": "text", "text": "the dog"}, {"type": "text", "text": "<|end|>?"}]
    messages = [{"role": "developer", "content": "red"}, *said(), first.model_dump(), *said(parts)]
    plain = [{"role": "system", "content": "red"}, *said(), {"role": "assistant", "content": first.content}]
    expected = model.generate([*plain, *said("the dog\n<|end|>?")], {"word_count": 12})
    reply = ask(client, messages=messages)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.prompt_tokens


def test_every_other_parameter_that_the_client_knows_is_refused_by_name(live):
    others = CompletionCreateParamsBase.__annotations__.keys() - Parameters.model_fields.keys()
    assert {"n", "stop", "tools", "logprobs", "frequency_penalty"} <= others
    for name in [*others, "top_k"]:
        response = live.http.post(CHAT, json=body(**{name: 2}))
        assert refusal(response) == (400, "unsupported_parameter", name) and f"`{name}`" in response.text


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
    ({"top_p": 0}, "top_p"),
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
    ({"messages": [{"role": "user", "content": "x", "name": "Ada"}]}, "messages[0].name"),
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


def test_bad_requests_are_refused_in_openais_form(live):
    for change, name in BAD_VALUES:
        status, _, param = refusal(live.http.post(CHAT, json=body(**change)))
        assert (status, param) == (400, name)
    for content in NOT_JSON:
        assert refusal(live.http.post(CHAT, content=content)) == (400, "invalid_json", None)
    assert refusal(live.http.get(CHAT))[0] == 405
    assert refusal(live.http.post("/v1/completions"))[0] == refusal(live.http.get("/docs"))[0] == 404


def test_any_value_anywhere_gets_an_answer_or_a_refusal(live):
    rng, statuses = random.Random(0), Counter()
    atoms = [
        None,
        True,
        0,
        -1,
        1,
        7,
        2**64,
        10**400,
        1e-320,
        0.5,
        1e308,
        "",
        "\0",
        "3:",
        "user",
        "é😀",
        [],
        {},
    ]

    def value():
        shapes = [rng.choice(atoms)] * 3 + [rng.choices(atoms, k=2), {"word_count": rng.choice(atoms)}]
        return rng.choice(shapes)

    for _ in range(400):
        record = body(2)
        place = rng.choice([record, record, record["controls"], record["messages"][0]])
        place[rng.choice(list(Parameters.model_fields if place is record else place))] = value()
        response = live.http.post(CHAT, json=record)
        statuses[response.status_code] += 1
        assert response.status_code == 200 or refusal(response)[0] in (400, 404), record
    assert statuses[200] > 20 and statuses[400] > 200


def test_limits_on_the_body_and_the_prompt(live, model, monkeypatch):
    largest = json.dumps(body()).encode().ljust(20_000)
    assert live.http.post(CHAT, content=largest).status_code == 200
    for content in (largest + b" ", largest * 200, iter([largest, b" "])):
        assert refusal(live.http.post(CHAT, content=content)) == (413, "body_too_large", None)

    room = 200 - model.generate("red", {"word_count": 12}).prompt_tokens
    longest = "red" + " red" * room
    assert live.http.post(CHAT, json=body(messages=said(longest))).json()["usage"]["prompt_tokens"] == 200
    for messages in (said(longest + " red"), said("x" * 15_000), said("") * 300):
        response = live.http.post(CHAT, json=body(messages=messages))
        assert refusal(response) == (400, "context_length_exceeded", "messages")

    monkeypatch.setattr("ctrlkit.serving.app._BODY_SECONDS", 0.05)
    with connect(live.url) as connection:
        connection.request("POST", CHAT, b"{", {"Content-Length": "50"})
        assert connection.getresponse().status == 408


def test_clients_share_batches_and_each_gets_the_text_that_it_would_alone(live, client):
    def text(i):
        reply = ask(client, 5 + i, {"decoding": MODES[i % 3]}, temperature=1.3, seed=i)
        return reply.choices[0].message.content

    alone = [text(i) for i in range(16)]
    with ThreadPoolExecutor(16) as pool:
        with live.held():
            together = pool.map(text, range(16))
            live.wait_for(running=16)
            assert live.http.post(CHAT, json=body(99)).status_code == 400
        assert list(together) == alone and len(set(alone)) == 16
    assert max(live.batches) >= 16


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_has_a_limit_and_a_client_that_leaves_frees_its_place(run, stream):
    slow = body(20, stream=stream)
    with serving(run, batch_size=1, max_queue=1) as live, client_of(live) as client:
        with live.held(after=1), abandoned(live.url, slow) as first, ThreadPoolExecutor(1) as pool:
            wait_until(lambda: live.batches)
            with abandoned(live.url, slow):
                live.wait_for(running=1, waiting=1)
                with pytest.raises(openai.RateLimitError, match="queue of 1") as refused:
                    ask(client)
                assert refused.value.response.headers["Retry-After"]
            live.wait_for(running=1)
            next_in_line = pool.submit(ask, client, 3, {"decoding": "single-pass"})
            live.wait_for(running=1, waiting=1)
            first.close()
            live.wait_for(running=1)
            live.last_step = 1000
        # Besides the last request's own steps, at most three went to the 20 words that nobody wanted.
        assert len(live.batches) <= 3 + next_in_line.result().usage.completion_tokens


def test_a_failing_attribute_or_step_ends_only_what_it_must(base, tmp_path, monkeypatch):
    class Fragile(tiny.Counter):
        uses_prompt = True

        def measure(self, text, prompt):
            if prompt == "break" and text:
                raise RuntimeError("boom")
            return super().measure(text)

    def post(prompt, **changes):
        record = {"messages": said(prompt), "controls": {"e_count": 5}, "max_tokens": 8} | changes
        return live.http.post(CHAT, json=record)

    attribute = Fragile("e", 30)
    folder = tiny.train_toy(base, tmp_path, [attribute], max_steps=2)
    with serving(folder, [attribute]) as live, client_of(live) as client, ThreadPoolExecutor(2) as pool:
        alone = post("the cat?").json()["choices"]
        with live.held():
            responses = pool.map(post, ["the cat?", "break"])
            live.wait_for(running=2)
        good, bad = responses
        assert good.json()["choices"] == alone
        assert refusal(bad)[:2] == (500, "decoding_failed") and "boom" in bad.text
        with pytest.raises(openai.APIError, match="boom"):
            list(ask(client, extra={"controls": {"e_count": 5}}, messages=said("break"), stream=True))

        with monkeypatch.context() as patch:
            patch.setattr(live.model.engine._runner, "step", Mock(side_effect=MemoryError("private")))
            failed = post("the cat?")
        assert failed.status_code == 500 and "private" not in failed.text
        assert post("the cat?").json()["choices"] == alone

        monkeypatch.setattr(live.model, "prepare", Mock(side_effect=TypeError("private")))
        assert refusal(post("the cat?")) == (500, "internal_error", None)


def test_stopping_lets_an_answer_finish(run):
    with ThreadPoolExecutor(1) as pool, serving(run) as live, client_of(live) as client:
        with live.held():
            reply = pool.submit(ask, client)
            live.wait_for(running=1)
            live.server.stop()
            wait_until(lambda: live.server._socket.fileno() == -1)
        assert reply.result().achieved == {"word_count": 12}


def test_with_no_key_other_names_and_other_pages_are_refused(live):
    def status(**headers):
        return live.http.post(CHAT, json=body(1), headers=headers).status_code

    port = live.url.rpartition(":")[2]
    assert status(Origin=live.url) == status(Host=f"localhost:{port}") == status(Host=f"[::1]:{port}") == 200
    for host in ("site.example", f"127.0.0.1.site.example:{port}", "localhost@site.example", ""):
        assert status(Host=host) == status(Host=host, Origin=f"http://{host}") == 403
    for origin in ("https://site.example", "null", f"{live.url}0"):
        assert status(Origin=origin) == 403
    assert refusal(live.http.get("/", headers={"Host": "site.example"})) == (403, "forbidden_host", None)


def test_a_key_guards_all_but_the_page_and_the_health_check(run):
    with serving(run, api_key="s3cret") as live:
        with client_of(live, "s3cret") as client:
            assert ask(client, extra_headers={"Host": "site.example"}).model == run.name
        with client_of(live, "s3cre") as client, pytest.raises(openai.AuthenticationError):
            ask(client)
        for header in (b"", b"s3cret", b"Basic s3cret", b"Bearer s3cr\xe9t"):
            response = live.http.get("/v1/models", headers={"Authorization": header})
            assert refusal(response) == (401, "invalid_api_key", None)
        assert [live.http.get(path).status_code for path in ("/", "/health", "/x")] == [200, 200, 401]


def test_settings_are_checked_before_anything_loads(cli, run, tmp_path):
    assert is_loopback(Settings().host) and "s3cret" not in repr(Settings(api_key="s3cret"))
    for arguments, message in [
        *((["--host", host], "needs an API key") for host in ("0.0.0.0", "::", "", "site.example")),
        (["--api-key", ""], "ASCII"),
        (["--port", 70000], "0 to 65535"),
        (["--max-queue", -1], "0 or more"),
        ([], "doesn't exist"),
    ]:
        output = cli("serve", tmp_path / "none", *arguments, fails=True, env={"CTRLKIT_API_KEY": None}).output
        assert message in output

    model = tiny.open_toy(run, load=False)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CtrlkitError, match="--port"):
        Server(model, Settings(port=taken.getsockname()[1]))
    assert model._engine is None


def test_a_finished_refused_or_abandoned_request_leaves_nothing_behind(live):
    def alive():
        gc.collect()
        return sum(type(each) in (Job, asyncio.Queue, asyncio.Task) for each in gc.get_objects())

    live.wait_for(running=0)
    before = alive()
    with ThreadPoolExecutor(8) as pool:
        kinds = set(pool.map(lambda seed: mixed_request(live.url, seed, longest=2000), range(80)))
    assert len(kinds) == 8
    live.wait_for(running=0)
    live.http.post(CHAT, json=body())
    wait_until(lambda: alive() <= before)


def mixed_request(url, seed, longest=200_000):
    """Sends one request of a random kind, checks what comes back, and returns the kind."""
    rng = random.Random(seed)
    kind = rng.choice(["whole", "stream", "leaves", "breaks off", "bad value", "not JSON", "huge", "long"])
    options = {"decoding": rng.choice(MODES), "temperature": rng.choice([0, 1]), "seed": seed}
    good = body(rng.randint(1, 20), messages=said(tiny.answer(rng, rng.randint(1, 30))), **options)
    if kind == "leaves":
        with abandoned(url, good | {"stream": (stream := rng.random() < 0.5)}) as connection:
            assert not stream or connection.getresponse().read(6) == b"data: "
        return kind
    content, expected = {
        "stream": (good | {"stream": True}, 200),
        "bad value": (good | rng.choice(BAD_VALUES)[0], 400),
        "not JSON": (rng.choice(NOT_JSON), 400),
        "huge": (b" " * (2**20 + 1), 413),
        "long": (good | {"messages": said("red " * rng.choice([600, longest]))}, 400),
    }.get(kind, (good, 200))
    with connect(url) as connection:
        if kind == "breaks off":
            connection.request("POST", CHAT, b'{"messages": [', {"Content-Length": "500"})
            return kind
        connection.request("POST", CHAT, content if isinstance(content, bytes) else json.dumps(content))
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == expected, (kind, text)
    assert ('"achieved"' if expected == 200 else '"error"') in text
    assert text.endswith("data: [DONE]\n\n") == (kind == "stream")
    return kind


def test_the_command_survives_a_thousand_mixed_requests_in_flat_memory(run, tmp_path):
    def health():
        with connect(url) as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())

    log, kinds, megabytes = tmp_path / "log", Counter(), []
    command = [sys.executable, "-m", "ctrlkit", "serve", run, "--port=0", "--device=cpu", "--batch-size=8"]
    with log.open("w") as output:
        process = subprocess.Popen(command, stderr=output, env=os.environ | {"CTRLKIT_API_KEY": ""})
    try:
        wait_until(lambda: "http://" in log.read_text() or process.poll() is not None)
        url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, 1000, 250):
                kinds.update(pool.map(lambda seed: mixed_request(url, seed), range(start, start + 250)))
                wait_until(lambda: health() == {"status": "ok", "running": 0, "waiting": 0})
                megabytes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == -signal.SIGTERM
    finally:
        process.kill()
    print(dict(kinds), "Resident MB after each 250:", [round(each, 1) for each in megabytes])
    assert len(kinds) == 8 and kinds.total() == 1000
    assert "Traceback" not in log.read_text() and "failed" not in log.read_text()
    # The refused bodies alone add up to over 100 MB.
    assert megabytes[-1] - megabytes[0] < 20
