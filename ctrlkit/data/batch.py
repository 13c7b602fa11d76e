"""A file of requests in, a file of results out. No torch here, so every row is checked at once."""

import csv
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrlkit.core.dial import Goal
from ctrlkit.core.request import Request, Result
from ctrlkit.data.answers import answer_each, failure
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.data.requests import row_request, with_columns
from ctrlkit.data.rows import Columns
from ctrlkit.errors import at_row, explaining
from ctrlkit.store.lines import DELIMITERS, Journal, cell, read_lines, write_lines, write_table
from ctrlkit.store.manifest import Manifest
from ctrlkit.store.output import FILE, Identity, Output, digest
from ctrlkit.store.runs import model_inputs

if TYPE_CHECKING:
    from ctrlkit.controlled import ControlledModel

logger = logging.getLogger(__name__)

Record = Mapping[str, Any]


class Batch:
    def __init__(
        self,
        manifest: Manifest,
        folder: Path,
        source: Source,
        template: Request,
        *,
        columns: Columns | None = None,
        split: str | None = None,
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        resume: bool = False,
    ) -> None:
        """A row's own controls and options win over the template's. With no `output`, results are printed."""
        kind, inputs = replace(FILE, identity=_identity), [source, *model_inputs(manifest, folder)]
        self._output = None
        if output is not None:
            self._output = Output(output, kind, inputs=inputs, overwrite=overwrite, resume=resume)
            self._output.check()
        self._rows = read_rows(source, columns, split=split, need="prompt", extras=True)
        self._names = [dial.name for dial in manifest.dials]
        self._requests: list[Request] = []
        self._goals: list[list[Goal]] = []
        for index, row in enumerate(self._rows):
            with at_row(row.number):
                self._requests.append(request := row_request(row, index, template, self._names))
                self._goals.append(manifest.goals(request.controls, request.clamp))

    def answer(self, model: ControlledModel) -> int:
        """Returns how many rows failed. Each of those has its error in its result."""
        for row, request in zip(self._rows, self._requests, strict=True):
            with at_row(row.number):
                model.prepare(request)
        if not (output := self._output):
            failed = 0
            for record in self._records(model, Journal(None)):
                print(json.dumps(record, ensure_ascii=False), flush=True)
                failed += "error" in record
            return failed
        asked = (
            {"prompt": r.prompt, "decoding": r.decoding, "controls": {g.dial.name: g.asked for g in goals}}
            for r, goals in zip(self._requests, self._goals, strict=True)
        )
        identity = {
            "prompts or targets": _asked(map(_flat, asked)),
            "options": digest(map(vars, self._requests)),
            "model": model.digest,
        }
        with output.claimed(identity) as finished:
            if finished:
                logger.info("%s already holds a result for each of these rows.", output.path)
                return sum(bool(record.get("error")) for record in _read_back(output.path))
            records = list(self._records(model, Journal(output.work / "answers.jsonl")))
            with output.publishing() as ready:
                if ready.suffix.lower() in DELIMITERS:
                    write_table(ready, [*map(_flat, records)])
                else:
                    write_lines(ready, records)
        return sum("error" in record for record in records)

    def _records(self, model: ControlledModel, journal: Journal) -> Iterator[Record]:
        missed = 0
        for i, result in enumerate(answer_each(model, self._requests, journal)):
            if not isinstance(result, Result):
                logger.warning("Row %d: %s", self._rows[i].number, result)
                result = failure(self._names, self._requests[i], self._goals[i], result)
            missed += bool(result.missed)
            yield with_columns(result.to_dict(), self._rows[i], self._names)
        modes = " or ".join(sorted({request.decoding for request in self._requests}))
        logger.info("Answered %d rows in %s mode. %d missed a target.", len(self._rows), modes, missed)


def _flat(record: Record) -> Record:
    """A table has a column for each dial's target and value, such as `achieved.word_count`."""
    cells: dict[str, Any] = {}
    for key, value in record.items():
        if key in ("controls", "achieved"):
            cells |= {f"{key}.{name}": each for name, each in value.items()}
        else:
            cells[key] = ", ".join(value) if key == "missed" else value
    return cells


def _read_back(path: Path) -> Sequence[Record]:
    with explaining(f"{path} holds no results to resume", "Choose another --output."):
        if path.suffix.lower() not in DELIMITERS:
            return [_flat(record) for record in read_lines(path)]
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter=DELIMITERS[path.suffix.lower()]))


def _identity(path: Path) -> Identity:
    """A finished file says what was asked, though not of which model or with which options."""
    return {"prompts or targets": _asked(_read_back(path))}


def _asked(records: Iterable[Record]) -> str:
    """The same for a record as for its row in a table."""
    return digest(
        {
            key: str(cell(value)).lstrip("'")
            for key, value in record.items()
            if str(key).partition(".")[0] in ("prompt", "decoding", "controls") and value != ""
        }
        for record in records
    )
