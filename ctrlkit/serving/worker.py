"""A thread that runs calls in turn. Unlike an executor's, it can't keep the process alive if one hangs."""

import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


class Worker:
    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((call, future))
        return future

    def stack(self) -> str:
        """Where the thread is now, as in a traceback."""
        return "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0]))

    def close(self, seconds: float) -> None:
        self._calls.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
