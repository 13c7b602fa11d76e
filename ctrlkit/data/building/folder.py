"""A built set's folder. Its manifest lists its files."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ctrlkit.store.lines import write_lines
from ctrlkit.store.output import Kind

MANIFEST = "manifest.json"
FORMAT = "ctrlkit-data-1"
TRAIN, VALIDATION, RANGE = ("train.jsonl", "validation.jsonl", "range.jsonl")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None where the folder is not a built set."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError, ValueError:
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    path.parent.mkdir(exist_ok=True)
    count = write_lines(path, records)
    with path.open("rb") as file:
        return {"rows": count, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


# An earlier build's evaluation sets go with it, since the new rows may hold their prompts.
BUILD = Kind("a built set", lambda path: [MANIFEST, *(read_manifest(path) or {})["files"]], MANIFEST)
