"""The chance that a count lands on its target: this sentence, or it and whole later ones, must end there.

Amounts are in the guide's units. *Slack* is how much may still be added, and the target is met where it lies
from 0 to the target's *width*.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ctrlkit.core.dial import Goal
from ctrlkit.decoding.candidates import Floats, Ids
from ctrlkit.model.guide import Guide

_NEAR_MISS = 0.003
"""The worth of an ending just beside the target, where one on it is worth 1."""
_MISS_DECAY = 12
"""That worth falls by e this many times over the length of the forecast's grid."""
_HORIZON = 0.6
_ROUNDING = 1e-6


class Landing:
    def __init__(self, guide: Guide) -> None:
        self.unit = guide.calibration.unit
        self._grid = guide.tensors["grid"]  # (knots, places): each place as a blend of the two nearest knots
        self._sentences = (
            guide.tensors["sentences"].double().numpy()
        )  # how often a whole one adds each amount
        self.places = self._grid.shape[1]
        self.horizon = math.ceil(_HORIZON * self.places)
        """With more slack than this, every token is as good as any other."""
        self._worth = cache(self._worth_by_slack)

    def slack(self, goal: Goal, value: float | None) -> tuple[float, float]:
        """The slack at this value, and the target's width."""
        margin = goal.dial.tolerance(goal.lower) if goal.lower == goal.upper else 0.0
        near, far = (goal.lower - margin, goal.upper + margin)[:: goal.dial.direction]
        value = goal.dial.trained[goal.dial.direction < 0] if value is None else value
        least, most = ((end - value) * goal.dial.direction / self.unit for end in (near, far))
        if math.isinf(most):
            return most, most
        slack = math.floor(most + _ROUNDING)
        return slack, math.inf if math.isinf(least) else max(0, slack - math.ceil(least - _ROUNDING))

    def chances(self, outputs: Tensor, slacks: Ids, widths: Ids) -> Floats:
        """For each candidate, from its forecast and the slack that it leaves."""
        ends, could_end = (outputs.unflatten(1, (2, -1)) @ self._grid).sigmoid().unbind(1)
        reached = torch.nn.functional.pad((1 - ends[:, :-1]).cumprod(1), (1, 0), value=1.0)
        stopping, going_on = self._look_up(slacks, widths, np.arange(self.places))
        worth = reached.numpy() * (could_end.numpy() * stopping + ends.numpy() * going_on)
        return np.minimum(worth.sum(1), 1.0)

    def at_an_end(self, slacks: Ids, widths: Ids) -> tuple[Floats, Floats]:
        """Where a sentence has just ended: the worth of stopping, and what going on would add to that."""
        stopping, going_on = self._look_up(slacks, widths, np.zeros(1, np.int64))
        return stopping[:, 0], going_on[:, 0]

    def _look_up(self, slacks: Ids, widths: Ids, added: Ids) -> Floats:
        kinds, which = np.unique(widths, return_inverse=True)
        tables = np.stack([self._worth(int(width)) for width in kinds], axis=1)
        left = np.clip(slacks[:, None] - added, -2 * self.places, self.places) + 2 * self.places
        return tables[:, which[:, None], left]

    def _worth_by_slack(self, width: int) -> Floats:
        slacks = np.arange(-2 * self.places, self.places + 1)
        missed = np.maximum(-slacks, slacks - width)
        stopping = np.where(missed > 0, _NEAR_MISS * np.exp(-_MISS_DECAY * (missed - 1) / self.places), 1.0)
        best, adding = stopping.copy(), self._sentences[1:] / self._sentences[1:].sum()
        for index in range(2 * self.places + width + 1, len(slacks)):
            best[index] = max(stopping[index], adding @ best[index - len(adding) : index][::-1])
        return np.stack([stopping, best - stopping])
