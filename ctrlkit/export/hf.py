"""A folder that stock transformers loads."""

import json
from pathlib import Path

from transformers import GenerationConfig

from ctrlkit.export.plan import RECORD
from ctrlkit.export.stock import StockModel
from ctrlkit.store.card import model_card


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
    controls = {d.name: {"range": d.trained, "grid": stock.grids.get(d.name)} for d in manifest.dials}
    (path / "README.md").write_text(model_card(manifest, exported=True), encoding="utf-8")
    files = sorted(each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
    record = {"method": manifest.method, "controls": controls, "files": files}
    (path / RECORD).write_text(json.dumps(record) + "\n", encoding="utf-8")
