"""The module that the trainer optimises: a network, prepared for LoRA or full fine-tuning, and its loss."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.utils import is_flash_attn_2_available

from ctrlkit.data.corpus import Corpus
from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.model import attention
from ctrlkit.model.controls import Controls
from ctrlkit.model.loading import quantisation
from ctrlkit.model.network import EMBEDDING, Network, feedback_sites, site_module
from ctrlkit.store.manifest import CONTROLS
from ctrlkit.training.adapter import add_lora
from ctrlkit.training.counting import CountProbe
from ctrlkit.training.loss import weighted_cross_entropy
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.shaping import FeedbackShape

_WIDEST_FLASH_HEAD = 256


class Learner(nn.Module):
    _adapted: Any

    def __init__(self, lm: Any, settings: TrainingSettings, corpus: Corpus, sample: Sequence[int]) -> None:
        """`sample` is some ordinary text's ids, which shows how large the model's activations are."""
        super().__init__()
        for module in lm.modules():
            # Run once for inference on a CPU, a 4-bit layer repacks its weights and passes no gradient again.
            if isinstance(module, nn.Linear):
                module.train()
        sites = feedback_sites(lm)
        with explaining(f"Can't fine-tune {type(lm).__name__}", "Use --method guide.", IndexError, TypeError):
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
        self.__dict__["_adapted"] = None if settings.full else add_lora(lm, settings)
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
        if flash and _suits_flash(lm):
            with suppress(ValueError):
                return lm.get_correct_attn_implementation("flash_attention_2")
    return lm.get_correct_attn_implementation(None)


def _suits_flash(lm: Any) -> bool:
    return (
        is_flash_attn_2_available()
        and lm.dtype != torch.float32
        and torch.cuda.get_device_capability(lm.device)[0] >= 8
        and all(getattr(module, "head_dim", 0) <= _WIDEST_FLASH_HEAD for module in lm.modules())
    )


def check_trainable(config: Any, settings: TrainingSettings) -> None:
    """From the model's configuration, before its weights are fetched."""
    if settings.device_map:
        raise CtrlkitError(
            "Fine-tuning takes no --device-map. Share a model between GPUs with --zero-stage 3."
        )
    kind = quantisation(config)
    if kind and (kind != "bitsandbytes" or settings.full or settings.zero_stage):
        raise CtrlkitError(
            f"This model is quantised with {kind}. Only bitsandbytes weights can be fine-tuned, and only "
            "with an adapter and no ZeRO. Use --method guide, or the unquantised model."
        )
