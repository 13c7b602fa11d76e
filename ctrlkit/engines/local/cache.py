"""The keys and values of the rows being decoded, and of those that may be taken up again."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrlkit.engines.local.lookups import PAGE
from ctrlkit.model.attention import Memory

_STACKED = 8
"""Layers that share a tensor. One copy moves a row for them all, and growing needs room for only them."""

Stacks = dict[int, tuple[Tensor, Tensor]]
"""Keys and values for runs of like layers, by the first of each run: (layers, ..., tokens, heads, width)."""


class Segment(NamedTuple):
    """The cache from `start` on. What came before is shared, so a candidate costs only its own tokens."""

    layers: Stacks
    start: int = 0
    earlier: Segment | None = None


def segments(memory: Memory, shared: int, lengths: Sequence[int]) -> list[Segment]:
    """One for each of the sequences that were packed together. It empties `memory`."""
    kinds = {
        layer: (layer // _STACKED, layer - index, *((each.shape, each.device) for each in memory[layer]))
        for index, layer in enumerate(sorted(memory))
    }
    parts: list[Stacks] = [{} for _ in range(len(lengths) + 1)]
    for layers in [list(run) for _, run in groupby(kinds, kinds.get)]:
        stacks = (torch.stack(each).transpose(1, 2) for each in zip(*map(memory.pop, layers), strict=True))
        for part, *pair in zip(parts, *(each.split([shared, *lengths], 1) for each in stacks), strict=True):
            # Copies, so that one long request doesn't keep the prompts of all its neighbours.
            part[layers[0]] = pair[0].clone(), pair[1].clone()
    beginning = Segment(parts[0]) if shared else None
    return [Segment(part, shared, beginning) for part in parts[1:]]


class Cache:
    def __init__(self, transposed: bool) -> None:
        """`transposed` lays each head's keys out for `LookedUp`."""
        self._transposed = transposed
        self.clear()

    def clear(self) -> None:
        self.lengths: list[int] = []
        self.layers: Memory = {}  # each (rows, heads, capacity, width)
        self.capacity = self._rows = 0
        self._origins: list[tuple[int, Segment]] = []
        self._stacks: Stacks = {}

    def add(self, memory: Segment, length: int) -> None:
        row = len(self.lengths)
        self._reserve(row + 1, max([length, *self.lengths]) + 1, memory.layers)
        segment: Segment | None = memory
        end = length
        while segment:
            if segment.start < end:
                for first, pair in segment.layers.items():
                    for cached, remembered in zip(self._stacks[first], pair, strict=True):
                        cached[:, row, segment.start : end] = remembered[:, : end - segment.start]
                end = segment.start
            segment = segment.earlier
        self.lengths.append(length)
        self._origins.append((length, memory))

    def remove(self, row: int, remember: bool) -> Segment:
        length, last = self.lengths[row], len(self.lengths) - 1
        segment = Segment({}, *self._origins[row])
        for first, (keys, values) in self._stacks.items():
            if remember:
                own = slice(None), row, slice(segment.start, length)
                segment.layers[first] = keys[own].clone(), values[own].clone()
            if row != last:
                for cached in (keys, values):
                    cached[:, row, : self.lengths[last]] = cached[:, last, : self.lengths[last]]
        self.lengths[row], self._origins[row] = self.lengths[last], self._origins[last]
        del self.lengths[last], self._origins[last]
        return segment

    def advance(self) -> list[int]:
        """Makes room for one more token in each row, and returns their positions."""
        positions = self.lengths
        self._reserve(len(positions), max(positions) + 1, self._stacks)
        self.lengths = [length + 1 for length in positions]
        return positions

    def _reserve(self, rows: int, length: int, like: Stacks) -> None:
        if rows <= self._rows and length <= self.capacity:
            return
        # Sized by present need alone, so one long prompt doesn't leave every later row that wide.
        self._rows, self.capacity = power_of_two(rows), (length * 5 // 4 // PAGE + 2) * PAGE
        used_rows, used = len(self.lengths), max(self.lengths, default=0)
        for first in list(like):
            keys, values = (
                _zeros(each, (len(each), self._rows, each.shape[-2], self.capacity, each.shape[-1]))
                for each in like[first]
            )
            if self._transposed:
                keys = keys.view(keys.mT.shape).mT
            stacks = keys.transpose(2, 3), values.transpose(2, 3)
            if used_rows:
                for new, old in zip(stacks, self._stacks[first], strict=True):
                    new[:, :used_rows, :used] = old[:, :used_rows, :used]
            self._stacks[first] = stacks
            self.layers.update(enumerate(zip(keys, values, strict=True), first))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not like.is_cpu:
        return like.new_zeros(shape)
    # NumPy asks the system for zeroed pages, so the part of a cache that is never reached costs nothing.
    return torch.from_numpy(np.zeros(shape, dtype=f"i{like.element_size()}")).view(like.dtype)
