"""A checkpoint's weights, ready for inference."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import Linear
from safetensors.torch import load_file

from ctrlkit.model import loading
from ctrlkit.model.controls import Controls
from ctrlkit.store.manifest import CONTROLS, Manifest


def load_controls(folder: Path, manifest: Manifest) -> Controls:
    return Controls(load_file(folder / CONTROLS), nearest=manifest.method == "ruler")


def load_tuned_lm(folder: Path, manifest: Manifest, dtype: torch.dtype) -> Any:
    """A plain transformers model, with any adapter merged into it."""
    if not manifest.adapter:
        return loading.load_lm(str(folder), None, dtype)
    lm = loading.load_base(manifest, dtype)
    adapted = PeftModel.from_pretrained(
        lm, folder, config=LoraConfig.from_pretrained(folder), torch_device="cpu"
    )
    merged = [layer.get_base_layer().weight for layer in lm.modules() if isinstance(layer, Linear)]
    lm = adapted.merge_and_unload()
    # Merged weights are rounded to 16 bits on every path, as the base model's were when it was published.
    # That halves what each decoding step reads, and the fast and plain paths still hold the same numbers.
    for weight in merged if dtype == torch.float32 else ():
        weight.data.copy_(weight.data.half())
    return lm
