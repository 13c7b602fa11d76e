"""Opens one checkpoint, or several whose dials were trained apart."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.errors import CtrlkitError, at
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import GUIDE, Manifest, Tuned, read_manifest, read_record
from ctrlkit.store.output import digest

Source = str | os.PathLike[str]
MAX_CHECKPOINTS = 64


def tuned_digest(folder: Path) -> str:
    """Stands for a fine-tuned checkpoint's weights and tokenizer, wherever it is copied to."""
    return digest([read_record(folder)["files"]])


def open_checkpoints(
    sources: Source | Sequence[Source],
    attributes: Iterable[Attribute] = (),
    revision: str | None = None,
    token: str | None = None,
) -> tuple[Manifest, Path]:
    """A manifest with every dial, and the first checkpoint's folder."""
    sources, attributes = [sources] if isinstance(sources, str | os.PathLike) else sources, list(attributes)
    if not 0 < len(sources) <= MAX_CHECKPOINTS:
        raise CtrlkitError(f"That is {len(sources)} checkpoints. Give from 1 to {MAX_CHECKPOINTS}.")
    if revision and len(sources) > 1:
        raise CtrlkitError("Each checkpoint has its own revision. Write them as OWNER/NAME@REVISION.")
    folders = [locate(source, revision, token) for source in sources]
    opened = [(read_manifest(folder, attributes), folder) for folder in folders]
    guides = [(manifest, folder) for manifest, folder in opened if manifest.method == GUIDE]
    tuned = [Tuned(manifest, folder) for manifest, folder in opened if manifest.method != GUIDE]
    if len(tuned) > 1:
        raise CtrlkitError(
            f"{tuned[0].folder} and {tuned[1].folder} are each a fine-tuned model, so they can't combine. "
            "Train both dials in one run, or train guides."
        )
    if not guides:
        return opened[0]
    _check_together(guides)
    first, folder = guides[0]
    if first.tuned_model and not tuned:
        with at(f"The dials in {folder} need the fine-tuned model that they were trained on"):
            found = locate(first.tuned_model, token=token)
            tuned = [Tuned(read_manifest(found, attributes), found)]
    if tuned and tuned_digest(tuned[0].folder) != first.tuned_digest:
        raise CtrlkitError(
            f"The dial {_names(first)} in {folder} wasn't trained on the model that is now in "
            f"{tuned[0].folder}. Train it again, with --model {tuned[0].folder}."
        )
    dials = {dial.name: dial for each in tuned for dial in each.manifest.dials}
    dials |= {dial.name: dial for manifest, _ in guides for dial in manifest.dials}
    longest = max(manifest.longest_answer for manifest, _ in opened)
    whole = replace(first, dials=tuple(dials.values()), longest_answer=longest, tuned=next(iter(tuned), None))
    return whole, folders[0]


def _check_together(guides: Sequence[tuple[Manifest, Path]]) -> None:
    (first, home), owners = guides[0], dict[str, Path]()
    for manifest, folder in guides:
        if manifest.fits != first.fits:
            raise CtrlkitError(
                f"The dial {_names(manifest)} in {folder} is for {_model(manifest)}, whose weights or "
                f"tokenizer differ from those of {_model(first)}, for {_names(first)} in {home}. "
                "Train them on one model."
            )
        for dial in manifest.dials:
            if dial.name in owners:
                raise CtrlkitError(
                    f"{owners[dial.name]} and {folder} both have a dial '{dial.name}'. Keep one."
                )
            owners[dial.name] = folder


def _names(manifest: Manifest) -> str:
    return " and ".join(f"'{dial.name}'" for dial in manifest.dials)


def _model(manifest: Manifest) -> str:
    return manifest.tuned_model or manifest.base_model
