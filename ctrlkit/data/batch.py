"""A file of requests in, a file of results out."""

import json
import logging
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrlkit.core.messages import as_prompt
from ctrlkit.core.request import Request
from ctrlkit.core.terminal import progress
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.errors import CtrlkitError, at_row
from ctrlkit.store.manifest import Manifest

logger = logging.getLogger(__name__)


def answer_file(
    manifest: Manifest,
    folder: Path,
    source: Source,
    output: str | os.PathLike[str] | None,
    template: Request,
    overwrite: bool = False,
    **model_options: Any,
) -> None:
    """Every row is checked before weights load, and each result is written as soon as its turn comes.

    A row's own controls win over the template's.
    """
    rows = read_rows(source, need="prompt")
    if output is not None and Path(output).is_file() and Path(output).stat().st_size:
        if isinstance(source, str | os.PathLike) and Path(source).resolve() == Path(output).resolve():
            raise CtrlkitError("--output is the input file. Give the results a file of their own.")
        if not overwrite:
            raise CtrlkitError(f"{output} already exists. Pass --overwrite, or another --output.")
    requests = []
    for index, row in enumerate(rows):
        controls: dict[str, Any] = {**template.controls, **(row.controls or {})}
        seed = None if template.seed is None else template.seed + index
        requests.append(replace(template, prompt=as_prompt(row.messages), controls=controls, seed=seed))
        with at_row(row.number):
            manifest.goals(controls, template.clamp)

    from ctrlkit.controlled import ControlledModel

    model = ControlledModel(manifest, folder, **model_options)
    for row, request in zip(rows, requests, strict=True):
        with at_row(row.number):
            model.prepare(request)
    model.load()
    if output is not None:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
    missed = 0
    with nullcontext(sys.stdout) if output is None else open(output, "w", encoding="utf-8") as file:
        outcomes = progress(model.generate_each(requests), "Answering", len(rows), "answer")
        for outcome, row in zip(outcomes, rows, strict=True):
            with at_row(row.number):
                if isinstance(outcome, CtrlkitError):
                    raise outcome
            missed += bool(outcome.missed)
            print(json.dumps(outcome.to_dict(), ensure_ascii=False), file=file, flush=True)
    logger.info("Answered %d rows in %s mode. %d missed a target.", len(rows), template.decoding, missed)
