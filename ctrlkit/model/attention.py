"""Attention over sequences laid end to end, through transformers' attention interface.

The model calls this in place of its usual attention, and passes along a `layout` that knows which tokens
belong together. Nothing is padded, and no architecture is copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ctrlkit.model.device_map import input_device
from ctrlkit.model.transfer import send

NAME = "ctrlkit"
_SHORT = 512
"""Up to this many tokens, a whole matrix of attention scores is small enough to keep."""
_TOGETHER = 2048
"""Up to this many, a GPU masks the pairs of different sequences sooner than it launches a kernel for each."""


def supports_layouts(lm: Any) -> bool:
    """Whether every layer is ordinary softmax attention, over all earlier tokens or a sliding window."""
    config = lm.config.get_text_config()
    return bool(
        lm.is_backend_compatible()
        and lm.get_correct_attn_implementation(None) == "sdpa"
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attn_logit_softcapping", None)
        and not getattr(config, "alibi", False)
        and _decodes_alike(lm)
    )


@torch.no_grad()
def _decodes_alike(lm: Any) -> bool:
    """Tries a few tokens both ways. Some models drop the layout, or attend twice in a layer."""
    places = torch.arange(8, device=input_device(lm))
    ids, memory = places[None] + 10, Memory()
    expected = lm(input_ids=ids, use_cache=False).logits[0, -1].float()
    lm.set_attn_implementation(NAME)
    try:
        lm(input_ids=ids, position_ids=places[None], use_cache=False, layout=Packed([8], 0, memory))
        cache = {
            layer: (keys[None].clone(), values[None].clone()) for layer, (keys, values) in memory.items()
        }
        last = Stepped(cache, places[-1:], len(places))
        found = lm(input_ids=ids[:, -1:], position_ids=places[None, -1:], use_cache=False, layout=last)
    except TypeError, RuntimeError:
        return False
    finally:
        lm.set_attn_implementation(lm.get_correct_attn_implementation(None))
    is_exact = all(each.dtype == torch.float32 for each in lm.parameters())
    return bool((found.logits[0, -1] - expected).std() <= (0.01 if is_exact else 0.25) * expected.std())


def sliding_window(module: Any) -> int | None:
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, layout: Any, **options: Any
) -> tuple[Tensor, None]:
    settings = {"scale": options.get("scaling"), "dropout_p": options.get("dropout", 0.0)}
    return layout.attend(module.layer_idx, query, key, value, sliding_window(module), settings), None


AttentionInterface.register(NAME, _attend)

Scoring = dict[str, Any]
Memory = dict[int, tuple[Tensor, Tensor]]
"""Keys and values by layer, each (..., heads, tokens, width)."""


@dataclass
class Packed:
    """Whole sequences in one row. The first `shared` tokens are a beginning that they all have in common."""

    lengths: Sequence[int]
    shared: int = 0
    memory: Memory | None = None
    """If given, it is filled with the whole row's keys and values."""
    _masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, ids: Sequence[Sequence[int]], alike: int) -> Packed:
        """The layout for sequences whose signals agree over their first `alike` tokens."""
        shared, limit = 0, min(alike, min(map(len, ids)) - 1) if len(ids) > 1 else 0
        while shared < limit and all(each[shared] == ids[0][shared] for each in ids):
            shared += 1
        return cls([len(each) - shared for each in ids], shared)

    def pack(self, sequences: Sequence[Tensor]) -> Tensor:
        """One row, from a tensor of shape (tokens, ...) for each sequence."""
        return torch.cat([sequences[0][: self.shared], *(each[self.shared :] for each in sequences)])[None]

    def positions(self) -> Tensor:
        return self.pack([torch.arange(self.shared + length) for length in self.lengths])

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, settings: Scoring
    ) -> Tensor:  # (1, heads, tokens, width) -> (1, tokens, heads, width)
        if self.memory is not None:
            self.memory[layer] = key[0].contiguous(), value[0].contiguous()
        sizes = [self.shared, *self.lengths]
        if not query.is_cpu:
            # Of the GPU's fused kernels, the one that takes a mask or float32 can't share keys between heads.
            key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
            if len(self.lengths) > 1 and sum(sizes) <= _TOGETHER:
                mask = self._whole_mask(query, window)
                return scaled_dot_product_attention(query, key, value, mask, **settings).transpose(1, 2)
        queries, keys, values = (tensor.split(sizes, dim=2) for tensor in (query, key, value))
        outputs = []
        for index in range(0 if self.shared else 1, len(sizes)):
            q, k, v = queries[index], keys[index], values[index]
            if index and self.shared:
                k, v = torch.cat([keys[0], k], dim=2), torch.cat([values[0], v], dim=2)
            outputs.append(self._attend_one(q, k, v, window, settings).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _attend_one(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, settings: Scoring) -> Tensor:
        (_, heads, new, width), (_, groups, seen, _) = q.shape, k.shape
        if q.is_cpu and q.dtype == torch.bfloat16 and seen <= _SHORT and not settings["dropout_p"]:
            # torch's fused CPU kernel doesn't use bfloat16 instructions, and plain products do.
            mask = self._mask(q, seen, window, heads // groups)
            scale = settings["scale"] or width**-0.5
            scores = torch.baddbmm(mask, q.reshape(groups, -1, width), k[0].mT, alpha=scale)
            return (scores.softmax(-1) @ v[0]).view(1, heads, new, -1)
        settings = settings | {"enable_gqa": q.is_cpu}
        if new == seen and (window is None or seen <= window):
            return scaled_dot_product_attention(q, k, v, is_causal=True, **settings)
        return scaled_dot_product_attention(q, k, v, self._mask(q, seen, window), **settings)

    def _whole_mask(self, query: Tensor, window: int | None) -> Tensor:
        if (key := (window, query.device)) not in self._masks:
            owners = torch.arange(len(self.lengths) + 1).repeat_interleave(
                torch.tensor([self.shared, *self.lengths])
            )
            owners, positions = send(torch.stack([owners, self.positions()[0]]), query.device)
            visible = _within(positions[:, None] - positions, window)
            self._masks[key] = additive(visible & ((owners[:, None] == owners) | (owners == 0)), query.dtype)
        return self._masks[key]

    def _mask(self, query: Tensor, seen: int, window: int | None, repeats: int = 1) -> Tensor:
        new = query.shape[2]
        key = new, seen, window, repeats, query.device
        if key not in self._masks:
            visible = torch.ones(new, seen, dtype=torch.bool, device=query.device).tril(seen - new)
            visible = visible.triu(seen - new - window + 1) if window else visible
            self._masks[key] = additive(visible, query.dtype).repeat(repeats, 1)
        return self._masks[key]


@dataclass
class Stepped:
    """One new token for each of the first rows of a preallocated cache."""

    cache: dict[int, tuple[Tensor, Tensor]]  # each (rows, heads, capacity, width)
    positions: Tensor  # (batch,)
    longest: int
    """The most tokens in a row, with its new one."""
    _masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)
    _places: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, settings: Scoring
    ) -> Tensor:  # (batch, heads, 1, width) -> (batch, 1, heads, width)
        keys, values = self.cache[layer]
        if keys.device not in self._places:
            positions = self.positions.to(keys.device)
            self._places[keys.device] = torch.arange(len(positions), device=keys.device), positions
        # Not `scatter_`, which on a CPU copies a whole bfloat16 cache to fp32 and back.
        keys.transpose(1, 2).index_put_(self._places[keys.device], key.squeeze(2))
        values.transpose(1, 2).index_put_(self._places[keys.device], value.squeeze(2))
        return self._read(query, keys, values, window, settings)

    def _visible(self, window: int | None, columns: int) -> Tensor:  # (batch, columns)
        return _within(self.positions[:, None] - torch.arange(columns, device=self.positions.device), window)

    def _read(
        self, query: Tensor, keys: Tensor, values: Tensor, window: int | None, settings: Scoring
    ) -> Tensor:
        if (window, query.device) not in self._masks:
            visible = self._visible(window, self.longest)[:, None, None].to(query.device)
            self._masks[window, query.device] = additive(visible, query.dtype)
        # Heads that share a key head become its queries, so keys are read once and never repeated.
        batch, heads, _, width = query.shape
        output = scaled_dot_product_attention(
            query.reshape(batch, keys.shape[1], -1, width),
            keys[:batch, :, : self.longest],
            values[:batch, :, : self.longest],
            attn_mask=self._masks[window, query.device],
            **settings,
        )
        return output.reshape(batch, 1, heads, -1)


Layout = Packed | Stepped


def _within(ages: Tensor, window: int | None) -> Tensor:
    return (ages >= 0) & (ages < window) if window else ages >= 0


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)
