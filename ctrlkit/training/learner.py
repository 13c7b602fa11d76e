"""The module that the trainer optimises: a network, prepared for LoRA or full fine-tuning, and its loss."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_flash_attn_2_available

from ctrlkit.data.corpus import Corpus
from ctrlkit.model import attention
from ctrlkit.model.controls import Controls
from ctrlkit.model.network import EMBEDDING, Network, feedback_sites, site_module
from ctrlkit.store.manifest import CONTROLS
from ctrlkit.training.counting import CountProbe
from ctrlkit.training.loss import weighted_cross_entropy
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.shaping import FeedbackShape


class Learner(nn.Module):
    _adapted: Any

    def __init__(self, lm: Any, settings: TrainingSettings, corpus: Corpus, sample: Sequence[int]) -> None:
        """`sample` is some ordinary text's ids, which shows how large the model's activations are."""
        super().__init__()
        sites = feedback_sites(lm)
        activations = _activations(lm, sites, sample)
        controls = Controls.create(settings.method, corpus.dials, sites, activations[0])
        if controls.sites:
            sizes = torch.stack(
                [each.float().square().mean(-1).sqrt().median() for each in activations]
            ).cpu()
            shape = FeedbackShape(controls.feedback_weights, corpus.dials, sizes, corpus.longest_answer)
            parametrize.register_parametrization(controls, "feedback_vectors", shape)
        self.attention = _choose_attention(lm, settings.flash_attention)
        lm.set_attn_implementation(self.attention)
        if settings.gradient_checkpointing:
            lm.activation_checkpointing_enable()
        # Not registered as a submodule: its weights are the network's, and it is only needed for saving.
        self.__dict__["_adapted"] = None if settings.full else _add_lora(lm, settings)
        self.network = Network(lm, controls.to(lm.device))
        self.counting_weight = settings.counting_weight
        self.probe = CountProbe(lm, len(corpus.dials)).to(lm.device) if self.counting_weight else None
        self.config = lm.config

    def retire_empty_controls(self) -> None:
        """A method's unused vectors get no gradient, which processes would wait for, and can't be sharded."""
        controls = self.network.controls
        assert controls is not None
        for name, parameter in list(controls.named_parameters(recurse=False)):
            if not parameter.numel():
                delattr(controls, name)
                controls.register_buffer(name, parameter.detach(), persistent=False)

    def forward(self, labels: Tensor, weights: Tensor, gaps: Tensor | None = None, **inputs: Any) -> Tensor:
        """The loss summed over the batch's tokens."""
        loss = weighted_cross_entropy(self.network(**inputs, use_cache=False).logits, labels, weights)
        return loss + self.counting_weight * self.probe(inputs["keep"], gaps) if self.probe else loss

    @torch.no_grad()
    def save(self, folder: Path, data_style: float) -> None:
        controls: Any = self.network.controls
        tensors = controls.tensors()
        if self._adapted is None:
            self.network.lm.save_pretrained(folder)
        else:
            state = self._adapted.state_dict()
            if controls.sites:
                shape = controls.parametrizations.feedback_vectors[0]
                tensors["feedback_vectors"] = shape.finish(tensors["feedback_vectors"], data_style)
                state |= {name: each * data_style for name, each in state.items() if "lora_B" in name}
            self._adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        save_file(tensors, folder / CONTROLS)


@torch.no_grad()
def _activations(lm: Any, sites: Sequence[int], sample: Sequence[int]) -> list[Tensor]:
    seen: list[Tensor] = []
    hooks = [
        site_module(lm, site).register_forward_hook(lambda module, inputs, output: seen.append(output[0]))
        if site == EMBEDDING
        else site_module(lm, site).register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0]))
        for site in sites
    ]
    lm(input_ids=torch.tensor([sample], device=lm.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def _choose_attention(lm: Any, flash: bool) -> str:
    if attention.supports_layouts(lm):
        if lm.device.type == "cpu":
            return attention.NAME
        flash = flash and lm.dtype != torch.float32 and is_flash_attn_2_available()
        if flash and torch.cuda.get_device_capability()[0] >= 8:
            with suppress(ValueError):
                return lm.get_correct_attn_implementation("flash_attention_2")
    return lm.get_correct_attn_implementation(None)


def _add_lora(lm: Any, settings: TrainingSettings) -> Any:
    rank = settings.lora_rank
    transposed = any(isinstance(module, Conv1D) for module in lm.modules())
    config = LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", fan_in_fan_out=transposed, task_type="CAUSAL_LM"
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
