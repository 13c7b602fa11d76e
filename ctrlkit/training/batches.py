"""Examples become batches: laid end to end where the attention allows it, and padded otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ctrlkit.model import attention
from ctrlkit.training.examples import Example


@dataclass(frozen=True)
class Collator:
    attention: str
    """The model's attention implementation."""

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Labels and weights are flat, in the order of the logits that `keep` asks for."""
        batch: dict[str, Any] = {
            "labels": torch.tensor([label for each in examples for label in each.labels]),
            "weights": torch.tensor([weight for each in examples for weight in each.weights]),
        }
        if gaps := [torch.from_numpy(each.gaps) for each in examples if each.gaps is not None]:
            batch["gaps"] = torch.cat(gaps)
        columns = {
            "input_ids": [torch.tensor(each.ids) for each in examples],
            "signal": [torch.from_numpy(each.signal) for each in examples],
            "keep": [torch.arange(len(each.ids), 0, -1) <= len(each.labels) for each in examples],
        }
        if self.attention != attention.NAME and not self.attention.startswith("flash_attention"):
            # Padding on the right needs no mask: no real token looks to its right.
            return batch | {name: pad_sequence(column, batch_first=True) for name, column in columns.items()}
        # FlashAttention can't share a beginning.
        shares = self.attention == attention.NAME
        alike = min(min(each.silent, len(each.ids) - len(each.labels)) for each in examples) if shares else 0
        layout = attention.Packed.of([each.ids for each in examples], alike)
        batch |= {name: layout.pack(column) for name, column in columns.items()}
        return (
            batch
            | {"position_ids": layout.positions()}
            | ({"layout": layout} if shares else _edges(layout.lengths))
        )


def _edges(lengths: Sequence[int]) -> dict[str, Any]:
    """Where FlashAttention's sequences part. Some models never show it the positions, which would tell it."""
    edges, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
