"""Guides inside transformers' own `generate` and `pipeline`, as a logits processor."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ctrlkit.core.dial import Goal
from ctrlkit.engines.following import Follower, Guides, steer
from ctrlkit.errors import CtrlkitError

_ONE_PATH = (
    "ctrlkit's logits processor follows one answer a row, so it can't serve beam search or assisted "
    "decoding. Use num_beams=1, with no assistant, or ctrlkit's own search."
)


class GuideProcessor(LogitsProcessor):
    """It serves one call of `generate` after another, but not two at once."""

    def __init__(self, guides: Guides, goals: Sequence[Sequence[Goal]]) -> None:
        """`goals` holds those of each prompt, or one set for all."""
        self._guides, self._goals = guides, goals
        self._seen = self._prompts = torch.empty(0, 0, dtype=torch.long)
        self._rows: dict[int, Follower] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids = input_ids.cpu()
        if ids.shape[1] and torch.equal(ids[:, :-1], self._seen):
            tokens = ids[:, -1].tolist()
            for row, follower in self._rows.items():
                follower.feed(tokens[row])
        else:
            self._start(ids, scores)
        self._seen, scores = ids.clone(), scores.clone()
        steer(scores, self._rows)
        for follower in self._rows.values():
            if follower.error:
                raise follower.error
        return scores

    def _start(self, ids: Tensor, scores: Tensor) -> None:
        self._check(ids, scores)
        self._prompts, copies = ids.clone(), len(ids) // len(self._goals)
        self._rows = {
            row: Follower(self._guides, goals, prompt)
            for row, prompt in enumerate(ids.tolist())
            if (goals := self._goals[row // copies])
        }

    def _check(self, ids: Tensor, scores: Tensor) -> None:
        if scores.shape[-1] != self._guides.size:
            raise CtrlkitError(
                f"These dials are for a model of {self._guides.size:,} tokens, not {scores.shape[-1]:,}. "
                "Use the model that they were trained on."
            )
        if len(ids) % len(self._goals):
            raise CtrlkitError(
                f"There are {len(ids)} rows but {len(self._goals)} sets of targets. Match them."
            )
        # Beam search starts with copies of each prompt, and hands over log-probabilities.
        if len(ids) > 1 and torch.equal(ids[0], ids[1]) and abs(float(scores[0].logsumexp(-1))) < 1e-3:
            raise CtrlkitError(_ONE_PATH)
        # A later turn of a conversation also starts with the last prompt, but has ended its answer.
        start = self._prompts.shape[1]
        stops = torch.tensor(self._guides.stops)
        if (
            0 < start < ids.shape[1]
            and torch.equal(ids[:, :start], self._prompts)
            and not torch.isin(ids[:, start:], stops).any()
        ):
            raise CtrlkitError(_ONE_PATH)
