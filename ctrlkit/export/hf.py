"""A folder that stock transformers loads."""

import json
import shutil
from pathlib import Path

from transformers import GenerationConfig
from transformers.utils import cached_file, has_file

from ctrlkit.export.plan import RECORD
from ctrlkit.export.stock import StockModel
from ctrlkit.model.loading import opening
from ctrlkit.store.card import model_card
from ctrlkit.store.manifest import Manifest

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def write_folder(stock: StockModel, path: Path) -> None:
    lm, manifest = stock.load_lm(), stock.manifest
    # Greedy, as in ctrlkit. The base model's own sampling settings and penalties would move the lengths.
    lm.generation_config = GenerationConfig(
        bos_token_id=stock.tokenizer.bos_token_id,
        eos_token_id=stock.encoder.stop_ids,
        pad_token_id=stock.encoder.terminator,
        suppress_tokens=stock.control_ids or None,
    )
    lm.save_pretrained(path)
    stock.tokenizer.save_pretrained(path)
    if lm.config.get_text_config() is not lm.config:
        _copy_processor(manifest, path)
    controls = {d.name: {"range": d.trained, "grid": stock.grids.get(d.name)} for d in manifest.dials}
    (path / "README.md").write_text(model_card(manifest, exported=True), encoding="utf-8")
    files = sorted(each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
    record = {"method": manifest.method, "controls": controls, "files": files}
    (path / RECORD).write_text(json.dumps(record) + "\n", encoding="utf-8")


def _copy_processor(manifest: Manifest, path: Path) -> None:
    """How a multimodal model reads pictures and sound. Engines won't load such a model without it."""
    name, revision = manifest.base_model, manifest.base_revision
    with opening(name):
        for file in _PROCESSOR_FILES:
            if has_file(name, file, revision=revision):
                shutil.copyfile(cached_file(name, file, revision=revision), path / file)
