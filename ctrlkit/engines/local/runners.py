"""Runners hold the cache of the rows being decoded, and run the network over them."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ctrlkit.engines.local.cache import Cache, Segment, segments
from ctrlkit.engines.local.lean import LeanNetwork
from ctrlkit.engines.local.lookups import LookedUp
from ctrlkit.model.attention import Packed, Stepped
from ctrlkit.model.conditioning import Signal, Tokens
from ctrlkit.model.network import Network
from ctrlkit.model.transfer import send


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


class BatchRunner:
    """Rows of any lengths in one preallocated cache, with no padding tokens and no copying between steps."""

    def __init__(self, network: Network | LeanNetwork) -> None:
        self._network, self._device = network, network.device
        self._layout = LookedUp if self._device.type == "cpu" else Stepped
        self._cache = Cache(transposed=self._layout is LookedUp)

    @property
    def _lengths(self) -> list[int]:
        return self._cache.lengths

    def remember(self, sequences: Sequence[Tokens]) -> list[Segment]:
        ids, signal, positions, layout = self._pack(sequences)
        layout.memory = {}
        self._network.read(ids, signal, positions, layout)
        return segments(layout.memory, layout.shared, layout.lengths)

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        ids, signal, positions, layout = self._pack(sequences)
        ends = send(torch.tensor(layout.lengths).cumsum(0) + layout.shared - 1, self._device)
        return self._network.logits(ids, signal, positions, layout, ends)[0]

    def add(self, memory: Segment, length: int) -> None:
        self._cache.add(memory, length)

    def remove(self, row: int, remember: bool) -> Segment:
        return self._cache.remove(row, remember)

    def clear(self) -> None:
        self._cache.clear()

    def step(self, tokens: Sequence[int], signal: Signal) -> Tensor:
        positions = self._cache.advance()
        ids, places = send([tokens, positions], self._device)
        return self._step(ids, send(signal, self._device), places, max(positions) + 1)

    def _step(self, tokens: Tensor, signal: Tensor, positions: Tensor, longest: int) -> Tensor:
        layout = self._layout(self._cache.layers, positions, longest)
        return self._network.logits(tokens[:, None], signal[:, None], positions[:, None], layout)[:, 0]

    def _pack(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Tensor, Tensor, Packed]:
        layout = Packed.of([each.ids for each in sequences], min(each.silent for each in sequences))
        ids = layout.pack([torch.tensor(each.ids) for each in sequences])
        signal = layout.pack([torch.from_numpy(each.signal) for each in sequences])
        device = self._device
        return send(ids, device), send(signal, device), send(layout.positions(), device), layout
