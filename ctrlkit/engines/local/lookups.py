"""A step's attention on a CPU, as two weighted sums of rows that are looked up in the cache.

torch's attention makes a tiny matrix product for each head of each row, and pads each row to the longest.
`embedding_bag` makes all the sums in one call, and reads only the part of the cache that a row can see.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ctrlkit.model.attention import Scoring, Stepped, additive

PAGE = 64
"""Scores are made for this many tokens at a time. The cache's capacity is a multiple of it."""


class _Plan:
    """Where each head looks. Layers of the same shape share it."""

    def __init__(self, visible: Tensor, heads: int, keys: Tensor) -> None:  # visible: (rows, pages * PAGE)
        _, groups, capacity, width = keys.shape
        visible = visible.repeat_interleave(heads, 0)
        self.mask = additive(visible, keys.dtype)

        # A page's scores are the sum of its `width` rows of keys, weighted by the query.
        pages = visible.unflatten(1, (-1, PAGE)).any(-1)
        self.queries, page = pages.nonzero(as_tuple=True)
        first = self.queries // (heads // groups) * width * (capacity // PAGE) + page
        self.key_rows = (
            first[:, None] + torch.arange(width, device=keys.device) * (capacity // PAGE)
        ).flatten()
        self.key_bounds = _bounds(pages.flatten() * width)

        # A head's output is the sum of its values, weighted by their shares of attention.
        head, token = visible.nonzero(as_tuple=True)
        self.shares = head * visible.shape[1] + token
        self.value_rows = head // (heads // groups) * capacity + token
        self.value_bounds = _bounds(visible.sum(1))


def _bounds(sizes: Tensor) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])


def _sums(table: Tensor, rows: Tensor, bounds: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, bounds, per_sample_weights=weights, include_last_offset=True)[0]


@dataclass
class LookedUp(Stepped):
    """The cache's keys must be a transposed view, with each head's tokens side by side in memory."""

    _plans: dict[tuple[Any, ...], _Plan] = field(default_factory=dict)

    def _read(
        self, query: Tensor, keys: Tensor, values: Tensor, window: int | None, settings: Scoring
    ) -> Tensor:
        rows, heads, _, width = query.shape
        kind = window, heads, keys.shape, keys.device
        if kind not in self._plans:
            visible = self._visible(window, -(-self.longest // PAGE) * PAGE).to(keys.device)
            self._plans[kind] = _Plan(visible, heads, keys)
        plan = self._plans[kind]
        queries = query.reshape(-1, width).index_select(0, plan.queries).view(-1)
        scores = _sums(keys.mT.view(-1, PAGE), plan.key_rows, plan.key_bounds, queries)
        scores = plan.mask.add(scores.view_as(plan.mask), alpha=settings["scale"] or width**-0.5)
        shares = scores.softmax(-1).view(-1).index_select(0, plan.shares)
        return _sums(values.flatten(0, 2), plan.value_rows, plan.value_bounds, shares).view(
            rows, 1, heads, -1
        )
