"""How feedback vectors learn, and how they are finished for use.

They learn far faster than the adapter, so whatever they are allowed to pick up, they will: the data's prose
style and its noise as well as the control. This file keeps those apart. What it saves is still one plain
vector for each knot and site.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctrlkit.core.dial import Dial
from ctrlkit.model.conditioning import GAP, LEVEL
from ctrlkit.model.controls import Interpolation

_SMOOTHING = 1.5
"""In knots. Neighbours share their updates, so rare gaps learn from common ones."""
_INPUT_GAIN = 10
_HORIZON = 10
"""In tokens. Further from its target than this, a count says little about the next word."""
_LAST_WORDS = 6.5
_GUIDANCE = 1.8
_GUIDANCE_AT_TARGET = 1.4


class FeedbackShape(nn.Module):
    """A parametrisation of the feedback vectors, of shape (knots, sites, width)."""

    mixing: Tensor
    scales: Tensor

    def __init__(
        self, knots: Interpolation, dials: Sequence[Dial], sizes: Tensor, longest_answer: int
    ) -> None:
        """`sizes` holds each site's typical activation, so that one learning rate suits them all."""
        super().__init__()
        self._row, self._dial = knots.source // len(dials), knots.source % len(dials)
        self._counts_down = (self._row == GAP) & torch.tensor([bool(d.direction) for d in dials])[self._dial]
        pace = torch.tensor(
            [longest_answer * d.span / ((d.trained[1] - d.trained[0]) or d.span) for d in dials]
        )
        self._tokens_left = knots.knots[0] * pace[self._dial]
        self._places = knots.knots[0]
        self._at_zero = self._places == 0

        index = torch.arange(len(knots.source))
        near = torch.exp(-0.5 * ((index[:, None] - index) / _SMOOTHING) ** 2) * (
            knots.source[:, None] == knots.source
        )
        reach = torch.where(self._counts_down, (_HORIZON / self._tokens_left).clamp(max=1), 1.0)
        self.register_buffer(
            "mixing", reach[:, None] * (torch.eye(len(index)) + near / near.sum(1, keepdim=True))
        )
        self.register_buffer("scales", torch.cat([sizes[:1] * _INPUT_GAIN, sizes[1:]])[:, None])

    def forward(self, free: Tensor) -> Tensor:
        return torch.tensordot(self.mixing.float(), free.float(), dims=1) * self.scales.float()

    def finish(self, vectors: Tensor, data_style: float) -> Tensor:
        """Keeps `data_style` of the part that is the same at every target, and strengthens the control.

        Greedy decoding takes the likeliest word, so a nudge that is right on average often changes nothing.
        """
        vectors = vectors.clone()
        for dial in self._dial.unique():
            level, gap = ((self._dial == dial) & (self._row == row) for row in (LEVEL, GAP))
            if self._counts_down[gap].any():
                vectors[level] *= data_style
                vectors[gap & self._at_zero] *= _GUIDANCE_AT_TARGET
                vectors[gap & ~self._at_zero & (self._tokens_left < _LAST_WORDS)] *= _GUIDANCE
                continue
            position, error = self._places[level] - 0.5, self._places[gap]
            trends = (
                [position, position**2],
                [(4 * error).tanh(), (16 * error).tanh(), (10 * error).tanh().abs()],
            )
            for line, curves in zip((level, gap), trends, strict=True):
                vectors[line] = _trend(vectors[line], curves) + vectors[line].mean(0) * data_style
        return vectors


def _trend(vectors: Tensor, curves: Sequence[Tensor]) -> Tensor:
    """The part of `vectors` that follows these curves from knot to knot. The rest is mostly noise."""
    basis = torch.stack(list(curves), dim=1)
    basis = basis - basis.mean(0)
    return torch.tensordot(basis @ basis.pinverse(), vectors, dims=1)
