"""What every engine does alike: threads take turns, each search is resumed, and failures reach their jobs."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.search import Strategy
from ctrlkit.errors import CtrlkitError


@dataclass(eq=False)
class Task:
    """A job and its search."""

    job: Job
    strategy: Strategy | None = None
    unfinished: int = 0
    """How many of the branches that the strategy last yielded have yet to pause."""

    @property
    def is_over(self) -> bool:
        return self.job.cancelled or self.job.outcome is not None

    def resume(self) -> list[Branch]:
        """The branches to run next. There are none once the job has its result, or its error."""
        if self.is_over:
            return []
        assert self.strategy
        try:
            try:
                while not (branches := next(self.strategy)):
                    pass
            except StopIteration as stop:
                self.job.outcome = self.job.result(stop.value)
                return []
        except Exception as error:
            self.job.outcome = error
            return []
        self.unfinished = len(branches)
        return branches

    def pause(self) -> list[Branch]:
        """Counts one branch as paused. After the last, the search goes on."""
        self.unfinished -= 1
        return [] if self.unfinished else self.resume()


class SharedEngine(ABC):
    """It has no thread of its own: whoever is waiting for a result takes the next step, for everyone."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._arrivals: deque[Job] = deque()
        self._turn = threading.Condition()
        self._stepping = False

    @property
    def is_dead(self) -> bool:
        return False

    @abstractmethod
    def _step(self) -> None:
        """Takes in the arrivals and does a little work. One thread at a time calls it."""

    @abstractmethod
    def _abandon(self) -> Iterable[Job]:
        """After a step has raised: drops all that was in flight, and returns the jobs that it was for."""

    def submit(self, job: Job) -> None:
        self._arrivals.append(job)

    def run_until(self, done: Callable[[], bool]) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: done() or not self._stepping)
                if done():
                    return
                self._stepping = True
            try:
                self._step()
            except BaseException as error:
                # A cache may be half written (out of memory, Ctrl-C), so nothing in flight can be trusted.
                failure = error if isinstance(error, Exception) else CtrlkitError("Decoding was interrupted.")
                for job in self._abandon():
                    job.outcome = job.outcome or failure
                raise
            finally:
                with self._turn:
                    self._stepping = False
                    self._turn.notify_all()
