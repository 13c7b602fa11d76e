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
from ctrlkit.core.defaults import DEFAULT_MODEL
from ctrlkit.core.dial import Dial, plain_number
from ctrlkit.core.messages import as_prompt, user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.data.answers import answer_each
from ctrlkit.data.balancing import contrasting
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.lines import Journal, write_lines
from ctrlkit.store.output import Output, digest

logger = logging.getLogger(__name__)

# A model's usual answers are much alike, so each sample is nudged another way. Rows keep the bare prompt.
_NUDGES = (
    "",
    "Answer in one short sentence.",
    "Answer in simple words, for a young child.",
    "Answer briefly and formally, as an expert would.",
    "Answer in a few cheerful sentences.",
    "Answer in a few critical sentences.",
    "Answer in one detailed paragraph.",
    "Answer with a short list.",
)


def bootstrap(
    attributes: Sequence[str | Attribute],
    prompts: Source,
    output: str | os.PathLike[str],
    *,
    model: str = DEFAULT_MODEL,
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
    dials = [Dial(g.name, bounds.get(g.name, g.bounds), g.bounds, gauge=g) for g in gauges]
    rows = read_rows(prompts, columns or Columns(), split=split, need="prompt")
    template = Request("", decoding="single-pass", temperature=temperature, top_p=0.9, max_tokens=max_tokens)
    requests = [
        replace(template, prompt=_nudged(row, i), seed=(seed * len(rows) + index) * samples + i)
        for index, row in enumerate(rows)
        for i in range(samples)
    ]
    with place.claimed({"prompts or settings": digest([model, *map(vars, requests)])}):
        base = ControlledModel.from_base(model, **model_options)
        outcomes = answer_each(base, requests, Journal(place.work / "answers.jsonl"))
        texts = _finished_texts(outcomes, rows, samples)
        kept = _select(rows, texts, samples, keep, dials)
        with place.publishing() as ready:
            write_lines(ready, kept)
    logger.info("Kept %d of %d model-written answers in %s.", len(kept), len(texts), output)
    for dial in dials:
        values = [record[dial.name] for record in kept]
        logger.info("  %s covers %g to %g.", dial.name, min(values), max(values))
    return place.path


def _nudged(row: Row, index: int) -> Any:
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
        logger.warning(
            "%d of %d prompts couldn't be answered. %s", len(failed), len(rows), failed[min(failed)]
        )
    if cut:
        logger.info("Dropped %d answers that didn't finish within --max-tokens.", cut)
    return texts


def _select(
    rows: list[Row], texts: list[str], samples: int, keep: int, dials: list[Dial]
) -> list[dict[str, Any]]:
    candidates = list({(i // samples, text): None for i, text in enumerate(texts) if text})
    answers, prompts = [text for _, text in candidates], [user_text(rows[i].messages) for i, _ in candidates]
    gauges: list[Gauge] = [dial.gauge for dial in dials if dial.gauge]
    values = np.array([gauge.measure_all(answers, prompts) for gauge in gauges], dtype=float).T
    lower, upper = np.array([dial.bounds for dial in dials]).T
    positions = (values - lower) / (upper - lower)
    usable = np.flatnonzero(((positions >= 0) & (positions <= 1)).all(axis=1))
    if not len(usable):
        raise CtrlkitError(
            "No sample was finished and inside the bounds. Widen --bounds, or raise --max-tokens."
        )
    chosen = usable[contrasting(positions[usable], [candidates[i][0] for i in usable], keep)]
    records = []
    for i in chosen:
        prompt, answer = as_prompt(rows[candidates[i][0]].messages), answers[i]
        text: dict[str, Any] = {"instruction": prompt, "answer": answer}
        if not isinstance(prompt, str):
            text = {"messages": [*rows[candidates[i][0]].messages, {"role": "assistant", "content": answer}]}
        records.append(
            text | {dial.name: plain_number(float(v)) for dial, v in zip(dials, values[i], strict=True)}
        )
    return records
