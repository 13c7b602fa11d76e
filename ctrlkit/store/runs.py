"""A trained run as an output, and as the input of another command."""

import json
from pathlib import Path
from typing import Any

from ctrlkit.store.manifest import MANIFEST, Manifest
from ctrlkit.store.output import Identity, Kind, digest


def _record(folder: Path) -> Any:
    return json.loads((folder / MANIFEST).read_bytes())


def _files(folder: Path) -> list[str]:
    return [*_record(folder)["files"], "README.md", MANIFEST]


def _identity(folder: Path) -> Identity:
    record = _record(folder)
    training, names = record["training"], [each["name"] for each in record["attributes"]]
    data = {"data": training["data_digest"]} if "data_digest" in training else {}
    return {**training["settings"], **data, "dials": names}


RUN = Kind("a ctrlkit run", _files, MANIFEST, shares=False, identity=_identity)
"""A finished run is known by its `training` record's `settings` and `data_digest`, and its dials' names."""


def model_inputs(manifest: Manifest, folder: Path | None) -> list[Path]:
    """What answering reads from the disk."""
    files = [each / name for each in _folders(manifest, folder) for name in _files(each)]
    return [Path(manifest.base_model), *files]


def model_digest(manifest: Manifest, folder: Path | None) -> str:
    dials = [(dial.name, dial.trained, dial.gauge and dial.gauge.settings) for dial in manifest.dials]
    base = manifest.base_model, manifest.base_revision
    return digest([manifest.method, base, dials, *map(_record, _folders(manifest, folder))])


def _folders(manifest: Manifest, folder: Path | None) -> list[Path]:
    guides = [dial.guide and dial.guide.parent for dial in manifest.dials]
    return list(dict.fromkeys(filter(None, [folder, *guides, manifest.tuned and manifest.tuned.folder])))
