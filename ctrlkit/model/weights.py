"""A checkpoint's weights, ready for inference."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ctrlkit.errors import CtrlkitError
from ctrlkit.libraries import Library
from ctrlkit.model import loading
from ctrlkit.model.controls import Controls
from ctrlkit.store.manifest import CONTROLS, Manifest

peft = Library("peft")


def load_controls(folder: Path, manifest: Manifest) -> Controls:
    return Controls(load_file(folder / CONTROLS), nearest=manifest.method == "ruler")


@torch.no_grad()
def load_tuned_lm(
    folder: Path, manifest: Manifest, dtype: torch.dtype, device_map: loading.Placement = None
) -> Any:
    """A transformers model. An adapter is merged into it, unless quantised weights would lose the update."""
    if not manifest.adapter:
        return loading.load_lm(str(folder), None, dtype, device_map)
    lm = loading.load_base(manifest, dtype, device_map)
    if any(parameter.is_meta for parameter in lm.parameters()):
        raise CtrlkitError(
            "An adapter can't be added to weights that the device map offloads. Fit the model on the GPUs, "
            "or leave out --device-map and pass --device cpu."
        )
    adapted = peft.PeftModel.from_pretrained(
        lm, folder, config=peft.LoraConfig.from_pretrained(folder), torch_device="cpu"
    )
    if loading.quantisation(lm.config):
        return adapted.get_base_model()
    layers = [layer for layer in lm.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    for seed, layer in enumerate(layers):
        weight = layer.get_base_layer().weight
        weight.copy_(_rounded(weight.float() + layer.get_delta_weight("default"), weight.dtype, seed))
        layer.lora_B["default"].weight.zero_()
    # What is left to merge is an adapter on experts, which are not linear layers.
    return adapted.merge_and_unload()


def _rounded(merged: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """In 16 bits, as the base model was published, which halves what each step of decoding reads.

    Most of an update is smaller than bfloat16's spacing, so the nearest value is the old weight. Rounding up
    or down by chance, in proportion, keeps the whole update on average, for about one more rounding's noise.
    """
    if dtype != torch.bfloat16:
        return merged.half()
    generator = torch.Generator(merged.device).manual_seed(seed)
    chance = torch.randint(2**16, merged.shape, generator=generator, dtype=torch.int32, device=merged.device)
    return ((merged.view(torch.int32) + chance) & -(2**16)).view(torch.float32)
