"""Real servers, each in its own process, on this machine's loopback address."""

import os
import socket
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

_PATIENCE = 900


class Refused(Exception):
    """The server ended before it was ready. The message is its log."""


def vllm_serve(model, dials, log, *options, **environment):
    """Stock `vllm serve`. With no `dials`, ctrlkit has no part in it."""
    command = ["vllm.entrypoints.cli.main", "serve", model, "--dtype", "float32", *options]
    command += ["--logits-processors", "ctrlkit.vllm:Dials"] * bool(dials)
    environment |= {"CTRLKIT_DIALS": ",".join(map(str, dials)), "VLLM_LOGGING_LEVEL": "INFO"}
    return command_serving(command, log, VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", **environment)


@contextmanager
def command_serving(command, log, **environment):
    """Runs a module with its arguments. Yields a client, whose `process` is the server."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", port]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_PATIENCE, trust_env=False)
    with open(log, "w") as file, client:
        server = psutil.Popen(list(map(str, command)), env=os.environ | environment, stdout=file, stderr=file)
        client.process, deadline = server, time.monotonic() + _PATIENCE
        try:
            while not _is_ready(client):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Refused(log.read_text())
                time.sleep(0.5)
            yield client
        finally:
            with suppress(psutil.NoSuchProcess):
                family = [server, *server.children(recursive=True)]
                server.terminate()
                for process in psutil.wait_procs(family, timeout=20)[1]:
                    process.kill()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
