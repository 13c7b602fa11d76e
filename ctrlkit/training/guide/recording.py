"""The model's only work: it answers some prompts, and what it showed at each token is kept for every dial.

Its own answers teach a guide far better than anyone else's, as those are the sentences it will have to end.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.request import Request
from ctrlkit.decoding.candidates import CANDIDATES
from ctrlkit.decoding.editing import Rows, top_tokens
from ctrlkit.decoding.policy import Draft, Policy, Shortlist
from ctrlkit.decoding.sampling import sample_shortlist
from ctrlkit.decoding.stream import Stream
from ctrlkit.engines.local.loop import LocalEngine
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.forecast import read_probes

Recording = dict[str, Tensor]
"""One answer. Each tensor has an entry for each token, and `closers` one more, for after the last."""
_EXPLORED = 16
_TEMPERATURE = 1.1
"""A guide chooses among tokens that the model finds a little unlikely, so it has to see where those lead."""


@dataclass(frozen=True)
class Lesson:
    request: Request
    answer: Sequence[int] = ()
    """Tokens for the model to read, in place of an answer of its own."""


@dataclass
class _Take:
    rng: random.Random
    script: deque[int]
    skipped: deque[int] = field(default_factory=deque)
    """What is left of the tokens that close the model's reasoning."""
    tokens: list[int] = field(default_factory=list)
    steps: list[Tensor] = field(default_factory=list)


class Recorder:
    def __init__(self, model: ControlledModel, probes: Tensor) -> None:
        self._model, self._probes, self._encoder = model, probes, model.conditioner.encoder
        self._takes: dict[Policy, _Take] = {}

    def record(self, lessons: Sequence[Lesson]) -> Iterator[Recording]:
        engine = self._model.engine
        assert isinstance(engine, LocalEngine)
        usual, engine.edit = engine.edit, self._watch
        try:
            jobs = [self._model.prepare(lesson.request) for lesson in lessons]
            for job, lesson in zip(jobs, lessons, strict=True):
                self._takes[job.policy] = _Take(random.Random(lesson.request.seed), deque(lesson.answer))
            for job, stream in zip(jobs, [Stream(engine, job) for job in jobs], strict=True):
                ended = stream.result.finish_reason == "stop"
                yield self._finish(self._takes.pop(job.policy), ended)
        finally:
            engine.edit = usual

    def _watch(self, logits: Tensor, rows: Rows) -> list[Shortlist | CtrlkitError]:
        takes = [self._takes[policy] for policy, _ in rows]
        logits -= logits.logsumexp(-1, keepdim=True)
        values, tokens = top_tokens(logits, min(CANDIDATES, logits.shape[-1]))
        options = zip(rows, takes, tokens.tolist(), (values[:, :1] - values).tolist(), strict=True)
        chosen = [
            self._choose(draft, take, list(zip(*pair, strict=True))) for (_, draft), take, *pair in options
        ]
        ids = torch.tensor([token for token, _ in chosen], device=logits.device)
        closers = [logits[:, each].exp().sum(1) for each in rows[0][0].vocabulary.closers(logits.shape[-1])]
        regrets = values[:, 0] - logits.gather(1, ids[:, None])[:, 0]
        states = read_probes(logits[:, self._probes])
        steps = torch.column_stack([states, tokens.float(), values, *closers, regrets]).cpu()
        for take, step, (token, kept) in zip(takes, steps, chosen, strict=True):
            if kept:
                take.tokens.append(token)
                take.steps.append(step.clone())
        return [[(token, 0.0)] for token, _ in chosen]

    def _choose(self, draft: Draft, take: _Take, shortlist: Shortlist) -> tuple[int, bool]:
        """The next token, and whether it belongs to the answer."""
        if draft.end.reasoning and not take.skipped:
            take.skipped.extend(self._encoder.opening_ids or self._encoder.encode_markup("\n</think>\n\n"))
            take.tokens, take.steps = [], []
        if take.skipped:
            return take.skipped.popleft(), False
        if take.script:
            return take.script.popleft(), True
        printable = [each for each in shortlist if each[0] not in self._encoder.unprintable_ids]
        return sample_shortlist(printable[:_EXPLORED] or shortlist, _TEMPERATURE, take.rng), True

    def _finish(self, take: _Take, ended: bool) -> Recording:
        """The last step only shows the place after the tokens before it."""
        if len(take.steps) < 2:
            return {}
        steps, probes = torch.stack(take.steps), len(self._probes)
        count = (steps.shape[1] - probes - 4) // 2
        states, candidates, values, closers, regrets = steps.split([probes, count, count, 3, 1], 1)
        return {
            "tokens": torch.tensor(take.tokens[:-1]),
            "states": states[:-1].half(),
            "regrets": regrets[:-1, 0].contiguous(),
            "candidates": candidates[:-1].long(),
            "candidate_regrets": values[:-1, :1] - values[:-1],
            "closers": closers.contiguous(),
            "ended": torch.tensor(ended),
        }
