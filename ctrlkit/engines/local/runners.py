"""Runners hold the cache of the rows being decoded, and run the network over them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ctrlkit.engines.local.lean import LeanNetwork
from ctrlkit.engines.local.lookups import PAGE, LookedUp
from ctrlkit.model.attention import Memory, Packed, Stepped
from ctrlkit.model.conditioning import Signal, Tokens
from ctrlkit.model.network import Network


class Runner(Protocol):
    """A *memory* is what a runner needs in order to go on from some tokens. It is never changed."""

    def remember(self, sequences: Sequence[Tokens]) -> list[Any]: ...

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor: ...

    def add(self, memory: Any, length: int) -> None:
        """Append a row that has seen the memory's first `length` tokens."""

    def remove(self, row: int, remember: bool) -> Any:
        """Drop a row. The last row takes its place."""

    def clear(self) -> None: ...

    def step(self, tokens: Sequence[int], signal: Signal) -> Tensor:
        """Feed each row one token. Returns logits of shape (rows, vocabulary)."""


class PlainRunner:
    """One row at a time, on the model's own cache. It suits any model, and is the reference for the other."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._rows: list[tuple[Tokens, Any]] = []

    def remember(self, sequences: Sequence[Tokens]) -> list[Tokens]:
        return list(sequences)

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        return torch.cat([self._run(sequence, None).logits[:, -1] for sequence in sequences])

    def add(self, memory: Tokens, length: int) -> None:
        self._rows.append((memory[:length], None))

    def remove(self, row: int, remember: bool) -> Tokens:
        seen = self._rows[row][0]
        self._rows[row] = self._rows[-1]
        self._rows.pop()
        return seen

    def clear(self) -> None:
        self._rows = []

    def step(self, tokens: Sequence[int], signal: Signal) -> Tensor:
        logits = []
        for row, (seen, cache) in enumerate(self._rows):
            seen = seen.followed_by(tokens[row], signal[row])
            output = self._run(seen, cache)
            # A model with no cache of the usual kind reads the whole row again.
            self._rows[row] = seen, getattr(output, "cache", None)
            logits.append(output.logits[:, -1])
        return torch.cat(logits)

    def _run(self, tokens: Tokens, cache: Any) -> Any:
        """A cache has seen all the tokens but the last."""
        new, device = slice(0 if cache is None else -1, None), self._network.device
        inputs = (
            torch.tensor([tokens.ids[new]]),
            torch.from_numpy(tokens.signal[new])[None],
            torch.tensor([-1]),
        )
        positions = torch.arange(len(tokens.ids), device=device)[None, new]
        return self._network(
            *(each.to(device) for each in inputs), position_ids=positions, cache=cache, use_cache=True
        )


class _Segment(NamedTuple):
    """The cache from `start` on. What came before is shared, so a candidate costs only its own tokens."""

    layers: Memory
    start: int = 0
    earlier: "_Segment | None" = None


class BatchRunner:
    """Rows of any lengths in one preallocated cache, with no padding tokens and no copying between steps."""

    def __init__(self, network: Network | LeanNetwork) -> None:
        self._network = network
        self._device = network.device
        self._looks_up = self._device.type == "cpu"
        self._lengths: list[int] = []
        self._origins: list[tuple[int, _Segment]] = []
        self._cache: Memory = {}
        self._shape = (0, 0)

    def remember(self, sequences: Sequence[Tokens]) -> list[_Segment]:
        memories: list[Memory] = [{} for _ in sequences]
        self._network.read(*self._pack(sequences, memories))
        return [_Segment(memory) for memory in memories]

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        ids, signal, positions, layout = self._pack(sequences, None)
        ends = torch.tensor(layout.lengths, device=self._device).cumsum(0) + layout.shared - 1
        return self._network.logits(ids, signal, positions, layout, ends)[0]

    def add(self, memory: _Segment, length: int) -> None:
        row = len(self._lengths)
        self._reserve(row + 1, max([length, *self._lengths]) + 1, memory.layers)
        segment: _Segment | None = memory
        end = length
        while segment:
            if segment.start < end:
                for layer, pair in segment.layers.items():
                    for cached, remembered in zip(self._cache[layer], pair, strict=True):
                        cached[row, :, segment.start : end] = remembered[:, : end - segment.start]
                end = segment.start
            segment = segment.earlier
        self._lengths.append(length)
        self._origins.append((length, memory))

    def remove(self, row: int, remember: bool) -> _Segment:
        length, last = self._lengths[row], len(self._lengths) - 1
        segment = _Segment({}, *self._origins[row])
        for layer, (keys, values) in self._cache.items():
            if remember:
                own = row, slice(None), slice(segment.start, length)
                segment.layers[layer] = keys[own].clone(), values[own].clone()
            if row != last:
                for cached in (keys, values):
                    cached[row, :, : self._lengths[last]] = cached[last, :, : self._lengths[last]]
        self._lengths[row], self._origins[row] = self._lengths[last], self._origins[last]
        del self._lengths[last], self._origins[last]
        return segment

    def clear(self) -> None:
        self._lengths, self._origins, self._cache, self._shape = [], [], {}, (0, 0)

    def step(self, tokens: Sequence[int], signal: Signal) -> Tensor:
        rows, longest = len(self._lengths), max(self._lengths) + 1
        self._reserve(rows, longest, self._cache)
        positions = torch.tensor(self._lengths, device=self._device)
        logits = self._network.logits(
            torch.tensor(tokens, device=self._device)[:, None],
            torch.from_numpy(signal).to(self._device)[:, None],
            positions[:, None],
            (LookedUp if self._looks_up else Stepped)(self._cache, positions, longest),
        )[:, 0]
        self._lengths = [length + 1 for length in self._lengths]
        return logits

    def _pack(
        self, sequences: Sequence[Tokens], memories: list[Memory] | None
    ) -> tuple[Tensor, Tensor, Tensor, Packed]:
        layout = Packed.of([each.ids for each in sequences], min(each.silent for each in sequences))
        layout.memories = memories
        ids = layout.pack([torch.tensor(each.ids) for each in sequences])
        signal = layout.pack([torch.from_numpy(each.signal) for each in sequences])
        return ids.to(self._device), signal.to(self._device), layout.positions().to(self._device), layout

    def _reserve(self, rows: int, length: int, like: Memory) -> None:
        if rows <= self._shape[0] and length <= self._shape[1]:
            return
        # Sized by present need alone, so one long prompt doesn't leave every later row that wide.
        self._shape = 1 << (rows - 1).bit_length(), (length * 5 // 4 // PAGE + 2) * PAGE
        used_rows, used = len(self._lengths), max(self._lengths, default=0)
        for layer, pair in list(like.items()):
            keys, values = (
                _zeros(t, (self._shape[0], t.shape[-3], self._shape[1], t.shape[-1])) for t in pair
            )
            if self._looks_up:
                keys = keys.view(keys.mT.shape).mT
            if used_rows:
                for new, old in zip((keys, values), self._cache[layer], strict=True):
                    new[:used_rows, :, :used] = old[:used_rows, :, :used]
            self._cache[layer] = keys, values


def _zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not like.is_cpu:
        return like.new_zeros(shape)
    # NumPy asks the system for zeroed pages, so the part of a cache that is never reached costs nothing.
    return torch.from_numpy(np.zeros(shape, dtype=f"i{like.element_size()}")).view(like.dtype)
