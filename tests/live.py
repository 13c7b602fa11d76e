"""A real server on a free loopback port, whose decoding steps a test can hold back."""

import threading
import time
from contextlib import contextmanager

import httpx
import tiny

from ctrlkit.serving.server import Server
from ctrlkit.serving.settings import Settings

PATIENCE = 45
"""Seconds after which waiting counts as a hang."""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)


class Live:
    def __init__(self, model, server):
        self.model, self.server, self.url = model, server, server.url
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.batches, self.last_step = [], float("inf")
        runner, step = model.engine._runner, model.engine._runner.step

        def watched(tokens, signal):
            wait_until(lambda: len(self.batches) < self.last_step)
            self.batches.append(len(tokens))
            return step(tokens, signal)

        runner.step = watched

    @contextmanager
    def held(self, after=0):
        """Decoding stands still after this many steps. `batches` starts afresh."""
        self.batches, self.last_step = [], after
        try:
            yield
        finally:
            self.last_step = float("inf")

    def wait_for(self, running, waiting=0):
        expected = {"status": "ok", "running": running, "waiting": waiting}
        wait_until(lambda: self.http.get("/health").json() == expected)


def serving(folder, attributes=(), batch_size=32, **settings):
    model = tiny.open_toy(folder, attributes=attributes, batch_size=batch_size, load=False)
    return serving_model(model, **settings)


@contextmanager
def serving_model(model, **settings):
    server = Server(model, Settings(**{"port": 0, "stall_seconds": 2 * PATIENCE} | settings))
    live, thread = Live(model, server), threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        with live.http:
            yield live
    finally:
        server.stop()
        thread.join(PATIENCE)
        assert not thread.is_alive()
