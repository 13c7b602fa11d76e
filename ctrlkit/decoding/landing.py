"""The chance that a count lands on its target: this sentence, or it and whole later ones, must end there.

Amounts are in the guide's units. *Slack* is how much may still be added, and the target is met where it lies
from 0 to the target's *width*.
"""

import math
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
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
        direction = goal.dial.direction
        near, far = (goal.lower - goal.margin, goal.upper + goal.margin)[::direction]
        value = goal.dial.trained[direction < 0] if value is None else value
        least, most = (near - value) * direction / self.unit, (far - value) * direction / self.unit
        if math.isinf(most):
            return most, most
        slack = math.floor(most + _ROUNDING)
        return slack, math.inf if math.isinf(least) else max(0, slack - math.ceil(least - _ROUNDING))

    def chances(self, outputs: Tensor, slacks: Ids, widths: Ids) -> Floats:
        """For each candidate, from its forecast and the slack that it leaves."""
        forecasts = (outputs.reshape(-1, len(self._grid)) @ self._grid).sigmoid_().view(-1, 2, self.places)
        forecasts[:, :, 1:] *= (1 - forecasts[:, :1, :-1]).cumprod_(2)
        # So each is the chance that the sentence gets this far and then ends, or could be made to.
        worths = np.einsum("ijk,ijk->i", forecasts.numpy(), self._ahead(slacks, widths))
        return np.minimum(worths, 1.0, dtype=float)

    def at_an_end(self, slacks: Ids, widths: Ids) -> tuple[Floats, Floats]:
        """Where a sentence has just ended: the worth of stopping, and what going on would add to that."""
        going_on, stopping = self._ahead(slacks, widths, 1)[:, :, 0].T.astype(float)
        return stopping, going_on

    def _ahead(self, slacks: Ids, widths: Ids, places: int | None = None) -> NDArray[np.float32]:
        """The worths of going on and of stopping, after each amount more: (candidates, 2, places)."""
        rows = np.minimum(np.maximum(slacks, -2 * self.places), 2 * self.places) + 2 * self.places
        usual, *others = set(widths.tolist())
        found = self._worth(usual)[rows, :, :places]
        for width in others:
            found[widths == width] = self._worth(width)[rows[widths == width], :, :places]
        return found

    def _worth_by_slack(self, width: int) -> NDArray[np.float32]:
        """What `_ahead` returns, for every slack within twice the grid's length of none."""
        slacks = np.arange(-2 * self.places, self.places + 1)
        missed = np.maximum(-slacks, slacks - width)
        stopping = np.where(missed > 0, _NEAR_MISS * np.exp(-_MISS_DECAY * (missed - 1) / self.places), 1.0)
        best, adding = stopping.copy(), self._sentences[1:] / self._sentences[1:].sum()
        for index in range(2 * self.places + width + 1, len(slacks)):
            best[index] = max(stopping[index], adding @ best[index - len(adding) : index][::-1])
        # Falling, so that a window on it follows one slack as more is added.
        falling = np.pad([best - stopping, stopping], ((0, 0), (self.places - 1, self.places)), "edge")[
            :, ::-1
        ]
        return sliding_window_view(falling.astype(np.float32), self.places, 1).swapaxes(0, 1)[::-1]
