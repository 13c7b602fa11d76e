"""Guides inside transformers' own `generate` and `pipeline`, as a logits processor."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ctrlkit.core.dial import Goal
from ctrlkit.decoding.caps import fitting_tokens
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.decoding.policy import Draft, Policy
from ctrlkit.decoding.steering import Steerer
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.errors import CtrlkitError

_ONE_PATH = (
    "ctrlkit's logits processor follows one answer a row, so it can't serve beam search or assisted "
    "decoding. Use num_beams=1, with no assistant, or ctrlkit's own search."
)


class GuideProcessor(LogitsProcessor):
    """It serves one call of `generate` after another, but not two at once."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        steerers: Mapping[str, Steerer],
        goals: Sequence[Sequence[Goal]],
        size: int,
    ) -> None:
        """`goals` holds those of each prompt, or one set for all. `size` is the vocabulary's."""
        self._vocabulary, self._steerers, self._goals, self._size = vocabulary, steerers, goals, size
        self._seen = self._prompts = torch.empty(0, 0, dtype=torch.long)
        self._rows: dict[int, tuple[Policy, Draft]] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids = input_ids.cpu()
        if self._seen.numel() and torch.equal(ids[:, :-1], self._seen):
            self._feed(ids[:, -1].tolist())
        else:
            self._start(ids, scores)
        self._seen = ids.clone()
        if not self._rows:
            return scores
        edited = scores[list(self._rows)].float()
        shortlists = edit_logits(edited, list(self._rows.values()))
        for logits, (policy, draft), shortlist in zip(edited, self._rows.values(), shortlists, strict=True):
            if isinstance(shortlist, CtrlkitError):
                raise shortlist
            # What `generate` has written can't be taken back, so a cap is kept a token at a time.
            if (allowed := fitting_tokens(policy, draft, shortlist)) is not None:
                logits.fill_(-torch.inf)
                logits[list(allowed)] = -logits.new_tensor(list(allowed.values()))
        return scores.index_copy(0, torch.tensor(list(self._rows), device=scores.device), edited.to(scores))

    def _feed(self, tokens: list[int]) -> None:
        for row, (policy, draft) in list(self._rows.items()):
            if tokens[row] in self._vocabulary.stops:
                del self._rows[row]
            else:
                policy.feed(draft, tokens[row])

    def _start(self, ids: Tensor, scores: Tensor) -> None:
        self._check(ids, scores)
        self._prompts, self._rows, copies = ids.clone(), {}, len(ids) // len(self._goals)
        for row, prompt in enumerate(ids.tolist()):
            if goals := self._goals[row // copies]:
                text = self._vocabulary.encoder.decode(prompt)
                policy = Policy(self._vocabulary, self._steerers, goals, text, "single-pass")
                self._rows[row] = policy, policy.start()

    def _check(self, ids: Tensor, scores: Tensor) -> None:
        if scores.shape[-1] != self._size:
            raise CtrlkitError(
                f"These dials are for a model of {self._size:,} tokens, not {scores.shape[-1]:,}. "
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
        stops = torch.tensor(list(self._vocabulary.stops))
        if (
            0 < start < ids.shape[1]
            and torch.equal(ids[:, :start], self._prompts)
            and not torch.isin(ids[:, start:], stops).any()
        ):
            raise CtrlkitError(_ONE_PATH)
