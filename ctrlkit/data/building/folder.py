"""A built set's folder. Its files are written aside, and moved in only when all are whole."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ctrlkit.core.messages import user_text
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.rows import Row
from ctrlkit.errors import CtrlkitError

MANIFEST = "manifest.json"
FORMAT = "ctrlkit-data-1"
TRAIN, VALIDATION, RANGE = SPLITS = ("train.jsonl", "validation.jsonl", "range.jsonl")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None where the folder is not a built set."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None


def as_record(row: Row) -> dict[str, Any]:
    answer, record = answer_text(row), dict[str, Any]()
    if len(row.messages) > 1:
        record["messages"] = row.messages + [{"role": "assistant", "content": answer}] * bool(answer)
    else:
        record |= {"instruction": user_text(row.messages)} | ({"answer": answer} if answer else {})
    return record | ({"controls": row.controls} if row.controls else {})


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    path.parent.mkdir(exist_ok=True)
    digest, count = hashlib.sha256(), 0
    with path.open("wb") as file:
        for record in records:
            line = json.dumps(record, ensure_ascii=False).encode() + b"\n"
            file.write(line)
            digest.update(line)
            count += 1
    return {"rows": count, "sha256": digest.hexdigest()}


class Folder:
    def __init__(self, path: Path, names: Sequence[str], inputs: Iterable[Any], overwrite: bool) -> None:
        """`names` are the files that will be written, and `inputs` the sources that they must not replace."""
        if path.exists() and not path.is_dir():
            raise CtrlkitError(f"{path} is a file. Give a folder with --output.")
        self.path, self._names = path, [*names, MANIFEST]
        # An earlier build's evaluation sets go too, since the new rows may hold their prompts.
        listed = (read_manifest(path) or {}).get("files", {})
        earlier = [file for file in path.glob("*/*.jsonl") if file.relative_to(path).as_posix() in listed]
        self._replaced = [file for name in self._names[::-1] if (file := path / name).exists()] + earlier
        read = {Path(each).expanduser().resolve() for each in inputs if isinstance(each, str | Path)}
        for file in self._replaced:
            if file.resolve() in read:
                raise CtrlkitError(f"The build would replace its own input, {file}. Choose another --output.")
        if self._replaced and not overwrite:
            raise CtrlkitError(f"{self._replaced[0]} already exists. Pass --overwrite, or another --output.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".building-", dir=self.path) as aside:
            yield Path(aside)
            # The manifest leaves first and comes last, so a folder that has one is whole.
            for file in self._replaced:
                file.unlink(missing_ok=True)
            for name in self._names:
                (self.path / name).parent.mkdir(exist_ok=True)
                Path(aside, name).replace(self.path / name)
