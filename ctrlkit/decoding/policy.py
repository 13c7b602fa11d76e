"""Every rule about which token may come next. A policy is fed tokens and edits logits, on any engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctrlkit.core.dial import Goal
from ctrlkit.core.tracker import Prefix, Tracker
from ctrlkit.decoding.loops import loop_penalties
from ctrlkit.decoding.vocabulary import Vocabulary

SHORTLIST = 8
Shortlist = list[tuple[int, float]]
"""The best tokens at a position, each with its regret: how far its logit falls short of the first's."""


@dataclass(eq=False)
class Draft:
    """An answer so far. It holds all of a policy's state, so one policy can follow many."""

    tokens: list[int]
    prefixes: list[Prefix]
    """The answer before each token, then after the last."""

    @property
    def end(self) -> Prefix:
        return self.prefixes[-1]


class Policy:
    def __init__(
        self, vocabulary: Vocabulary, goals: Sequence[Goal], prompt: str, restrains: bool, hold_until: int
    ) -> None:
        """One that doesn't restrain only measures. From `hold_until` tokens on, the answer may always end."""
        self.vocabulary, self.goals = vocabulary, goals
        self.restrains, self._hold_until = restrains, hold_until
        self.tracker = Tracker(vocabulary.encoder, [g.dial.gauge for g in goals if g.dial.gauge], prompt)

    def feed(self, draft: Draft, token: int) -> None:
        draft.prefixes += self.tracker.extend(draft.end, [token])
        draft.tokens.append(token)

    def progress(self, prefix: Prefix) -> list[int]:
        return [goal.progress(value) for goal, value in zip(self.goals, prefix.values, strict=True)]

    def penalties(self, draft: Draft) -> dict[int, float]:
        """No loops, and no end while a count is short."""
        penalties = loop_penalties(draft.tokens, self.vocabulary)
        progress = self.progress(draft.end)
        # Once another count is past, more text would trade one miss for another.
        short = not draft.end.text or (-1 in progress and 1 not in progress)
        if short and len(draft.tokens) < self._hold_until:
            penalties |= dict.fromkeys(self.vocabulary.stops, math.inf)
        return penalties


def edit_logits(logits: Tensor, rows: Sequence[tuple[Policy, Draft]]) -> list[Shortlist]:
    """Applies each row's policy in place, to logits of shape (rows, vocabulary)."""
    # A tokenizer can have added tokens that its model has no logits for.
    size, device = logits.shape[-1], logits.device
    restrained = [(row, policy, draft) for row, (policy, draft) in enumerate(rows) if policy.restrains]
    if restrained:
        unprintable = [i for i in rows[0][0].vocabulary.encoder.unprintable_ids if i < size]
        logits[[[row] for row, _, _ in restrained], unprintable] = -torch.inf
    edits = [(row, *edit) for row, p, draft in restrained for edit in p.penalties(draft).items()]
    if edits := [edit for edit in edits if edit[1] < size]:
        places, tokens, penalties = (torch.tensor(each, device=device) for each in zip(*edits, strict=True))
        logits[places, tokens] -= penalties
    values, indices = (each.tolist() for each in logits.topk(min(SHORTLIST, size)))
    return [
        [(token, best[0] - value) for token, value in zip(ids, best, strict=True)]
        for ids, best in zip(indices, values, strict=True)
    ]
