"""An answer as it is written."""

from ctrlkit.core.request import Result
from ctrlkit.decoding.engine import Engine
from ctrlkit.decoding.job import Job


class Stream:
    """Iterates over pieces of text that add up to `result.text`. No piece is ever taken back."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine, self._job, self._sent = engine, job, 0
        engine.submit(job)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        self._engine.run_until(lambda: self.ready)
        text = self.result.text if self._job.outcome else self._safe_text()
        piece, self._sent = text[self._sent :], len(text)
        if not piece:
            raise StopIteration
        return piece

    @property
    def ready(self) -> bool:
        """Whether `next` would return at once, with a piece or with the end."""
        return self._over() or len(self._safe_text()) > self._sent

    @property
    def result(self) -> Result:
        """Waits for the end of the answer."""
        self._engine.run_until(self._over)
        outcome = self._job.outcome or RuntimeError("The stream was closed before its answer was finished.")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Gives up the answer and frees its place in the batch."""
        self._job.cancelled = True

    __del__ = close

    def _over(self) -> bool:
        return self._job.outcome is not None or self._job.cancelled

    def _safe_text(self) -> str:
        text = self._job.settled_text
        return "" if "<think>".startswith(text) else text
