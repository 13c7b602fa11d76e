"""`ctrlkit.json`, and the checks that a checkpoint passes before any weights load. No torch here."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from types import GenericAlias
from typing import Any, NamedTuple, get_origin

from ctrlkit.attributes.gauge import Gauge, check_bounds
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges, installed
from ctrlkit.core.dial import Dial, Goal, Target
from ctrlkit.errors import CtrlkitError, explaining

FORMAT_VERSION = 2
MANIFEST = "ctrlkit.json"
CONTROLS = "controls.safetensors"
GUIDE = "guide"
METHODS = (GUIDE, "feedback", "cie", "ruler", "prompt")
UNTUNED = "untuned"
"""The method of a base model that is run as it is."""
_ADAPTER = "adapter_model.safetensors"
_REMEDY = "Copy it again, or train again."
_HASH_LIMIT = 256 * 2**20

_PROBE_PROMPT = "Describe the harbor, its boats and the people who work there."
_PROBES = (
    "The boats came in at dawn, and everyone was glad to see them.",
    "It's a terrible, costly failure! Why didn't Dr. Ames warn us? \"Nobody asked,\" she said.",
    "Three things matter:\n\n1. Hydrodynamic efficiency (about 42%).\n2. A well-kept café.\n3. Good luck",
)


@dataclass(frozen=True)
class Manifest:
    base_model: str
    base_revision: str | None
    method: str
    adapter: bool
    dials: tuple[Dial, ...]
    template_variables: dict[str, Any]
    eos_ids: list[int]
    context_length: int
    longest_answer: int
    """In tokens. The default limit on an answer's length follows from it."""
    training: dict[str, Any]
    base_fingerprint: str | None = None
    """Of a base model that is a folder. One on the Hub is pinned by its revision."""
    fits: str | None = None
    """For guides: stands for the weights and tokenizer that they were trained on."""
    tokenizer_digest: str | None = None
    tuned_model: str | None = None
    """For guides on a fine-tuned checkpoint: its folder or Hub id."""
    tuned_digest: str | None = None
    tuned: Tuned | None = None
    """That checkpoint, once it has been opened."""

    def goals(self, controls: Mapping[str, Target], clamp: bool = False) -> list[Goal]:
        """In the checkpoint's order, whatever order they were given in."""
        names = [dial.name for dial in self.dials]
        for name in controls:
            if name not in names:
                raise CtrlkitError(f"This model has no control '{name}'. Its controls: {', '.join(names)}.")
        return [dial.goal(controls[dial.name], clamp) for dial in self.dials if dial.name in controls]


class Tuned(NamedTuple):
    manifest: Manifest
    folder: Path


_FIELDS = {name: kind for name, kind in Manifest.__annotations__.items() if name not in ("dials", "tuned")}


def guide_file(name: str) -> str:
    return f"{name}.guide.safetensors"


