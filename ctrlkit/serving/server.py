"""`Server`: a model on a port."""

import logging
import socket
from contextlib import closing, suppress

import uvicorn

from ctrlkit.controlled import ControlledModel
from ctrlkit.errors import explaining
from ctrlkit.serving.app import create_app
from ctrlkit.serving.decoder import Decoder
from ctrlkit.serving.settings import Settings

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 30


class Server:
    def __init__(self, model: ControlledModel, settings: Settings | None = None) -> None:
        """Takes the port, and only then loads the weights. Requests are answered once `run` is called."""
        settings = settings or Settings()
        settings.check(model.manifest)
        self._socket = _listen(settings.host, settings.port)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        self._decoder = Decoder(model, settings)
        config = uvicorn.Config(
            create_app(model, self._decoder, settings),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serves until Ctrl-C, SIGTERM or `stop`, then lets the answers under way finish."""
        logger.info("The page is at %s and the API at %s/v1. Ctrl-C stops the server.", self.url, self.url)
        with self._socket, closing(self._decoder), suppress(KeyboardInterrupt):
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        """From any thread."""
        self._uvicorn.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    with explaining(f"Can't listen on {host}, port {port}", "Choose another --port or --host.", OSError):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    # Connections inherit this. Without it, a small piece of a stream can wait for the one before it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
