"""The one decode loop. Every mode, batch, stream and thread shares its steps."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.decoding.job import MAX_TOKENS, Job
from ctrlkit.decoding.policy import Shortlist
from ctrlkit.decoding.search import Search, Strategy
from ctrlkit.engines.local.runners import Runner
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.conditioning import Conditioner, Tokens

_PROMPT_TOKENS_A_PASS = 1024


@dataclass(eq=False)
class _Task:
    job: Job
    strategy: Strategy
    unfinished: int = 0
    """How many of the branches that the strategy last yielded have yet to pause."""


class LocalEngine:
    """It has no thread of its own: whoever is waiting for a result takes the next step, for everyone."""

    def __init__(
        self, runner: Runner, conditioner: Conditioner, batch_size: int, embeddings: Callable[[], Tensor]
    ) -> None:
        self.edit, self.embeddings = edit_logits, embeddings
        """Training a guide replaces the first, to watch the logits, and reads the token embeddings."""
        self._runner, self._conditioner, self.batch_size = runner, conditioner, batch_size
        self._waiting: deque[Job] = deque()
        self._ready: deque[tuple[_Task, Branch]] = deque()
        self._rows: list[tuple[_Task, Branch]] = []
        self._touched: list[Job] = []
        """The jobs that this step has taken in hand, which may be in none of those queues."""
        self._turn = threading.Condition()
        self._stepping = False

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def run_until(self, done: Callable[[], bool]) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: done() or not self._stepping)
                if done():
                    return
                self._stepping = True
            try:
                with torch.no_grad():
                    self._step()
            finally:
                with self._turn:
                    self._stepping = False
                    self._turn.notify_all()

    def _step(self) -> None:
        self._touched = []
        try:
            self._start_jobs()
            self._fill_rows()
            if self._rows:
                self._advance_rows()
        except BaseException as error:
            # The cache may be half written (out of memory, Ctrl-C), so nothing in flight can be trusted.
            failure = error if isinstance(error, Exception) else CtrlkitError("Decoding was interrupted.")
            for job in [*self._touched, *(task.job for task, _ in [*self._rows, *self._ready])]:
                job.outcome = job.outcome or failure
            self._rows, self._ready = [], deque()
            self._runner.clear()
            raise

    def _start_jobs(self) -> None:
        starting = self._touched
        tokens, free = 0, self.batch_size - len(self._rows) - len(self._ready)
        while self._waiting and len(starting) < free and tokens < _PROMPT_TOKENS_A_PASS:
            job = self._waiting.popleft()
            if not job.cancelled:
                starting.append(job)
                tokens += len(job.prompt.ids)
        if not starting:
            return
        # A prompt's last token goes through an ordinary step, so every token is sampled in one place.
        for job, memory in zip(
            starting, self._runner.remember([job.prompt[:-1] for job in starting]), strict=True
        ):
            self._resume(_Task(job, Search(job, self._score).run(memory)))

    def _fill_rows(self) -> None:
        longest = max((_length(*row) for row in self._rows), default=0)
        while self._ready and len(self._rows) < self.batch_size:
            task, branch = self._ready[0]
            longest = max(longest, _length(task, branch))
            if self._rows and longest * (len(self._rows) + 1) > MAX_TOKENS:
                break
            self._runner.add(branch.memory, _length(task, branch))
            branch.memory = None
            self._rows.append(self._ready.popleft())

    def _advance_rows(self) -> None:
        self._touched += [task.job for task, _ in self._rows]
        tokens, signals = zip(*(task.job.newest(branch) for task, branch in self._rows), strict=True)
        logits = self._runner.step(tokens, np.stack(signals)).float()
        shortlists = self.edit(logits, [(task.job.policy, branch) for task, branch in self._rows])
        paused = []
        for row in reversed(range(len(self._rows))):
            task, branch = self._rows[row]
            if not self._extend(task.job, branch, logits[row], shortlists[row]):
                branch.memory = self._runner.remove(row, remember=task.job.searches)
                self._rows[row] = self._rows[-1]
                self._rows.pop()
                task.unfinished -= 1
                paused += [task] * (task.unfinished == 0)
        for task in paused:
            self._resume(task)

    def _extend(self, job: Job, branch: Branch, logits: Tensor, shortlist: Shortlist | CtrlkitError) -> bool:
        if job.cancelled or job.outcome:
            return False
        try:
            if isinstance(shortlist, CtrlkitError):
                raise shortlist
            return job.append(branch, job.choose(branch, logits, shortlist))
        except Exception as error:
            job.outcome = error
            return False

    def _score(self, contexts: Sequence[list[int]], tokens: Sequence[list[int]]) -> list[float]:
        logits = self._runner.next_logits(
            [Tokens(ids, self._conditioner.silence(len(ids))) for ids in contexts]
        )
        pairs = zip(logits.float().softmax(-1), tokens, strict=True)
        return [float(row[[i for i in ids if i < len(row)]].sum()) for row, ids in pairs]

    def _resume(self, task: _Task) -> None:
        if task.job.cancelled or task.job.outcome:
            return
        try:
            try:
                while not (branches := next(task.strategy)):
                    pass
            except StopIteration as stop:
                task.job.outcome = task.job.result(stop.value)
                return
        except Exception as error:
            task.job.outcome = error
            return
        task.unfinished = len(branches)
        self._ready.extend((task, branch) for branch in branches)


def _length(task: _Task, branch: Branch) -> int:
    """How many tokens the branch's row has seen: all but its newest."""
    return len(task.job.prompt.ids) - 1 + len(branch.tokens)
