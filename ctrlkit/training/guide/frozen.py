"""The model that guides are trained for: a plain one, or a fine-tuned checkpoint."""

from dataclasses import replace
from pathlib import Path

from transformers.utils import cached_file

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.errors import CtrlkitError
from ctrlkit.model import loading
from ctrlkit.store.combining import open_checkpoints, tuned_digest
from ctrlkit.store.fingerprint import weights_fingerprint
from ctrlkit.store.manifest import GUIDE, MANIFEST, Manifest
from ctrlkit.store.output import digest
from ctrlkit.training.settings import TrainingSettings

_USUAL_ANSWER = 256
_ROOMY = 40_000
"""A model with more than this in width times depth gets a smaller batch on a CPU, to spare its memory."""


def open_model(settings: TrainingSettings) -> tuple[ControlledModel, Manifest]:
    """The model, not yet loaded, and what its guides' manifest starts from."""
    name, folder = settings.model, None
    path = Path(name).expanduser()
    if name.startswith("hf://") or (path / MANIFEST).is_file():
        objects = [each for each in settings.attributes if not isinstance(each, str)]
        manifest, folder = open_checkpoints(name, objects)
        if manifest.method == GUIDE:
            raise CtrlkitError(
                f"{name} holds guides, not a model. Train on {manifest.tuned_model or manifest.base_model}, "
                "and combine the two with --with."
            )
        source = str(path.resolve()) if path.is_dir() else f"{name.partition('@')[0]}@{folder.name}"
        base = replace(manifest, adapter=False, tuned_model=source, tuned_digest=tuned_digest(folder))
    else:
        manifest = loading.base_manifest(name)
        base = replace(manifest, longest_answer=_USUAL_ANSWER)
    device = loading.choose_device(settings.device)
    weights = (
        (str(folder), None) if folder and not manifest.adapter else (base.base_model, base.base_revision)
    )
    config = loading.load_config(*weights).get_text_config()
    bulk = getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
    model = ControlledModel(
        manifest,
        folder,
        device=settings.device,
        device_map=settings.device_map,
        dtype=str(loading.choose_dtype(settings.dtype, device)).removeprefix("torch."),
        batch_size=32 if device.type == "cpu" and bulk > _ROOMY else 64,
    )
    return model, replace(base, tokenizer_digest=model.conditioner.encoder.digest)


def fingerprint(base: Manifest, encoder: ChatEncoder) -> str:
    """The same for the same weights and tokenizer, under any name. The weights must have been fetched."""
    weights = base.tuned_digest or base.base_fingerprint
    if weights is None:
        config = cached_file(base.base_model, "config.json", revision=base.base_revision)
        weights = weights_fingerprint(Path(config).parent)
    return digest([weights, encoder.digest])
