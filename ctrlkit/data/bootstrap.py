"""Training rows from prompts alone: sample the base model, measure, and keep answers that contrast."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrlkit.attributes.gauge import Gauge, check_new_bounds
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.controlled import ControlledModel
from ctrlkit.core.defaults import SMALL_MODEL
from ctrlkit.core.dial import range_text
from ctrlkit.core.messages import user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.data.answers import answer_each
from ctrlkit.data.balancing import contrasting
from ctrlkit.data.measuring import answer_text, as_record, measure_rows
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.lines import Journal, write_lines
from ctrlkit.store.output import Output, digest

logger = logging.getLogger(__name__)

# A model's usual answers are much alike, so each sample is nudged another way. Rows keep the bare prompt.
_NUDGES = ["", *Path(__file__).with_name("nudges.txt").read_text("utf-8").splitlines()]


def bootstrap(
    attributes: Sequence[str | Attribute],
    prompts: Source,
    output: str | os.PathLike[str],
    *,
    model: str = SMALL_MODEL,
    samples: int = 8,
    keep: int = 3,
    max_tokens: int = 320,
    temperature: float = 0.7,
    seed: int = 0,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    attribute_settings: Mapping[str, Mapping[str, Any]] | None = None,
    columns: Columns | None = None,
    split: str | None = None,
    overwrite: bool = False,
    **model_options: Any,
) -> Path:
    """Writes rows that `train` reads. Samples are saved beside `output`, so a rerun resumes."""
    place = Output(output, inputs=[prompts, model], overwrite=overwrite)
    if place.path.suffix.lower() != ".jsonl":
        raise CtrlkitError(f"The rows are written as JSON lines. End the name of {output} in .jsonl.")
    place.check()
    if not 1 <= keep <= samples <= 1024:
        raise CtrlkitError(f"Can't keep {keep} of {samples} samples. Keep at least 1, of at most 1,024.")
    gauges, bounds = get_gauges(attributes, attribute_settings), bounds or {}
    check_new_bounds(bounds, [gauge.name for gauge in gauges])
    rows = read_rows(prompts, columns, split=split, need="prompt")
    template = Request("", decoding="single-pass", temperature=temperature, top_p=0.9, max_tokens=max_tokens)
    requests = [
        replace(template, prompt=nudged(row, i), seed=(seed * len(rows) + index) * samples + i)
        for index, row in enumerate(rows)
        for i in range(samples)
    ]
    with place.claimed({"prompts or settings": digest([model, *map(vars, requests)])}):
        base = ControlledModel.from_base(model, **model_options)
        gauges = [gauge.with_tokenizer(base.conditioner.encoder.encode_text) for gauge in gauges]
        outcomes = answer_each(base, requests, Journal(place.work / "answers.jsonl"))
        texts = _finished_texts(outcomes, rows, samples)
        found = {(i // samples, text): Row(rows[i // samples].messages, text) for i, text in enumerate(texts)}
        kept = _select({key: row for key, row in found.items() if answer_text(row)}, keep, gauges, bounds)
        with place.publishing() as ready:
            write_lines(ready, kept)
    logger.info("Kept %d of %d model-written answers in %s.", len(kept), len(texts), output)
    for gauge in gauges:
        values = [record[gauge.name] for record in kept]
        logger.info("  %s covers %s.", gauge.name, range_text(min(values), max(values)))
    return place.path


def nudged(row: Row, index: int) -> Any:
    content = f"{user_text(row.messages)}\n\n{_NUDGES[index % len(_NUDGES)]}"
    return [*row.messages[:-1], {"role": "user", "content": content.rstrip()}]


def _finished_texts(outcomes: Iterable[Result | CtrlkitError], rows: list[Row], samples: int) -> list[str]:
    """Each sample's text, or nothing where the model didn't finish, which would teach cut endings."""
    texts, failed, cut = [], dict[int, str](), 0
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Result):
            cut += outcome.finish_reason != "stop"
        else:
            failed.setdefault(index // samples, f"Row {rows[index // samples].number}: {outcome}")
        texts.append(outcome.text if isinstance(outcome, Result) and outcome.finish_reason == "stop" else "")
    if failed:
        first = failed[min(failed)]
        logger.warning("%d of %d prompts couldn't be answered. %s", len(failed), len(rows), first)
    if cut:
        logger.info("Dropped %d answers that didn't finish within --max-tokens.", cut)
    return texts


def _select(
    candidates: Mapping[tuple[int, str], Row], keep: int, gauges: list[Gauge], bounds: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """`candidates` are by their prompt's index and their text, so that a repeated answer counts once."""
    rows, groups = list(candidates.values()), [index for index, _ in candidates]
    measured = measure_rows(rows, gauges)
    values = np.array([[each[gauge.name] for each in measured] for gauge in gauges], dtype=float).T
    lower, upper = np.array([bounds.get(gauge.name, gauge.bounds) for gauge in gauges]).T
    positions = (values - lower) / (upper - lower)
    if not len(usable := np.flatnonzero(((positions >= 0) & (positions <= 1)).all(axis=1))):
        raise CtrlkitError("No sample finished inside the bounds. Widen --bounds, or raise --max-tokens.")
    chosen = usable[contrasting(positions[usable], [groups[i] for i in usable], keep)]
    return [as_record(rows[i]) | measured[i] for i in chosen]
