"""The one decode loop. Every mode, batch, stream and thread shares its steps."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.policy import Shortlist
from ctrlkit.decoding.sampling import sample
from ctrlkit.decoding.search import Search
from ctrlkit.engines.base import SharedEngine, Task
from ctrlkit.engines.local import schedule
from ctrlkit.engines.local.runners import Runner
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.conditioning import Conditioner, Signal, Tokens

_PROMPT_TOKENS_A_PASS = 1024


@dataclass(eq=False)
class _Memory:
    signals: list[Signal]
    """One for each step so far. With the tokens, they are enough to compute the cache again."""
    cache: Any = None


@dataclass(eq=False, kw_only=True)
class _Task(Task):
    length: int
    """The most tokens that any of its branches has held."""
    memories: WeakSet[_Memory] = field(default_factory=WeakSet)
    set_aside: list[Branch] = field(default_factory=list)
    """Its unfinished branches, while it waits with no cache."""

    def memory(self, signals: list[Signal], cache: Any = None) -> _Memory:
        self.memories.add(memory := _Memory(signals, cache))
        return memory


class LocalEngine(SharedEngine):
    """Runs the model in this process, a token at a time, through a `Runner`."""

    def __init__(
        self, runner: Runner, conditioner: Conditioner, batch_size: int, embeddings: Callable[[], Tensor]
    ) -> None:
        super().__init__(batch_size)
        self.edit, self.embeddings = edit_logits, embeddings
        """Training a guide replaces the first, to watch the logits, and reads the token embeddings."""
        self._runner, self._conditioner = runner, conditioner
        self._tasks: list[_Task] = []
        """Every unfinished request, oldest first."""
        self._ready: deque[tuple[_Task, Branch]] = deque()
        self._rows: list[tuple[_Task, Branch]] = []
        self._touched: list[Job] = []
        """The jobs that this step has taken in hand, which may be in none of those queues."""

    @torch.no_grad()
    def _step(self) -> None:
        self._touched = []
        self._take_turns()
        self._fill_rows()
        if self._rows:
            self._advance_rows()

    def _abandon(self) -> list[Job]:
        jobs = [*self._touched, *(task.job for task, _ in [*self._rows, *self._ready])]
        self._rows, self._ready = [], deque()
        self._runner.clear()
        return jobs

    def _take_turns(self) -> None:
        while self._arrivals:
            job = self._arrivals.popleft()
            self._tasks.append(_Task(job, length=len(job.prompt.ids)))
        tasks = self._tasks = [task for task in self._tasks if not task.is_over]
        chosen = [tasks[i] for i in schedule.choose((task.length for task in tasks), self.batch_size)]
        for task in {task for task, _ in [*self._rows, *self._ready]}.difference(chosen):
            self._set_aside(task)
        starting: list[_Task] = []
        tokens = 0
        for task in chosen:
            is_full = len(self._rows) + len(self._ready) + len(starting) >= self.batch_size
            if is_full or tokens >= _PROMPT_TOKENS_A_PASS:
                break
            if task.strategy is None or task.set_aside:
                tokens += task.length
                starting += [task] * (task.strategy is None)
                self._ready.extend((task, branch) for branch in task.set_aside)
                task.set_aside = []
        if starting:
            self._start(starting)

    def _set_aside(self, task: _Task) -> None:
        for row in reversed(range(len(self._rows))):
            if self._rows[row][0] is task:
                task.set_aside.append(self._remove_row(row, remember=False)[1])
        task.set_aside += [branch for owner, branch in self._ready if owner is task]
        self._ready = deque(pair for pair in self._ready if pair[0] is not task)
        for memory in task.memories:
            memory.cache = None

    def _start(self, tasks: Sequence[_Task]) -> None:
        self._touched += [task.job for task in tasks]
        # A prompt's last token goes through an ordinary step, so every token is sampled in one place.
        caches = self._runner.remember([task.job.prompt[:-1] for task in tasks])
        for task, cache in zip(tasks, caches, strict=True):
            task.strategy = Search(task.job, self._score).run(task.memory([], cache))
            self._ready.extend((task, branch) for branch in task.resume())

    def _fill_rows(self) -> None:
        longest = max((_length(*row) + 1 for row in self._rows), default=0)
        while len(self._rows) > 1 and longest * len(self._rows) > schedule.CACHE_TOKENS:
            self._ready.append(self._remove_row(len(self._rows) - 1, remember=True))
        while self._ready and len(self._rows) < self.batch_size:
            task, branch = self._ready[0]
            longest = max(longest, _length(task, branch) + 1)
            if self._rows and longest * (len(self._rows) + 1) > schedule.CACHE_TOKENS:
                break
            signals, cache = branch.memory.signals[: len(branch.tokens)], branch.memory.cache
            if cache is None:
                prompt = task.job.prompt
                signal = np.concatenate([prompt.signal[:-1], *(each[None] for each in signals)])
                [cache] = self._runner.remember([Tokens([*prompt.ids, *branch.tokens][:-1], signal)])
            self._runner.add(cache, _length(task, branch))
            branch.memory = task.memory(signals)
            self._rows.append(self._ready.popleft())

    def _advance_rows(self) -> None:
        self._touched += [task.job for task, _ in self._rows]
        tokens, signals = zip(*(task.job.newest(branch) for task, branch in self._rows), strict=True)
        for (task, branch), signal in zip(self._rows, signals, strict=True):
            branch.memory.signals.append(signal)
            task.length = max(task.length, _length(task, branch) + 2)
        logits = self._runner.step(tokens, np.stack(signals)).float()
        shortlists = self.edit(logits, [(task.job.policy, branch) for task, branch in self._rows])
        drawn = sample(logits, [task.job.draw(branch) for task, branch in self._rows])
        paused = []
        for row in reversed(range(len(self._rows))):
            task, branch = self._rows[row]
            if not self._extend(task.job, branch, drawn[row], shortlists[row]):
                self._remove_row(row, remember=task.job.searches)
                paused.append(task)
        for task in paused:
            self._ready.extend((task, branch) for branch in task.pause())

    def _remove_row(self, row: int, remember: bool) -> tuple[_Task, Branch]:
        task, branch = self._rows[row]
        branch.memory.cache = self._runner.remove(row, remember)
        self._rows[row] = self._rows[-1]
        self._rows.pop()
        return task, branch

    def _extend(
        self, job: Job, branch: Branch, drawn: int | None, shortlist: Shortlist | CtrlkitError
    ) -> bool:
        if job.cancelled or job.outcome:
            return False
        try:
            if isinstance(shortlist, CtrlkitError):
                raise shortlist
            return job.append(branch, job.choose(branch, drawn, shortlist))
        except Exception as error:
            job.outcome = error
            return False

    def _score(self, contexts: Sequence[list[int]], tokens: Sequence[list[int]]) -> list[float]:
        logits = self._runner.next_logits(
            [Tokens(ids, self._conditioner.silence(len(ids))) for ids in contexts]
        )
        pairs = zip(logits.float().softmax(-1), tokens, strict=True)
        return [float(row[[i for i in ids if i < len(row)]].sum()) for row, ids in pairs]


def _length(task: _Task, branch: Branch) -> int:
    """How many tokens the branch's row has seen: all but its newest."""
    return len(task.job.prompt.ids) - 1 + len(branch.tokens)
