"""A `Runner` on llama.cpp.

A memory is only its tokens. The cache keeps recent sequences while it has room, and a row starts from the one
that shares most with it. So losing a sequence, or the whole cache, costs time and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrlkit.engines.llama_cpp.native import MAX_SEQUENCES, Context, Entry, Model
from ctrlkit.model.conditioning import Signal, Tokens

MAX_ROWS = MAX_SEQUENCES // 2
_SPARE = 8
"""Sequences beyond the rows', at the least. The search's endings are scored in them."""


@dataclass(eq=False)
class _Row:
    tokens: list[int]
    sequence: int | None = None


class LlamaRunner:
    def __init__(self, model: Model, parameters: Any, batch_size: int) -> None:
        self._model, self._parameters, self._rewinds = model, parameters, model.rewinds
        # A recurrent model allocates a state for every sequence, used or not.
        parameters.n_seq_max = MAX_SEQUENCES if self._rewinds else batch_size + max(batch_size, _SPARE)
        self._first_cells = parameters.n_ctx
        self._context: Context | None = Context(model, parameters, self._first_cells)
        self._rows: list[_Row] = []
        self._held: dict[int, list[int]] = {}
        """The tokens of each sequence in the cache, least recently used first."""

    def remember(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        # One at a time, so that a beginning which they share is read once.
        for each in sequences:
            self._read([_Row(each.ids)], logits=False)
        return [each.ids for each in sequences]

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        rows = [_Row(each.ids) for each in sequences]
        groups = (rows[start : start + _SPARE] for start in range(0, len(rows), _SPARE))
        return torch.from_numpy(np.stack([each for group in groups for each in self._read(group)]))

    def add(self, memory: list[int], length: int) -> None:
        self._rows.append(_Row(memory[:length]))

    def remove(self, row: int, remember: bool) -> list[int]:
        removed, self._rows[row] = self._rows[row], self._rows[-1]
        self._rows.pop()
        if removed.sequence is not None:
            self._touch(removed.sequence)
        return removed.tokens

    def clear(self) -> None:
        self._rows = []
        self._drop_cache()

    def step(self, tokens: Sequence[int], signal: Signal) -> Tensor:
        for row, token in zip(self._rows, tokens, strict=True):
            row.tokens.append(token)
        return torch.from_numpy(np.stack(self._read(self._rows)))

    def _read(self, rows: Sequence[_Row], logits: bool = True) -> list[Any]:
        """Brings the cache up to each row's last token."""
        busy = {*self._rows, *rows}
        context = self._context_for(busy)
        entries = []
        for row in rows:
            if row.sequence is None:
                row.sequence = self._fork(context, row.tokens[: len(row.tokens) - logits], busy)
            last, unread = len(row.tokens) - 1, range(len(self._held[row.sequence]), len(row.tokens))
            entries += [Entry(row.sequence, at, row.tokens[at], logits and at == last) for at in unread]
        found = []
        for start in range(0, len(entries), context.most_entries):
            part = entries[start : start + context.most_entries]
            while (new := context.read(part)) is None:
                self._evict(context, busy)
            found += new
            for entry in part:
                self._held[entry.sequence].append(entry.token)
        return found

    def _context_for(self, busy: set[_Row]) -> Context:
        """llama.cpp allocates a cache whole, so it starts small, and a larger one replaces it at need."""
        needed = sum(len(row.tokens) for row in busy)
        if self._context and needed * 5 // 4 <= self._context.cells:
            return self._context
        state, held = self._context.save() if self._context else None, self._held
        self._drop_cache()
        self._context = Context(self._model, self._parameters, max(self._first_cells, 2 * needed))
        if state and self._context.restore(state):
            self._held = held
        else:
            for row in busy:
                row.sequence = None
        return self._context

    def _drop_cache(self) -> None:
        self._context, self._held = None, {}

    def _fork(self, context: Context, tokens: list[int], busy: set[_Row]) -> int:
        """A new sequence, which holds as much of `tokens` as the cache has."""
        if len(self._held) == self._parameters.n_seq_max:
            self._evict(context, busy)
        sequence = next(each for each in range(MAX_SEQUENCES) if each not in self._held)
        length, source = max(((self._shared(each, tokens), each) for each in self._held), default=(0, 0))
        if length:
            context.share(source, sequence, length)
            self._touch(source)
        self._held[sequence] = tokens[:length]
        return sequence

    def _shared(self, sequence: int, tokens: list[int]) -> int:
        held = self._held[sequence]
        differences = (i for i, (a, b) in enumerate(zip(held, tokens, strict=False)) if a != b)
        length = next(differences, min(len(held), len(tokens)))
        return length if self._rewinds or length == len(held) else 0

    def _touch(self, sequence: int) -> None:
        self._held[sequence] = self._held.pop(sequence)

    def _evict(self, context: Context, busy: set[_Row]) -> None:
        in_use = {row.sequence for row in busy}
        sequence = next(each for each in self._held if each not in in_use)
        context.forget(sequence)
        del self._held[sequence]