def write_manifest(manifest: Manifest, folder: Path) -> None:
    """Describes the files already in `folder`."""
    record = {name: getattr(manifest, name) for name in _FIELDS}
    record |= {
        "format_version": FORMAT_VERSION,
        "ctrlkit_version": metadata.version("ctrlkit"),
        "attributes": [describe(dial) for dial in manifest.dials],
        "files": {
            path.relative_to(folder).as_posix(): _fingerprint(path)
            for path in folder.rglob("*")
            if path.is_file() and path.suffix != ".md"
        },
    }
    (folder / MANIFEST).write_text(json.dumps(record, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def describe(dial: Dial) -> dict[str, Any]:
    record = {key: getattr(dial, key) for key in ("name", "bounds", "trained", "direction", "step")}
    record |= {"wide": dial.wide} if dial.wide else {}
    if gauge := dial.gauge:
        record["plugin"] = {
            "package": gauge.package,
            "version": gauge.version,
            "revision": gauge.revision,
            "settings": gauge.settings,
            "probes": [list(pair) for pair in zip(_PROBES, _probe(gauge, _PROBES), strict=True)],
        }
    return record


def read_record(folder: Path) -> dict[str, Any]:
    """`ctrlkit.json` as it is written. The files that it lists all lie inside the folder."""
    with _reading(folder):
        record = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if record["format_version"] > FORMAT_VERSION:
            raise CtrlkitError(f"{folder} was saved by a newer ctrlkit. Upgrade ctrlkit to open it.")
        for name, _ in record["files"].items():
            if not re.fullmatch(r"(additional_chat_templates/)?\w[\w.-]*", name):
                raise _damaged(folder, f"it lists the file {name!r}")
        for name, kind in _FIELDS.items():
            if not isinstance(record.get(name), get_origin(kind) if isinstance(kind, GenericAlias) else kind):
                raise _damaged(folder, f"its {name} is {record.get(name)!r}")
        if not all(isinstance(token, int) for token in record["eos_ids"]):
            raise _damaged(folder, f"its eos_ids are {record['eos_ids']!r}")
        return record


def check_files(folder: Path, record: dict[str, Any]) -> None:
    for name, fingerprint in record["files"].items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if _fingerprint(folder / name) != fingerprint:
            raise _damaged(folder, f"{name} is cut short or changed")
    # Without this file PEFT would read a pickle in its place.
    if record.get("adapter") and _ADAPTER not in record["files"]:
        raise _damaged(folder, f"{_ADAPTER} is missing")
    for path in filter(Path.exists, (folder / "config.json", folder / "adapter_config.json")):
        with _reading(folder, path.name):
            json.loads(path.read_bytes(), object_hook=partial(_refuse_code, path))


def _refuse_code(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """These make transformers or PEFT fetch a kernel, import a module or read a pickle."""
    for key, value in settings.items():
        if (
            (re.search("(attn|experts)_implementation", key) and value not in (None, "eager", "sdpa"))
            or (key == "megatron_core" and value != "megatron.core")
            or (key in ("megatron_config", "transformers_weights") and value is not None)
        ):
            raise CtrlkitError(f"{path} sets {key}, which could run code. Use a checkpoint that you trust.")
    return settings


def read_manifest(folder: Path, attributes: Iterable[Attribute] = ()) -> Manifest:
    """Also checks the files, and that each attribute is at hand and measures as it did in training."""
    given = {gauge.name: gauge for gauge in get_gauges(attributes)}
    record = read_record(folder)
    check_files(folder, record)
    with _reading(folder):
        if record["method"] not in METHODS:
            raise _damaged(folder, f"its method is {record['method']!r}")
        fields: dict[str, Any] = {name: record.get(name) for name in _FIELDS}
        dials = [_dial(each, given) for each in record["attributes"]]
        if record["method"] == GUIDE:
            dials = [_guided(*pair, folder, record) for pair in zip(dials, record["attributes"], strict=True)]
        return Manifest(dials=tuple(dials), **fields)


def _guided(dial: Dial, entry: dict[str, Any], folder: Path, record: dict[str, Any]) -> Dial:
    if guide_file(dial.name) not in record["files"] or dial.gauge is None or not record.get("fits"):
        raise _damaged(folder, f"it has no guide for '{dial.name}'")
    wide = check_bounds(entry["wide"], f"The checkpoint's dial '{dial.name}'") if "wide" in entry else None
    return replace(dial, wide=wide, guide=folder / guide_file(dial.name))


def _reading(folder: Path, name: str = MANIFEST) -> AbstractContextManager[None]:
    failure = f"The checkpoint in {folder} is damaged: {name} can't be read"
    return explaining(failure, _REMEDY, ValueError, LookupError, TypeError, AttributeError)


def _damaged(folder: Path, cause: str) -> CtrlkitError:
    return CtrlkitError(f"The checkpoint in {folder} is damaged ({cause}). {_REMEDY}")


def _fingerprint(path: Path) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        # Line endings may change in transit, as git does on Windows.
        return {"sha256": hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()}
    size = path.stat().st_size
    if size > _HASH_LIMIT:
        return {"bytes": size}
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _probe(gauge: Gauge, texts: Sequence[str]) -> list[float | None]:
    # Words stand in for tokens, so that a probe needs no model.
    return gauge.with_tokenizer(str.split).measure_all(texts, [_PROBE_PROMPT] * len(texts))


def _dial(record: dict[str, Any], given: Mapping[str, Gauge]) -> Dial:
    name, plugin = record["name"], record.get("plugin")
    dial = Dial(name, tuple(record["bounds"]), tuple(record["trained"]), record["direction"], record["step"])
    check_bounds(dial.bounds, f"The checkpoint's dial '{name}'")
    (least, most), step = dial.trained, 1 if dial.step is None else dial.step
    if not (isinstance(name, str) and most - least >= 0 and step > 0 and dial.direction in (-1, 0, 1)):
        raise ValueError(f"it holds {dial}")
    if plugin is None:
        return dial
    if name not in given and name not in installed().gauges:
        remedy = f"Install the plugin {plugin['package']}" if plugin["package"] else "Install it as a plugin"
        missing = (
            f"This checkpoint needs the attribute '{name}', which isn't installed. {remedy}, or pass the "
            "object: ControlledModel.from_pretrained(..., attributes=[...])."
        )
        raise CtrlkitError("\n".join([missing, *installed().problems]))
    gauge = (given.get(name) or installed().get(name)).configured(plugin["settings"])
    if gauge.revision > plugin.get("revision", 0):
        return replace(dial, gauge=gauge)
    texts, before = zip(*plugin["probes"], strict=True)
    for text, then, now in zip(texts, before, _probe(gauge, texts), strict=True):
        # The margin lets a neural measure differ a little between devices.
        if then != now and (
            None in (then, now) or not math.isclose(then, now or 0, abs_tol=1e-4 * dial.span)
        ):
            version = f"{plugin['package']} {plugin['version']}" if plugin["package"] else "the attribute"
            raise CtrlkitError(
                f"{gauge} now measures differently: {now} where training got {then}, for {text[:40]!r}. "
                f"Go back to {version} as it was then, or train again."
            )
    return replace(dial, gauge=gauge)
