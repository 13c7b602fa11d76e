"""The one way to write an output: checked first, locked, written aside, and moved in when it is whole.

output = Output(path, kind, inputs=[data], overwrite=overwrite, resume=resume)
with output.claimed(identity) as finished:
    if not finished:
        with output.writing(output.work / "piece-1") as aside:  # a resumed command finds it in `work`
            ...
        with output.publishing() as ready:
            ...
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from ctrlkit.errors import CtrlkitError

UNFINISHED = "ctrlkit-unfinished"
"""Holds a command's lock and its work so far. It lies inside a folder, or beside a file as NAME.this."""
Identity = Mapping[str, Any]
"""What a resumed command must repeat, as JSON. A key that starts with `_` is recorded but not compared."""


@dataclass(frozen=True)
class Kind:
    noun: str
    files: Callable[[Path], Iterable[str]]
    """The files that ctrlkit wrote for a finished one at this path. It may fail on anything else."""
    marker: str | None = None
    """The file that makes a folder whole, so it leaves first and comes last. None for a single file."""
    shares: bool = True
    """Whether a new one may go in a folder that holds other files."""
    identity: Callable[[Path], Identity] | None = None
    """As much of a finished one's identity as it records."""
    option: str = "--output"


FILE = Kind("a file", lambda path: [path.name])


