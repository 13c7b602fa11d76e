"""A search that can be left while it waits for scores, so that one ending never holds up a whole batch."""

from collections.abc import Sequence
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.search import Search
from ctrlkit.engines.base import Task


class Question(NamedTuple):
    """The arguments of a `Score`."""

    contexts: Sequence[list[int]]
    tokens: Sequence[list[int]]


Need = list[Branch] | Question


class Searching(Task):
    """A thread serves as a coroutine: it runs only while the engine's own thread waits for its next need."""

    def __init__(self, job: Job, number: int) -> None:
        super().__init__(job, Search(job, self._score).run(None))
        self.number = number
        self._needs: SimpleQueue[Need] = SimpleQueue()
        self._answers: SimpleQueue[list[float] | None] = SimpleQueue()

    def go_on(self) -> Need:
        """Once all of its branches have paused."""
        Thread(target=lambda: self._needs.put(self.resume()), daemon=True).start()
        return self._needs.get()

    def answer(self, scores: list[float]) -> Need:
        self._answers.put(scores)
        return self._needs.get()

    def give_up(self) -> None:
        self._answers.put(None)

    def _score(self, contexts: Sequence[list[int]], tokens: Sequence[list[int]]) -> list[float]:
        self._needs.put(Question(contexts, tokens))
        if (scores := self._answers.get()) is None:
            # It ends the thread quietly, and leaves the job's outcome alone.
            raise SystemExit
        return scores
