import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import pytest
import tiny
from calling import CHAT, ask, refusal, said
from live import PATIENCE, serving, wait_until


class Fragile(tiny.Counter):
    uses_prompt = True
    released = threading.Event()

    def measure(self, text, prompt):
        if prompt == "break" and text:
            raise RuntimeError("private")
        if prompt == "hang" and text:
            self.released.wait(PATIENCE)
        return super().measure(text)

    def tolerance(self, target):
        if target == 7:
            raise RuntimeError("private")
        return 0


ATTRIBUTES = [Fragile("e", 30)]


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    return tiny.train_toy(base, tmp_path_factory.mktemp("fragile"), ATTRIBUTES, max_steps=2)


@pytest.fixture(scope="module")
def live(folder):
    with serving(folder, ATTRIBUTES) as live:
        yield live


def post(live, prompt, target=5):
    record = {"messages": said(prompt), "controls": {"e_count": target}, "max_tokens": 8}
    return live.http.post(CHAT, json=record)


def test_a_failing_attribute_ends_its_own_request_and_only_the_log_quotes_it(live, client, caplog):
    alone = post(live, "the cat?").json()["choices"]
    with ThreadPoolExecutor(2) as pool:
        with live.held():
            responses = pool.map(lambda prompt: post(live, prompt), ["the cat?", "break"])
            live.wait_for(running=2)
        good, bad = responses
    assert good.json()["choices"] == alone
    assert refusal(bad)[:2] == (500, "decoding_failed") and "private" not in bad.text
    assert "RuntimeError: private" in caplog.text
    with pytest.raises(openai.APIError, match="See the server's log"):
        list(ask(client, extra={"controls": {"e_count": 5}}, messages=said("break"), stream=True, n=2))
    live.wait_for(running=0)

    caplog.clear()
    early = post(live, "the cat?", target=7)
    assert refusal(early) == (500, "internal_error", None) and "private" not in early.text
    wait_until(lambda: "RuntimeError: private" in caplog.text)


def test_the_server_outlives_a_failed_step(live, monkeypatch):
    alone = post(live, "the cat?").json()["choices"]
    with monkeypatch.context() as patch:
        patch.setattr(live.model.engine._runner, "step", Mock(side_effect=MemoryError("private")))
        failed = post(live, "the cat?")
    assert failed.status_code == 500 and "private" not in failed.text
    assert post(live, "the cat?").json()["choices"] == alone


def test_health_fails_for_as_long_as_an_attribute_hangs(folder, caplog):
    with serving(folder, ATTRIBUTES, stall_seconds=0.2) as live, ThreadPoolExecutor(1) as pool:
        hung = pool.submit(post, live, "hang")
        wait_until(lambda: "has stalled" in caplog.text and live.http.get("/health").status_code == 503)
        assert live.http.get("/health").json() == {"status": "stalled", "running": 1, "waiting": 0}
        assert refusal(post(live, "the cat?")) == (503, "stalled", None)
        Fragile.released.set()
        assert hung.result().status_code == 200
        live.wait_for(running=0)
