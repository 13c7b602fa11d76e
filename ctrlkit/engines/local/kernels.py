"""Linear layers laid out for the CPU's fastest kernels. torch's private operators are called only here."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from transformers.pytorch_utils import Conv1D

from ctrlkit.model.device_map import is_spread
from ctrlkit.model.loading import CPU_HAS_BFLOAT16

_SMALLEST_WORTH_PACKING = 2**16
_READ_DIRECTLY = re.compile(r"lora_|router|\.gate(\.|$)")
_FLOAT16_SPACING = 2.0**-24


class PackedLinear(nn.Module):
    """Computes what the layer it replaces did. Weights that fit 16 bits are stored and read as such."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.narrow = (
            weight.dtype == torch.float32
            and "fbgemm" in torch.backends.quantized.supported_engines
            and hasattr(torch.ops.quantized, "linear_prepack_fp16")
            and bool((weight.half().float().sub_(weight).abs_().max() <= _FLOAT16_SPACING).item())
        )
        if self.narrow:
            self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        else:
            self.register_buffer("packed", torch.ops.mkldnn._reorder_linear_weight(weight, 32))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.narrow:
            return torch.ops.quantized.linear_dynamic_fp16(inputs, self.packed)
        return _onednn_linear(inputs, self.packed, self.bias)


@torch.jit.script_if_tracing
def _onednn_linear(inputs: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """Scripted in a trace, since the tracer can't record this operator's list argument."""
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def pack_linears(lm: Any) -> None:
    native = lm.dtype == torch.float32 or (lm.dtype == torch.bfloat16 and CPU_HAS_BFLOAT16)
    if is_spread(lm) or not (
        lm.device.type == "cpu" and native and get_cpu_capability() in ("AVX2", "AVX512")
    ):
        return
    for name in [name for name, module in lm.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        layer = lm.get_submodule(name)
        # PEFT reads an unmerged adapter's matrices, and routers are read by their models.
        if layer.weight.numel() >= _SMALLEST_WORTH_PACKING and not _READ_DIRECTLY.search(name):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            bias = None if layer.bias is None else layer.bias.detach()
            lm.set_submodule(name, PackedLinear(weight.detach().contiguous(), bias))
