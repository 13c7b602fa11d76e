"""`build`: from sources to a folder that `train` and `evaluate` read."""

import json
import logging
import os
import random
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.core.dial import number_text, plain_number
from ctrlkit.core.language import languages
from ctrlkit.core.terminal import progress
from ctrlkit.data.building.bins import DEFAULT_BINS, MAX_BINS, Bins, Values
from ctrlkit.data.building.evaluation_sets import HeldOut, read_evaluation_set, without_length_sentence
from ctrlkit.data.building.filters import CODING_FILTERS
from ctrlkit.data.building.folder import BUILD, FORMAT, MANIFEST, RANGE, TRAIN, VALIDATION, write_records
from ctrlkit.data.building.meter import Meter
from ctrlkit.data.building.pool import Pool
from ctrlkit.data.building.selection import Selection
from ctrlkit.data.building.sources import MS_MARCO, MS_MARCO_TERMS, PAPER_SOURCES, RowSource
from ctrlkit.data.measuring import as_record
from ctrlkit.data.reading import Source
from ctrlkit.data.records import MAX_BYTES, MAX_ROWS
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError, check_count, explaining
from ctrlkit.store.output import Output

logger = logging.getLogger(__name__)

MAX_VALIDATION_ROWS = 100_000
Location = str | os.PathLike[str]


