"""Decoding for LongRoPE, which turns every position another way once a sequence passes a set length.

transformers decides that for a whole batch, by its longest row. So short and long rows run as two batches,
and a row that grows past the limit is read again as a long one, as `generate` reads it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrlkit.engines.local.runners import Runner
from ctrlkit.model.conditioning import Signal, Tokens


def long_rope_limit(lm: Any) -> int | None:
    """The most tokens in a short sequence. None for a model that makes no such difference."""
    rope = getattr(lm.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


@dataclass(eq=False)
class _Row:
    seen: Tokens
    memory: Any
    """The short runner's memory of at least `seen`, if there is one."""
    batch: _Batch | None = None


class _Batch:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.rows: list[_Row] = []

    def drop(self, row: _Row, remember: bool) -> Any:
        index = self.rows.index(row)
        self.rows[index] = self.rows[-1]
        self.rows.pop()
        return self.runner.remove(index, remember)


class LongRopeRunner:
    def __init__(self, new_runner: Callable[[], Runner], limit: int) -> None:
        self._short, self._long, self._limit = _Batch(new_runner()), _Batch(new_runner()), limit
        self._rows: list[_Row] = []

    def remember(self, sequences: Sequence[Tokens]) -> list[tuple[Tokens, Any]]:
        short = [each for each in sequences if len(each.ids) < self._limit]
        memories = iter(self._short.runner.remember(short) if short else ())
        return [(each, next(memories) if len(each.ids) < self._limit else None) for each in sequences]

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        if all(len(each.ids) <= self._limit for each in sequences):
            return self._short.runner.next_logits(sequences)
        return torch.cat([self._long.runner.next_logits([each]) for each in sequences])

    def add(self, memory: tuple[Tokens, Any], length: int) -> None:
        self._rows.append(_Row(memory[0][:length], memory[1]))

    def remove(self, row: int, remember: bool) -> tuple[Tokens, Any]:
        gone = self._rows[row]
        self._rows[row] = self._rows[-1]
        self._rows.pop()
        memory = gone.batch.drop(gone, remember and gone.batch is self._short) if gone.batch else gone.memory
        return gone.seen, None if gone.batch is self._long else memory

    def clear(self) -> None:
        self._rows = []
        for batch in (self._short, self._long):
            batch.rows = []
            batch.runner.clear()

    def step(self, tokens: Sequence[int], signal: Signal) -> Tensor:
        for index, row in enumerate(self._rows):
            row.seen = row.seen.followed_by(tokens[index], signal[index])
            self._place(row)
        logits: dict[_Row, Tensor] = {}
        for batch in (self._short, self._long):
            if batch.rows:
                newest = [row.seen.ids[-1] for row in batch.rows]
                found = batch.runner.step(newest, np.stack([row.seen.signal[-1] for row in batch.rows]))
                logits.update(zip(batch.rows, found, strict=True))
        return torch.stack([logits[row] for row in self._rows])

    def _place(self, row: _Row) -> None:
        batch = self._long if len(row.seen.ids) > self._limit else self._short
        if row.batch is batch:
            return
        if row.batch:
            row.batch.drop(row, remember=False)
        if batch is self._long or row.memory is None:
            # With its newest token, which may be the one that makes it long.
            (row.memory,) = batch.runner.remember([row.seen])
        batch.runner.add(row.memory, len(row.seen.ids) - 1)
        batch.rows.append(row)
        row.batch, row.memory = batch, None
