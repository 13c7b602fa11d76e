"""Control embeddings: vectors interpolated between learned ones.

The paper's equation is the case of two knots, at the lower and upper bound:

    alpha = (upper - c) / (upper - lower)
    e_c = alpha * e_lower + (1 - alpha) * e_upper

Feedback uses the same interpolation over more knots.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ctrlkit.core.dial import Dial
from ctrlkit.model.conditioning import GAP, LEVEL, SLOT, SLOT_METHODS

RULER_BUCKETS = 10
_COUNT_KNOTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14)
_SIGNED_KNOTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_LEVEL_KNOTS = (0, 0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1)


def gap_knots(dial: Dial) -> list[float]:
    """Knots as shares of the bounds, close together near zero, where the model has to be precise."""
    if not dial.direction:
        return [*(-knot for knot in reversed(_SIGNED_KNOTS)), 0.0, *_SIGNED_KNOTS]
    unit = dial.step / dial.span if dial.step else 1 / 200
    knots = [count * unit for count in _COUNT_KNOTS if count * unit < 1]
    while knots[-1] < 1:
        knots.append(max(knots[-1] * 1.3, knots[-1] + unit))
    return knots


class Interpolation(nn.Module):
    """Weights over knots, two at most for each value and none for NaN. Always computed in fp32."""

    source: Tensor
    knots: Tensor

    def __init__(self, source: Tensor, knots: Tensor) -> None:
        super().__init__()
        self.register_buffer("source", source)  # (knots,): the entry of the flattened signal that each reads
        self.register_buffer("knots", knots)  # (3, knots): the place, 1/left and 1/right width

    @classmethod
    def over(cls, lines: Sequence[tuple[int, Sequence[float]]]) -> Interpolation:
        """One line of knots for each `(source, places)`. A value past a line's end counts as that end."""
        sources, knots = [], []
        for source, places in lines:
            for i, place in enumerate(places):
                left = 1 / (place - places[i - 1]) if i else 0.0
                right = 1 / (places[i + 1] - place) if i + 1 < len(places) else 0.0
                sources.append(source)
                knots.append((place, left, right))
        return cls(torch.tensor(sources, dtype=torch.long), torch.tensor(knots).reshape(-1, 3).T.contiguous())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Interpolation:
        """Follows the model to its device, but not into 16 bits, which would move the knots."""
        self.source = fn(self.source)
        self.knots = self.knots.to(self.source.device)
        return self

    def forward(self, signal: Tensor) -> Tensor:  # (..., 3, dials) -> (..., knots)
        place, left, right = self.knots.unbind()
        offset = signal.flatten(-2).index_select(-1, self.source).float() - place
        return (1 - torch.maximum(-offset * left, offset * right)).clamp_min(0).nan_to_num(0.0)


class Controls(nn.Module):
    """Every dial's vectors. Dials share nothing, so each is independent of the others."""

    def __init__(self, tensors: Mapping[str, Tensor], nearest: bool) -> None:
        super().__init__()
        self.nearest = nearest
        self.slot_weights = Interpolation(tensors["slot_source"], tensors["slot_knots"])
        self.feedback_weights = Interpolation(tensors["feedback_source"], tensors["feedback_knots"])
        self.slot_vectors = nn.Parameter(tensors["slot_vectors"])  # (knots, width)
        self.feedback_vectors = nn.Parameter(tensors["feedback_vectors"])  # (knots, sites, width)
        self.sites: list[int] = tensors["sites"].tolist()

    @classmethod
    def create(cls, method: str, dials: Sequence[Dial], sites: Sequence[int], typical: Tensor) -> Controls:
        """New controls. `typical` is a sample of token embeddings, which sets the slots' place and scale."""
        count, width = len(dials), typical.shape[-1]
        places = (
            [(i + 0.5) / RULER_BUCKETS for i in range(RULER_BUCKETS)] if method == "ruler" else [0.0, 1.0]
        )
        slots = Interpolation.over(
            [(SLOT * count + i, places) for i in range(count) if method in SLOT_METHODS]
        )
        lines: list[tuple[int, Sequence[float]]] = []
        for i, dial in enumerate(dials if method == "feedback" else ()):
            lines += [(LEVEL * count + i, _LEVEL_KNOTS), (GAP * count + i, gap_knots(dial))]
        feedback = Interpolation.over(lines)
        sites = sites if lines else []
        typical = typical.float().cpu()
        tensors = {
            "slot_source": slots.source,
            "slot_knots": slots.knots,
            "slot_vectors": typical.mean(0) + typical.std(0) * torch.randn(len(slots.source), width),
            "feedback_source": feedback.source,
            "feedback_knots": feedback.knots,
            "feedback_vectors": torch.zeros(len(feedback.source), len(sites), width),
            "sites": torch.tensor(sites, dtype=torch.long),
        }
        return cls(tensors, nearest=method == "ruler")

    def tensors(self) -> dict[str, Tensor]:
        """What `controls.safetensors` holds."""
        tensors = {
            "slot_source": self.slot_weights.source,
            "slot_knots": self.slot_weights.knots,
            "slot_vectors": self.slot_vectors.float(),
            "feedback_source": self.feedback_weights.source,
            "feedback_knots": self.feedback_weights.knots,
            "feedback_vectors": self.feedback_vectors.float(),
            "sites": torch.tensor(self.sites, dtype=torch.long),
        }
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def forward(self, signal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which tokens are slots (..., 1), their vectors (..., width), and feedback (..., sites, width)."""
        with torch.autocast(signal.device.type, enabled=False):
            weights = self.slot_weights(signal)
            is_slot = weights.sum(-1, keepdim=True) > 0
            if self.nearest:
                weights = nn.functional.one_hot(weights.argmax(-1), weights.shape[-1]).float()
            feedback = torch.tensordot(self.feedback_weights(signal), self.feedback_vectors.float(), dims=1)
            return is_slot, weights @ self.slot_vectors.float(), feedback