def build(
    sources: Sequence[Source] = PAPER_SOURCES,
    output: Location = "data/verbosityctrl",
    *,
    attribute: str | Attribute = "word_count",
    evaluation: Sequence[Location] = (),
    rows: int | None = None,
    validation_rows: int | None = None,
    bins: int = DEFAULT_BINS,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    attribute_settings: Mapping[str, Mapping[str, Any]] | None = None,
    language: str = "en",
    coding_filter: str = "paper",
    columns: Columns | None = None,
    split: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the splits to `output`, and returns the manifest. docs/building-data.md has the details."""
    if not sources or any(isinstance(each, str | os.PathLike) for each in (sources, evaluation)):
        raise CtrlkitError('Give the sources and the evaluation sets as lists, such as ["dolly.jsonl"].')
    check_count("make {} training rows", rows, 1, MAX_ROWS)
    check_count("make {} validation rows", validation_rows, 1, MAX_VALIDATION_ROWS)
    check_count("make {} bins", bins, 1, MAX_BINS)
    if language not in ("any", *languages()):
        raise CtrlkitError(f"Can't detect the language '{language}'. Use any, {', '.join(languages())}.")
    if coding_filter not in CODING_FILTERS:
        raise CtrlkitError(f"There is no coding filter '{coding_filter}'. Use {', '.join(CODING_FILTERS)}.")
    [gauge] = get_gauges([attribute], attribute_settings)
    meter = Meter(gauge, bounds, workers)
    sets = [(os.fspath(each), read_evaluation_set(each, columns)) for each in evaluation]
    copies, evaluation_entries = _evaluation_copies(sets, meter)
    names = [TRAIN, VALIDATION, RANGE, *copies, MANIFEST]
    folder = Output(output, BUILD, names=names, inputs=[*sources, *evaluation], overwrite=overwrite)
    folder.check()
    held_out = HeldOut(row for _, found in sets for row in found)
    opened = [RowSource(source, columns, split) for source in sources]
    if any(source.schema == MS_MARCO for source in opened):
        logger.warning(MS_MARCO_TERMS)

    with (
        explaining(f"Can't keep rows in {output}", "Check its free space.", sqlite3.OperationalError),
        folder.claimed(),
        folder.publishing() as aside,
        closing(sqlite3.connect(folder.scratch / "pool")) as database,
    ):
        pool, entries, ends = Pool(database, seed, coding_filter), list[dict[str, Any]](), []
        for source in opened:
            items = progress(source, f"Reading {Path(source.name).name}", 0, "row")
            read = pool.add(items, held_out, meter)
            terms = {"terms": MS_MARCO_TERMS} if source.schema == MS_MARCO else {}
            entries.append({"name": source.name, "schema": source.schema, **terms, "read": read})
            ends.append(len(pool))
        values = pool.values
        grid = Bins.over((meter.lower, meter.upper), bins, values)
        chosen = Selection(pool, grid, language, rows, validation_rows, meter)
        dropped = {reason: n for reason, n in {**pool.dropped, **chosen.dropped}.items() if n}
        if not len(chosen.train):
            raise _nothing_left(dropped, len(chosen.validation))

        files = {}
        for name, ids in ((TRAIN, chosen.train), (VALIDATION, chosen.validation)):
            random.Random(seed).shuffle(ids)  # type: ignore[arg-type]
            origins = np.searchsorted(ends, ids, side="right")
            records = (
                as_record(row) | {gauge.name: plain_number(float(value)), "source": Path(opened[i].name).name}
                for row, value, i in zip(pool.rows(ids), values[ids], origins, strict=True)
            )
            files[name] = write_records(aside / name, records)
            for entry, count in zip(entries, np.bincount(origins, minlength=len(ends)), strict=True):
                entry[Path(name).stem] = int(count)
        requests = _range_rows(list(pool.rows(chosen.validation)), gauge.name, grid.targets)
        for name, found in {RANGE: requests, **copies}.items():
            files[name] = write_records(aside / name, map(as_record, found))
        manifest = {
            "format": FORMAT,
            "attribute": {
                "name": gauge.name,
                "bounds": [meter.lower, meter.upper],
                "settings": gauge.settings,
                "package": gauge.package,
                "version": gauge.version,
            },
            "options": {
                "rows": rows,
                "validation_rows": validation_rows,
                "bins": bins,
                "language": language,
                "coding_filter": coding_filter,
                "columns": {key: name for key, name in vars(columns or Columns()).items() if name},
                "split": split,
                "seed": seed,
            },
            "versions": {name: metadata.version(name) for name in ("ctrlkit", "langdetect")},
            "sources": entries,
            "evaluation": evaluation_entries,
            "read": sum(entry["read"] for entry in entries),
            "dropped": dropped,
            "language_checks": chosen.language_checks,
            "bins": _bin_entries(grid, values, chosen),
            "targets": grid.targets,
            "files": files,
        }
        (aside / MANIFEST).write_bytes(json.dumps(manifest, indent=2).encode() + b"\n")
    _warn(manifest, values[chosen.train], folder.path / TRAIN)
    return manifest


def _evaluation_copies(sets: list[tuple[str, list[Row]]], meter: Meter) -> tuple[dict[str, Any], list[Any]]:
    """The rows that can be asked within the bounds, by file name, and each set's entry in the manifest."""
    copies, entries = dict[str, list[Row]](), []
    for name, found in sets:
        rows = [r if meter.gauge.name in (r.controls or {}) else replace(r, controls=None) for r in found]
        asked = zip(rows, meter.asked(rows), strict=True)
        rows = [row for row, value in asked if value is None or meter.lower <= value <= meter.upper]
        stem = re.sub(r"[^\w.-]", "-", re.sub(r"(\.[A-Za-z]+)+$", "", Path(name).name))
        forms = {f"evaluation/{stem}.jsonl": rows} if rows else {}
        if (bare := list(map(without_length_sentence, rows))) != rows:
            forms[f"evaluation/{stem}-no-length.jsonl"] = bare
        for file in forms.keys() & copies.keys():
            raise CtrlkitError(f"Two evaluation sets would be written to {file}. Rename one.")
        copies |= forms
        outside = len(found) - len(rows)
        entries.append({"name": name, "read": len(found), "outside_bounds": outside, "files": list(forms)})
        if outside:
            logger.info("%s: %d rows are outside the bounds, and left out of its copy.", name, outside)
    return copies, entries


def _range_rows(rows: Sequence[Row], name: str, targets: Sequence[float]) -> Iterator[Row]:
    for messages in {json.dumps(row.messages): row.messages for row in rows}.values():
        yield from (Row(messages, None, controls={name: target}) for target in targets)


def _bin_entries(grid: Bins, values: Values, chosen: Selection) -> list[dict[str, Any]]:
    counts = map(grid.counts, (values, values[chosen.train], values[chosen.validation]))
    keys = ("bin", "candidates", "train", "validation")
    return [dict(zip(keys, cells, strict=True)) for cells in zip(grid.labels, *counts, strict=True)]


def _nothing_left(dropped: Mapping[str, int], validation_rows: int) -> CtrlkitError:
    counts = {**dropped, "taken for validation": validation_rows}
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items() if count)
    return CtrlkitError(
        f"No row is left to train on ({reasons}). "
        "Add sources, or change --language, --coding-filter, --bounds or --validation-rows."
    )


def _warn(manifest: Mapping[str, Any], trained: Values, path: Path) -> None:
    asked, entries = manifest["options"]["rows"], manifest["bins"]
    if empty := [entry["bin"] for entry in entries if not entry["train"]]:
        logger.warning("No training row lies in %s. Narrow --bounds, or add sources.", ", ".join(empty))
    if asked is None and manifest["dropped"].get("bin is full", 0) > len(trained):
        each = max(entry["train"] for entry in entries)
        logger.info("The scarcest bin holds every bin to %d rows. For more, less evenly, pass --rows.", each)
    if asked is not None and len(trained) < asked:
        logger.warning("The sources hold only %d of the %d rows asked for.", len(trained), asked)
    if beyond := [number_text(t, 6) for t in manifest["targets"] if not trained.min() <= t <= trained.max()]:
        logger.warning(
            "The training rows don't reach the range set's targets %s. Evaluate it with --clamp, "
            "or they count as misses.",
            ", ".join(beyond),
        )
    if len(trained) > MAX_ROWS or path.stat().st_size > MAX_BYTES:
        logger.warning("%s is larger than `ctrlkit train` reads. Build fewer with --rows.", path)
