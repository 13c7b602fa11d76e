"""What decoding needs from whatever runs the model."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ctrlkit.decoding.job import Job

Score = Callable[[Sequence[list[int]], Sequence[list[int]]], list[float]]
"""For each context, the probability that the model, with its dials off, goes on with one of some tokens."""


class Engine(Protocol):
    """It runs each job's `Search`, which asks only that it continue branches and score contexts."""

    batch_size: int

    @property
    def is_dead(self) -> bool:
        """Whether it can never answer again."""

    def submit(self, job: Job) -> None: ...

    def run_until(self, done: Callable[[], bool]) -> None:
        """Works on every job until `done()`. Any number of threads may call it."""
