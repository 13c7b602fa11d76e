"""The common decoder (RMSNorm, rotary positions, grouped attention, a gated MLP) in few calls to torch.

On a small model, transformers' own forward pass spends as long in Python as on arithmetic.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from ctrlkit.engines.local.kernels import Product, product
from ctrlkit.model.allocator import discard, return_free_memory
from ctrlkit.model.attention import Layout, sliding_window
from ctrlkit.model.controls import Controls
from ctrlkit.model.network import EMBEDDING, HEAD


class _Norm:
    """RMSNorm, from float32 to `dtype`."""

    def __init__(self, norm: Any, dtype: torch.dtype) -> None:
        root = len(norm.weight) ** 0.5
        self._weight = norm.weight.detach().float() * root
        self._floor = self._weight.new_tensor(norm.variance_epsilon**0.5 * root)
        self._dtype = dtype

    def __call__(self, hidden: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(hidden, 2, -1, True).hypot_(self._floor)
        return hidden.div(length).mul_(self._weight).to(self._dtype)


def _paired(rows: Tensor, width: int) -> Tensor:
    """Puts the two numbers that rotate together side by side in each head, to make one complex number."""
    return rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)


def _fuse(layers: list[nn.Linear], dtype: torch.dtype, rotated: int = 0, width: int = 0) -> Product:
    """One product for layers that share an input, of which the first `rotated` are paired."""

    def join(parts: list[Tensor]) -> Tensor:
        return torch.cat([*(_paired(part, width) for part in parts[:rotated]), *parts[rotated:]]).detach()

    weight = join([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else join([layer.bias for layer in layers])
    for layer in layers:
        discard(layer.weight)
    return product(weight, bias, dtype)


class _Block:
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention, config = layer.self_attn, layer.self_attn.config
        self._index, self._window, self._dtype = attention.layer_idx, sliding_window(attention), dtype
        self._scoring = {"scale": attention.scaling, "dropout_p": 0.0}
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self._width = width = attention.head_dim
        self._gain = getattr(layer, "residual_multiplier", 1)
        self._first_norm = _Norm(layer.input_layernorm, dtype)
        self._second_norm = _Norm(layer.post_attention_layernorm, dtype)
        self._head_norms = [
            (_paired(norm.weight.detach().float(), width), norm.variance_epsilon)
            for norm in ([attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else [])
        ]
        if mlp := getattr(layer, "shared_mlp", None):
            up, down = [mlp.input_linear], mlp.output_linear
        else:
            up, down = [layer.mlp.gate_proj, layer.mlp.up_proj], layer.mlp.down_proj
        self._qkv = _fuse([attention.q_proj, attention.k_proj, attention.v_proj], dtype, 2, width)
        self._out, self._up, self._down = (_fuse(each, dtype) for each in ([attention.o_proj], up, [down]))

    def attend(self, hidden: Tensor, turns: Tensor, layout: Layout) -> Tensor:
        """What the heads read, as (rows, tokens, heads * width). `hidden` is (rows, tokens, size)."""
        rows, tokens, _ = hidden.shape
        heads = self._qkv(self._first_norm(hidden)).float().view(rows, tokens, -1, self._width)
        if self._head_norms:
            for part, (weight, epsilon) in zip(heads.split(self._heads, 2), self._head_norms, strict=False):
                part.copy_(rms_norm(part, [self._width], weight, epsilon))
        heads.view(torch.complex64).mul_(turns)
        query, key, value = heads.to(self._dtype).transpose(1, 2).split_with_sizes(self._heads, 1)
        return layout.attend(self._index, query, key, value, self._window, self._scoring).flatten(2)

    def update(self, hidden: Tensor, attended: Tensor) -> None:
        hidden.add_(self._out(attended), alpha=self._gain)
        gate, up = self._up(self._second_norm(hidden)).chunk(2, -1)
        hidden.add_(self._down(silu(gate).mul_(up)), alpha=self._gain)


class LeanNetwork:
    """Computes what `Network` does, with products in `dtype`. It uses up `lm`, which can't run afterwards."""

    def __init__(self, lm: Any, controls: Controls | None, dtype: torch.dtype) -> None:
        config, decoder = lm.config, lm.get_decoder()
        self.device, self._controls, self._dtype = lm.device, controls, dtype
        self._embedding_gain = getattr(config, "embedding_multiplier", 1)
        self._logits_divisor = getattr(config, "logits_scaling", 1)
        self._norm = _Norm(decoder.norm, torch.float32)
        # A copy, since the original would keep the whole file of weights mapped.
        self.embeddings = decoder.embed_tokens.weight.detach().clone()
        self._head = _fuse([lm.lm_head], dtype)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self._blocks = list(pool.map(lambda layer: _Block(layer, dtype), decoder.layers))
        return_free_memory()
        # Values go through the same rotation as queries and keys, by an angle of zero.
        rotary, groups = decoder.rotary_emb, config.num_key_value_heads
        rotates = torch.tensor([True] * (config.num_attention_heads + groups) + [False] * groups)
        self._rotates = rotates[:, None].to(self.device)
        self._frequencies, self._rotary_gain = rotary.inv_freq.float(), rotary.attention_scaling

    def read(self, ids: Tensor, signal: Tensor, positions: Tensor, layout: Layout) -> None:
        self._run(ids, signal, positions, layout)

    def logits(
        self, ids: Tensor, signal: Tensor, positions: Tensor, layout: Layout, keep: Tensor | None = None
    ) -> Tensor:
        hidden, attended, feedback = self._run(ids, signal, positions, layout)
        kept = slice(None), slice(None) if keep is None else keep
        with torch.inference_mode():
            hidden = hidden[kept]
            self._blocks[-1].update(hidden, attended[kept])
            hidden = self._norm(hidden)
            if HEAD in feedback:
                hidden += feedback[HEAD][kept]
        # Outside inference mode, so that the caller may edit the logits in place.
        return self._head((hidden / self._logits_divisor).to(self._dtype))

    @torch.inference_mode()
    def _run(
        self, ids: Tensor, signal: Tensor, positions: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """As far as the last block's attention, which is all that the cache needs."""
        hidden, feedback = self.embeddings[ids].float(), {}
        if self._controls is not None:
            is_slot, slots, vectors = self._controls(signal)
            feedback = dict(zip(self._controls.sites, vectors.unbind(-2), strict=True))
            hidden = torch.where(is_slot, slots, hidden) + feedback.get(EMBEDDING, 0)
        hidden *= self._embedding_gain
        angles = positions[..., None, None] * self._frequencies
        turns = torch.complex(angles.cos(), angles.sin()) * self._rotary_gain
        turns = torch.where(self._rotates, turns, 1)  # (rows, tokens, heads, width / 2)
        for index, block in enumerate(self._blocks):
            if index in feedback:
                hidden += feedback[index]
            attended = block.attend(hidden, turns, layout)
            if block is not self._blocks[-1]:
                block.update(hidden, attended)
        return hidden, attended, feedback