class Output:
    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: Kind = FILE,
        *,
        names: Iterable[str] = (),
        inputs: Iterable[Any] = (),
        overwrite: bool = False,
        resume: bool | None = None,
    ) -> None:
        """`names` are files known to be coming. `resume` is None for a command that resumes unasked."""
        if resume and overwrite:
            raise CtrlkitError("--resume and --overwrite contradict each other. Keep one.")
        self.path, self.kind, self.overwrite, self.resume = Path(path).expanduser(), kind, overwrite, resume
        self.inputs = [Path(each).expanduser() for each in inputs if isinstance(each, str | os.PathLike)]
        self._real = real = self.path.resolve()
        self._folder, self._names = (real, list(names)) if kind.marker else (real.parent, [real.name])
        self._root = self._folder / (UNFINISHED if kind.marker else f"{real.name}.{UNFINISHED}")
        self._identity, self._plan = self._root / "identity.json", self._root / "plan.json"
        self._ready, self._another = self._root / "ready", f"another {kind.option}"
        self.work, self.scratch = self._root / "work", self._root / "scratch"
        """What is in `work` outlives an interruption. What is in `scratch` doesn't."""

    def check(self) -> None:
        """Refuses now what `claimed` would refuse whatever the identity."""
        with self._locked():
            self._check()

    @contextmanager
    def claimed(self, identity: Identity | None = None) -> Iterator[bool]:
        """Holds the output for this process. Yields True where `resume` finds it finished already."""
        with self._locked():
            self._check()
            finished = self._begin(identity or {})
            try:
                yield finished
            except Exception:
                # A logger may have left files here, which only the identity tells from a stranger's.
                if not (self._has_work() or self._plan.exists() or self._crowded()):
                    self._identity.unlink(missing_ok=True)
                raise

    def begun(self) -> Identity | None:
        """The identity that the unfinished work was started with."""
        return json.loads(self._identity.read_bytes()) if self._identity.exists() else None

    def check_same(self, saved: Identity, identity: Identity) -> None:
        if changed := differences(saved, identity):
            afresh = "" if self.overwrite else "start afresh with --overwrite, "
            cause = f"Can't resume {self.path}: it was started with different {changed}"
            raise self._refusal(cause, f"Repeat the original command, {afresh}or choose")

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a place for a file or folder, which then becomes `path` in one step. For any process."""
        aside = self.scratch / f"{uuid4().hex}-{path.name}"
        yield aside
        _sync(aside)
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.replace(path)

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yields a place for the finished folder or file. An earlier one stays until this one is whole."""
        self._ready.mkdir()
        yield self._ready if self.kind.marker else self._ready / self._real.name
        _sync(self._ready)
        own = self._own()
        for name in (name for name in own if (self._ready / name).exists()):
            shutil.copymode(self._folder / name, self._ready / name)
        with self.writing(self._plan) as aside:
            stale = [name for name in own if not (self._ready / name).exists()]
            aside.write_text(json.dumps({"own": own, "stale": stale}))
        self._move_in()

    def remove(self) -> None:
        """Deletes a finished output's own files."""
        with self.claimed(), self.publishing():
            pass
        _prune([self._real])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if self._real.exists() and not (self._real.is_dir() if self.kind.marker else self._real.is_file()):
            wanted = "a folder" if self.kind.marker else self.kind.noun
            raise self._refusal(f"{self.path} already exists and isn't {wanted}")
        for each in self.inputs:
            if each.resolve().is_relative_to(self._root):
                raise self._own_input(each)
        made = [folder for folder in self._root.parents if not folder.exists()]
        lock = FileLock(self._root / "lock")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise self._refusal(f"Another command is writing {self.path}", "Wait, or choose") from None
        except OSError as error:
            raise self._refusal(f"Can't write {self.path} ({error.strerror})") from error
        try:
            if self._plan.exists():
                self._move_in()
            self._tidy()
            yield
        finally:
            self._tidy()
            # Windows can't delete an open file, and elsewhere only the lock's holder safely can.
            with suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()
            _prune([self._root, *made])

    def _own(self) -> list[str]:
        """The files of a finished output that is here now."""
        try:
            # An empty file, as mktemp leaves, holds nothing to lose.
            empty = self._real.is_file() and not self._real.stat().st_size
            names = {self._real.name} if empty else set(self.kind.files(self._real))
        except OSError, ValueError, LookupError, TypeError:
            return []
        inside = (n for n in names if (self._folder / n).parent.resolve().is_relative_to(self._folder))
        return sorted(name for name in inside if (self._folder / name).is_file())

    def _finished(self) -> bool:
        return any((self._folder / name).stat().st_size for name in self._own())

    def _has_work(self) -> bool:
        return self._identity.exists() and any(self.work.glob("*"))

    def _crowded(self) -> bool:
        others = (each for each in self._folder.rglob("*") if not each.is_relative_to(self._root))
        return not (self.kind.shares or self._own() or all(map(Path.is_dir, others)))

    def _check(self) -> None:
        own = self._own()
        for file in (self._folder / name for name in [*own, *self._names]):
            for each in filter(Path.exists, self.inputs):
                if file.exists() and (each.samefile(file) or each.samefile(file.parent)):
                    raise self._own_input(each)
        self._check_free(self._names, own, f"choose {self._another}")
        if not self._identity.exists() and self._crowded():
            raise self._refusal(f"{self.path} already exists, with files that aren't {self.kind.noun}")
        if self.overwrite or self.resume:
            return
        if self.resume is False and self._has_work():
            remedy = "Pass --resume to go on with it, --overwrite to start afresh, or"
            raise self._refusal(f"{self.path} was left unfinished", remedy)
        if self._finished():
            raise self._exists()

    def _check_free(self, names: Iterable[str], own: list[str], remedy: str) -> None:
        for name in names:
            if name not in own and os.path.lexists(path := self._folder / name):
                noun = f"part of {self.kind.noun}" if self.kind.marker else self.kind.noun
                raise CtrlkitError(f"{path} already exists and isn't {noun}. Move it, or {remedy}.")

    def _begin(self, identity: Identity) -> bool:
        saved = self.begun()
        if saved is None or self.resume is False or differences(saved, identity):
            if saved is not None and self._has_work() and not self.overwrite:
                self.check_same(saved, identity)
            if self._finished() and not self.overwrite:
                if self.kind.identity is None:
                    raise self._exists()
                self.check_same(self.kind.identity(self._real), identity)
                return True
            self._identity.unlink(missing_ok=True)
            self._tidy()
            self.scratch.mkdir()
            with self.writing(self._identity) as aside:
                aside.write_text(json.dumps(identity))
        for folder in (self.work, self.scratch):
            folder.mkdir(exist_ok=True)
        return False

    def _move_in(self) -> None:
        """Every step can be repeated, so the next command finishes a move that a kill cut short."""
        plan = json.loads(self._plan.read_bytes())
        names = [file.relative_to(self._ready).as_posix() for file in _files(self._ready)]
        self._check_free(names, plan["own"], "delete it, and repeat the command: the work is kept")
        markers = [name for name in (*plan["stale"], *names) if Path(name).name == self.kind.marker]
        for name in (*markers, *plan["stale"]):
            (self._folder / name).unlink(missing_ok=True)
        for name in sorted(names, key=markers.__contains__):
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._ready / name).replace(self._folder / name)
        _prune((self._folder / name).parent for name in plan["stale"] if "/" in name)
        self._identity.unlink(missing_ok=True)
        self._plan.unlink()

    def _tidy(self) -> None:
        """Work counts only beside its identity, and a finished copy only beside its plan."""
        kept = {self.work: self._identity.exists(), self._ready: self._plan.exists(), self.scratch: False}
        for folder in (folder for folder, keep in kept.items() if not keep):
            shutil.rmtree(folder, ignore_errors=True)

    def _refusal(self, cause: str, remedy: str = "Choose") -> CtrlkitError:
        return CtrlkitError(f"{cause}. {remedy} {self._another}.")

    def _exists(self) -> CtrlkitError:
        return self._refusal(f"{self.path} already exists", "Pass --overwrite to replace it, or")

    def _own_input(self, path: Path) -> CtrlkitError:
        return self._refusal(f"Writing {self.path} would replace its own input file or folder, {path}")


def digest(items: Iterable[Any]) -> str:
    """Stands in an identity for something too long to record."""
    found = hashlib.sha256()
    for item in items:
        found.update(json.dumps(item, sort_keys=True, default=str).encode())
    return found.hexdigest()


def differences(saved: Identity, identity: Identity) -> str:
    now = json.loads(json.dumps(identity))
    return ", ".join(key for key in saved if not key.startswith("_") and saved[key] != now.get(key))


def _files(path: Path) -> list[Path]:
    return [each for each in (path, *path.rglob("*")) if each.is_file()]


def _sync(path: Path) -> None:
    """A full disk or a lost server may only show when the bytes are forced out."""
    for each in _files(path):
        with each.open("r+b") as file:
            os.fsync(file.fileno())


def _prune(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
