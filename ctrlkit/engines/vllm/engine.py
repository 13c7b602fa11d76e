"""Runs each job's search, with vLLM to continue its branches and score its endings."""

import atexit
import itertools
import math
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, RequestOutputKind

from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.job import Job
from ctrlkit.engines.base import SharedEngine
from ctrlkit.engines.vllm.parcels import Parcels
from ctrlkit.engines.vllm.searching import Need, Question, Searching
from ctrlkit.engines.vllm.worker import TICKET, Pause
from ctrlkit.errors import CtrlkitError, explaining


@dataclass
class _Scoring:
    """Part of a question: one context, with as many tokens as vLLM reports at once."""

    scores: list[float]
    index: int
    tokens: list[int]


class _Flight(NamedTuple):
    task: Searching
    work: Branch | _Scoring


class VllmEngine(SharedEngine):
    """Workers choose a branch's tokens. Its original here is fed them too, for streams and the search."""

    def __init__(self, llm: Any, parcels: Parcels, batch_size: int) -> None:
        """`llm` is vLLM's `LLMEngine`, whose workers hold what `parcels` share."""
        super().__init__(batch_size)
        self.llm, self._parcels = llm, parcels
        self.context_length: int = llm.model_config.max_model_len
        self._numbers = itertools.count()
        self._tasks: set[Searching] = set()
        self._flights: dict[str, _Flight] = {}
        self._pauses: dict[str, Pause | Exception] = {}
        """Those collected before vLLM's own output got here."""
        self._forgotten: list[str] = []
        """The requests that the workers may drop."""
        # Registered last, it runs first: before Python ends vLLM's processes, which vLLM reports as a crash.
        atexit.register(weakref.finalize(self, llm.engine_core.shutdown))

    @property
    def is_dead(self) -> bool:
        """Whether vLLM's own process has ended. If it runs in this one, it has no `resources`."""
        resources = getattr(self.llm.engine_core, "resources", None)
        return bool(resources and resources.engine_dead)

    def _step(self) -> None:
        while self._arrivals:
            self._start(self._arrivals.popleft())
        self._drop({task for task in self._tasks if task.is_over})
        if self._flights:
            with explaining("vLLM has stopped", "Its log has the cause. Mend that, and start again."):
                for output in self.llm.step():
                    if output.request_id in self._flights:
                        self._read(output.request_id, output.outputs[0], output.finished)

    def _abandon(self) -> Iterable[Job]:
        jobs = [task.job for task in self._tasks]
        # It may be vLLM itself that failed.
        with suppress(Exception):
            self._drop(set(self._tasks))
        return jobs

    def _drop(self, tasks: set[Searching]) -> None:
        if not tasks:
            return
        self._tasks -= tasks
        for task in tasks:
            task.give_up()
        if names := [name for name, flight in self._flights.items() if flight.task in tasks]:
            for name in names:
                del self._flights[name]
            self._forgotten += names
            self.llm.abort_request(names)

    def _start(self, job: Job) -> None:
        if (room := self.context_length - len(job.prompt.ids)) < 1:
            job.outcome = CtrlkitError(
                f"The prompt is too long: its {len(job.prompt.ids):,} tokens leave no room for an answer "
                f"within vLLM's max_model_len of {self.context_length:,}. Shorten it, or raise that option."
            )
            return
        job.limit = min(job.limit, room)
        self._tasks.add(task := Searching(job, next(self._numbers)))
        self._meet(task, task.go_on())

    def _meet(self, task: Searching, need: Need) -> None:
        try:
            if isinstance(need, Question):
                self._ask(task, need)
            else:
                for branch in need:
                    self._continue(task, branch)
        except CtrlkitError as error:
            task.job.outcome = error

    def _continue(self, task: Searching, branch: Branch) -> None:
        job, name = task.job, str(next(self._numbers))
        self._send(
            name,
            _Flight(task, branch),
            [*job.prompt.ids, *branch.tokens],
            max_tokens=job.limit - len(branch.tokens),
            stop_token_ids=[job.policy.vocabulary.encoder.terminator],
            extra_args={TICKET: (name, self._parcels.pack((job, replace(branch, alternatives=[]))))},
        )

    def _ask(self, task: Searching, question: Question) -> None:
        scores, size = [0.0] * len(question.contexts), self.llm.model_config.get_vocab_size()
        for index, (context, tokens) in enumerate(zip(*question, strict=True)):
            known = [token for token in tokens if token < size]
            for start in range(0, len(known), MAX_LOGPROB_TOKEN_IDS):
                part = known[start : start + MAX_LOGPROB_TOKEN_IDS]
                flight = _Flight(task, _Scoring(scores, index, part))
                self._send(str(next(self._numbers)), flight, context, max_tokens=1, logprob_token_ids=part)
                task.unfinished += 1
        if not task.unfinished:
            self._meet(task, task.answer(scores))

    def _send(self, name: str, flight: _Flight, ids: list[int], **options: Any) -> None:
        params = SamplingParams(
            temperature=0, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA, **options
        )
        # Older jobs go first, so a search goes on while its tokens are still in the prefix cache.
        with explaining("vLLM refused the request", "Check each --engine-option."):
            self.llm.add_request(name, tokens_input(ids), params, priority=flight.task.number)
        self._flights[name] = flight

    def _read(self, name: str, output: Any, finished: bool) -> None:
        task, work = self._flights.pop(name) if finished else self._flights[name]
        self._forgotten += [name] * finished
        if task.is_over:
            return
        if output.finish_reason not in (None, "stop", "length"):
            task.job.outcome = RuntimeError(f"vLLM ended the request with '{output.finish_reason}'.")
        elif isinstance(work, _Scoring):
            work.scores[work.index] += sum(math.exp(output.logprobs[0][i].logprob) for i in work.tokens)
            task.unfinished -= 1
            if not task.unfinished:
                self._meet(task, task.answer(work.scores))
        else:
            self._follow(task, work, output.token_ids, self._pause(name) if finished else None)

    def _follow(
        self, task: Searching, branch: Branch, tokens: list[int], pause: Pause | Exception | None
    ) -> None:
        try:
            if isinstance(pause, Exception):
                raise pause
            for token in [*tokens[:-1], pause.token] if pause else tokens:
                task.job.append(branch, token)
        except Exception as error:
            task.job.outcome = error
            return
        if pause:
            vars(branch).update(pause.state, alternatives=branch.alternatives + pause.state["alternatives"])
            task.unfinished -= 1
            if not task.unfinished:
                self._meet(task, task.go_on())

    def _pause(self, name: str) -> Pause | Exception:
        if name not in self._pauses:
            forgotten, self._forgotten = [each for each in self._forgotten if each != name], [name]
            for parcel in self.llm.collective_rpc("ctrlkit_collect", args=(forgotten,)):
                self._pauses |= self._parcels.unpack(parcel)
            self._pauses = {key: self._pauses[key] for key in self._pauses.keys() & {name, *self._flights}}
        return self._pauses.pop(name)
