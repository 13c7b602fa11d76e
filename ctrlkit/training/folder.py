"""A run's folder. Everything is written aside and then renamed, so a kill at any moment loses nothing."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ctrlkit.errors import CtrlkitError
from ctrlkit.store.manifest import MANIFEST

_LOCK = ".lock"
_MODEL_FILES = ("adapter_*", "model*.safetensors*", "config.json", "generation_config.json")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def staging(self) -> Path:
        return self.checkpoints / "staging"

    @property
    def _identity(self) -> Path:
        return self.checkpoints / "ctrlkit-run.json"

    @property
    def finished(self) -> bool:
        return (self.path / MANIFEST).exists() and not self._identity.exists()

    def check(self, resume: bool, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise CtrlkitError(f"{self.path} is a file. Give a folder with --output.")
        if self.finished or self._identity.exists():
            if not (resume or overwrite):
                resuming = "" if self.finished else "--resume to go on with it, "
                raise CtrlkitError(
                    f"{self.path} already holds a run. Pass {resuming}--overwrite to replace it, "
                    "or another --output."
                )
        elif any(
            not each.is_dir() and each.name != _LOCK and each.parent != self.staging
            for each in self.path.rglob("*")
        ):
            raise CtrlkitError(f"{self.path} holds files that aren't a ctrlkit run. Choose another --output.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise CtrlkitError(
                f"Another run is training in {self.path}. Wait, or choose another --output."
            ) from None
        with lock:
            yield

    def begin(self, identity: dict[str, Any], resume: bool) -> dict[str, Any]:
        """Records what the run is, or checks that against the record. Returns the record."""
        identity = json.loads(json.dumps(identity))
        if resume and self.latest_checkpoint():
            saved = json.loads(self._identity.read_text(encoding="utf-8"))
            if changed := _differences(identity, saved):
                raise CtrlkitError(
                    f"Can't resume {self.path}: it was started with different {changed}. "
                    "Repeat the original command with --resume, or start afresh with --overwrite."
                )
            return saved
        for checkpoint in self.checkpoints.glob("checkpoint-*"):
            self._discard(checkpoint)
        self.staging.mkdir(parents=True, exist_ok=True)
        (self.staging / "run.json").write_text(json.dumps(identity, indent=2), encoding="utf-8")
        (self.staging / "run.json").replace(self._identity)
        return identity

    def confirm(self, identity: dict[str, Any]) -> None:
        """Checks that another process of the run sees this folder, and has the same run in mind."""
        if not self._identity.exists():
            raise CtrlkitError(
                f"This process can't see the run in {self.path}. Give an --output that every machine shares."
            )
        saved = json.loads(self._identity.read_text(encoding="utf-8"))
        if changed := _differences(json.loads(json.dumps(identity)), saved):
            raise CtrlkitError(
                f"This process and the first have different {changed}. Give every machine the same command, "
                "files and plugins."
            )

    def latest_checkpoint(self) -> Path | None:
        saved = self.checkpoints.glob("checkpoint-*")
        return max(saved, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    def stage(self, name: str) -> Path:
        """An empty folder, whatever a killed run left there."""
        shutil.rmtree(self.staging / name, ignore_errors=True)
        (self.staging / name).mkdir(parents=True)
        return self.staging / name

    def keep_checkpoint(self, name: str) -> None:
        older = list(self.checkpoints.glob("checkpoint-*"))
        (self.staging / name).rename(self.checkpoints / name)
        for checkpoint in older:
            self._discard(checkpoint)

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yields a folder to write the finished model in. Any earlier model stays until this one is whole."""
        ready = self.stage("model")
        yield ready
        (self.path / MANIFEST).unlink(missing_ok=True)
        for stale in [path for pattern in _MODEL_FILES for path in self.path.glob(pattern)]:
            stale.unlink()
        for file in sorted(ready.iterdir(), key=lambda path: path.name == MANIFEST):
            file.replace(self.path / file.name)
        self._identity.unlink()
        shutil.rmtree(self.checkpoints)

    def _discard(self, checkpoint: Path) -> None:
        """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
        discarded = self.staging / "discarded"
        shutil.rmtree(discarded, ignore_errors=True)
        self.staging.mkdir(exist_ok=True)
        shutil.rmtree(checkpoint.rename(discarded))


def _differences(identity: dict[str, Any], saved: dict[str, Any]) -> str:
    return ", ".join(
        key for key in identity if key != "template_variables" and identity[key] != saved.get(key)
    )
