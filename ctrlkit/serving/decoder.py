"""The bridge between the event loop and the decode loop, which runs on one thread for every request."""

import asyncio
import logging
import time
from collections.abc import Sequence

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.request import Result
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.stream import Stream
from ctrlkit.serving.replies import ApiError
from ctrlkit.serving.settings import Settings
from ctrlkit.serving.worker import Worker

logger = logging.getLogger(__name__)

Item = tuple[int, str | Result]
"""The index of one of a request's answers, with a piece of its text or, last, its result."""
News = asyncio.Queue[Item | ApiError]
"""An error ends all of the request's answers."""


class Decoder:
    """Its methods are called on the event loop. Its thread only takes steps, until a stream has news."""

    def __init__(self, model: ControlledModel, settings: Settings) -> None:
        self._worker = Worker("ctrlkit-decoder")
        # Loaded on that thread too, since torch starts a pool of workers for each thread that computes.
        self._engine = self._worker.submit(lambda: model.engine).result()
        self._settings = settings
        self.capacity = self._engine.batch_size + settings.max_queue
        self._pump: asyncio.Task[None] | None = None
        self._streams: dict[tuple[News, int], Stream] = {}
        self._step_began: float | None = None

    @property
    def load(self) -> dict[str, int]:
        running = min(len(self._streams), self._engine.batch_size)
        return {"running": running, "waiting": len(self._streams) - running}

    @property
    def stalled(self) -> bool:
        began = self._step_began
        return began is not None and time.monotonic() - began > self._settings.stall_seconds

    @property
    def status(self) -> str:
        return "stopped" if self._engine.is_dead else "stalled" if self.stalled else "ok"

    def submit(self, jobs: Sequence[Job]) -> News:
        if self.stalled:
            raise ApiError(503, "stalled", "Decoding has stalled. See the server's log.")
        if len(self._streams) + len(jobs) > self.capacity:
            most = self._settings.max_queue
            message = f"The server is busy: its batch and its queue of {most} are full. Try again shortly."
            raise ApiError(429, "queue_full", message)
        news = News()
        for index, job in enumerate(jobs):
            self._streams[news, index] = Stream(self._engine, job)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return news

    def cancel(self, news: News) -> None:
        self._end(news, ApiError(499, "cancelled", "The request was cancelled."))

    def close(self) -> None:
        self._streams.clear()
        self._worker.close(0 if self.stalled else self._settings.stall_seconds)

    def _end(self, news: News, error: ApiError) -> None:
        for key in [key for key in self._streams if key[0] is news]:
            self._streams.pop(key).close()
        news.put_nowait(error)

    async def _run(self) -> None:
        while self._streams:
            steps = asyncio.wrap_future(self._worker.submit(lambda: self._engine.run_until(self._has_news)))
            while not (steps.done() or self.stalled):
                await asyncio.wait([steps], timeout=self._settings.stall_seconds / 4)
            if not steps.done():
                logger.error("Decoding has stalled, here:\n%s", self._worker.stack())
                await asyncio.wait([steps])
            self._step_began = None
            if error := steps.exception():
                # Out of memory, say. The engine has failed the jobs in that step, and the rest can go on.
                logger.error("A step of decoding failed.", exc_info=error)
            for key in list(self._streams):
                self._deliver(*key)

    def _has_news(self) -> bool:
        """The engine asks before every step."""
        self._step_began = time.monotonic()
        streams = self._streams.copy().values()
        return not streams or any(stream.ready for stream in streams)

    def _deliver(self, news: News, index: int) -> None:
        try:
            while (stream := self._streams.get((news, index))) and stream.ready:
                news.put_nowait((index, next(stream)))
        except StopIteration:
            news.put_nowait((index, self._streams.pop((news, index)).result))
        except Exception as error:
            # An attribute's error can hold anything that its code has seen.
            logger.error("Decoding failed: %s", error, exc_info=error)
            self._end(news, ApiError(500, "decoding_failed", "Decoding failed. See the server's log."))
