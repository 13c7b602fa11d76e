"""The bridge between the event loop and the decode loop, which runs on one thread for every request."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.request import Result
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.stream import Stream
from ctrlkit.errors import CtrlkitError
from ctrlkit.serving.replies import ApiError

logger = logging.getLogger(__name__)

Answer = asyncio.Queue[str | Result | ApiError]
"""Pieces of text, then a result or an error."""


class Decoder:
    """Its methods are called on the event loop. Its thread only takes steps, until a stream has news."""

    def __init__(self, model: ControlledModel, max_queue: int) -> None:
        self._thread = ThreadPoolExecutor(1, "ctrlkit-decoder")
        # Loaded on that thread too, since torch starts a pool of workers for each thread that computes.
        self._engine = self._thread.submit(lambda: model.engine).result()
        self._max_queue = max_queue
        self._pump: asyncio.Task[None] | None = None
        self.running: dict[Answer, Stream] = {}
        # Held here and not in the engine, so that one whose client has left is forgotten at once.
        self.waiting: dict[Answer, Job] = {}

    def submit(self, job: Job) -> Answer:
        if len(self.running) + len(self.waiting) >= self._engine.batch_size + self._max_queue:
            message = f"The batch is full, and so is its queue of {self._max_queue}. Try again shortly."
            raise ApiError(429, "queue_full", message)
        answer = Answer()
        self.waiting[answer] = job
        self._admit()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return answer

    def cancel(self, answer: Answer) -> None:
        self._end(answer, ApiError(499, "cancelled", "The request was cancelled."))

    def close(self) -> None:
        self.running.clear()
        self._thread.shutdown()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._engine.batch_size:
            answer = next(iter(self.waiting))
            self.running[answer] = Stream(self._engine, self.waiting.pop(answer))

    def _end(self, answer: Answer, outcome: Result | ApiError) -> None:
        self.waiting.pop(answer, None)
        if stream := self.running.pop(answer, None):
            stream.close()
        answer.put_nowait(outcome)
        self._admit()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while self.running:
            try:
                await loop.run_in_executor(self._thread, self._engine.run_until, self._has_news)
            except Exception as error:
                # A step failed as a whole (out of memory, say). The requests that are waiting can still run.
                failure = _failure(error)
                for answer in list(self.running):
                    self._end(answer, failure)
            for answer in list(self.running):
                self._deliver(answer)

    def _has_news(self) -> bool:
        streams = self.running.copy().values()
        return not streams or any(stream.ready for stream in streams)

    def _deliver(self, answer: Answer) -> None:
        stream = self.running[answer]
        try:
            while stream.ready:
                answer.put_nowait(next(stream))
        except StopIteration:
            self._end(answer, stream.result)
        except Exception as error:
            self._end(answer, _failure(error))


def _failure(error: Exception) -> ApiError:
    ours = isinstance(error, CtrlkitError)
    logger.error("Decoding failed: %s", error, exc_info=None if ours else error)
    return ApiError(500, "decoding_failed", str(error) if ours else "Decoding failed. See the server's log.")
