import asyncio
import gc
import json
import os
import random
import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import tiny
from calling import BAD_VALUES, CHAT, NOT_JSON, abandoned, ask, body, client_of, connect, refusal, said
from live import PATIENCE, serving, wait_until

from ctrlkit.core.request import MODES
from ctrlkit.decoding.job import Job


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
                assert refusal(live.http.post(CHAT, json=body(n=3))) == (400, "invalid_value", "n")
                assert refused.value.response.headers["Retry-After"]
            live.wait_for(running=1)
            next_in_line = pool.submit(ask, client, 3, {"decoding": "single-pass"})
            live.wait_for(running=1, waiting=1)
            first.close()
            live.wait_for(running=1)
            live.last_step = 1000
        # Besides the last request's own steps, at most three went to the 20 words that nobody wanted.
        assert len(live.batches) <= 3 + next_in_line.result().usage.completion_tokens


def test_stopping_lets_an_answer_finish(run):
    with ThreadPoolExecutor(1) as pool, serving(run) as live, client_of(live) as client:
        with live.held():
            reply = pool.submit(ask, client)
            live.wait_for(running=1)
            live.server.stop()
            wait_until(lambda: live.server._socket.fileno() == -1)
        assert reply.result().achieved == {"word_count": 12}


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
