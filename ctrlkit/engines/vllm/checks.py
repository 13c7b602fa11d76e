"""What is refused as vLLM starts, whether ctrlkit started it or `vllm serve` did."""

from pathlib import Path

from transformers.utils import cached_file

from ctrlkit.core.chat import ChatEncoder
from ctrlkit.errors import CtrlkitError
from ctrlkit.model import loading
from ctrlkit.store.fingerprint import weights_fingerprint
from ctrlkit.store.manifest import Manifest
from ctrlkit.store.output import digest

_SHAPE = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")
NO_DRAFTS = (
    "Dials choose each token from the text before it, so they can't run with speculative decoding. "
    "Leave out vLLM's options for it."
)


def check_model(manifest: Manifest, name: str, revision: str | None) -> None:
    """It must be the dials' model under any name, or a quantised copy. A Hub model must have been fetched."""
    if difference := _difference(manifest, name, revision):
        raise CtrlkitError(
            f"These dials are for {manifest.base_model} as it was in training, but {name} has {difference}. "
            f"Run that model or a quantised copy of it, or train with --model {name}."
        )


def _difference(manifest: Manifest, name: str, revision: str | None) -> str | None:
    config, own = (
        loading.load_config(name, revision),
        loading.load_config(manifest.base_model, manifest.base_revision),
    )
    for part in _SHAPE:
        if getattr(config.get_text_config(), part, None) != getattr(own.get_text_config(), part, None):
            return f"another {part}"
    tokenizer = ChatEncoder(loading.load_tokenizer(name, revision), manifest.template_variables).digest
    if manifest.tokenizer_digest not in (None, tokenizer):
        return "another tokenizer"
    folder = Path(cached_file(name, "config.json", revision=revision) or name).parent
    # Weights that were rounded, or saved in another format, can't be compared.
    rounded = (
        loading.quantisation(config) != loading.quantisation(own)
        or (folder / "hf_quant_config.json").exists()
    )
    if rounded or not manifest.fits or not any(folder.glob("model*.safetensors")):
        return None
    return None if digest([weights_fingerprint(folder), tokenizer]) == manifest.fits else "other weights"
