"""A LoRA adapter on a model's dense layers."""

import re
from types import MethodType
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ctrlkit.model.network import decoder_layers
from ctrlkit.training.settings import TrainingSettings

# An expert sees too few tokens to learn from, and a changed router upsets which ones it sees.
_EXPERTS = re.compile(r"expert|router|moe|(^|\.)gate(\.|$)")
# A state-space layer's fused kernel reads these weights itself, and would pass an adapter by.
_FUSED = re.compile(r"(mamba|mixer)\.(out|dt|x)_proj")


def add_lora(lm: Any, settings: TrainingSettings) -> Any:
    inside = set(decoder_layers(lm).modules())
    targets = {
        name: module
        for name, module in lm.named_modules()
        if module in inside
        and isinstance(module, nn.Linear | Conv1D)
        and not (_EXPERTS.search(name) or _FUSED.search(name))
    }
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_rank,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        task_type="CAUSAL_LM",
    )
    adapted = get_peft_model(lm, config)
    for module in lm.modules():
        # ZeRO-3 fetches a matrix when its module is called, which the faster sum never does.
        if isinstance(module, LoraLinear) and settings.zero_stage != 3:
            module.forward = MethodType(_lora_forward, module)
    return adapted


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """PEFT's sum, but it casts the small fp32 matrices, not the large activations, and adds in place."""
    flat = inputs.reshape(-1, inputs.shape[-1])
    output = layer.base_layer(flat)
    down, up = (each["default"].weight.to(output.dtype) for each in (layer.lora_A, layer.lora_B))
    output.addmm_(nn.functional.linear(flat, down), up.T, alpha=layer.scaling["default"])
    return output.unflatten(0, inputs.shape[:-1])
