"""Linear layers laid out for the CPU's fastest kernels. torch's private operators are called only here."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from transformers.pytorch_utils import Conv1D

from ctrlkit.model.device_map import is_spread
from ctrlkit.model.loading import CPU_HAS_BFLOAT16

_SMALLEST_WORTH_PACKING = 2**16
_ROWS_A_PART = 12_288
"""An output head is packed more than twice as fast in parts, and runs no slower."""
_READ_DIRECTLY = re.compile(r"lora_|router|\.gate(\.|$)")
_FLOAT16_SPACING = 2.0**-24

Product = Callable[[Tensor], Tensor]


def product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    """A linear layer that computes in `dtype`. Weights that fit 16 bits are stored and read as such."""
    bias = None if bias is None else bias.to(dtype)
    if not _is_worth_packing(weight, dtype):
        plain = weight.to(dtype)
        return lambda inputs: nn.functional.linear(inputs, plain, bias)
    if dtype == torch.float32 and _has_float16_kernel() and _fits_float16(weight):
        if len(weight) > 2 * _ROWS_A_PART and bias is None:
            parts = [product(part, None, dtype) for part in weight.split(_ROWS_A_PART)]
            return lambda inputs: torch.cat([part(inputs) for part in parts], -1)
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
        return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 32)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def _is_worth_packing(weight: Tensor, dtype: torch.dtype) -> bool:
    return (
        weight.is_cpu
        and weight.numel() >= _SMALLEST_WORTH_PACKING
        and (dtype == torch.float32 or (dtype == torch.bfloat16 and CPU_HAS_BFLOAT16))
        and get_cpu_capability() in ("AVX2", "AVX512")
    )


def _has_float16_kernel() -> bool:
    engines = torch.backends.quantized.supported_engines
    return "fbgemm" in engines and hasattr(torch.ops.quantized, "linear_prepack_fp16")


def _fits_float16(weight: Tensor) -> bool:
    if weight.dtype == torch.bfloat16:
        # It has fewer digits than float16, so only its range can be too much.
        return max(-float(weight.amin()), float(weight.amax())) <= torch.finfo(torch.float16).max
    return bool(weight.half().float().sub_(weight).abs_().max() <= _FLOAT16_SPACING)


class PackedLinear(nn.Module):
    """Computes what the layer it replaces did."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._product = product(weight, bias, weight.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


def pack_linears(lm: Any) -> None:
    if is_spread(lm):
        return
    for name in [name for name, module in lm.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        layer = lm.get_submodule(name)
        # PEFT reads an unmerged adapter's matrices, and routers are read by their models.
        if _is_worth_packing(layer.weight, lm.dtype) and not _READ_DIRECTLY.search(name):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            bias = None if layer.bias is None else layer.bias.detach()
            lm.set_submodule(name, PackedLinear(weight.detach().contiguous(), bias))
