"""Training rows from prompts alone: sample the base model, measure, and keep answers that contrast."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrlkit.attributes.gauge import Gauge, check_new_bounds
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.core.defaults import DEFAULT_MODEL
from ctrlkit.core.dial import Dial, plain_number
from ctrlkit.core.messages import as_prompt, user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.core.terminal import progress
from ctrlkit.data.balancing import contrasting
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError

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
    """Writes rows that `train` reads. Samples are logged beside `output`, so a rerun resumes."""
    output = Path(output)
    if output.suffix.lower() != ".jsonl":
        raise CtrlkitError(f"The rows are written as JSON lines. End the name of {output} in .jsonl.")
    if output.exists() and not overwrite:
        raise CtrlkitError(f"{output} already exists. Pass --overwrite, or another --output.")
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
    log = output.with_name(output.name + ".samples")
    texts = _sample(requests, model, log, overwrite, model_options)
    kept = _select(rows, texts, samples, keep, dials)
    with (aside := output.with_name(output.name + ".tmp")).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in kept)
    aside.replace(output)
    log.unlink()
    logger.info("Kept %d of %d model-written answers in %s.", len(kept), len(texts), output)
    for dial in dials:
        values = [record[dial.name] for record in kept]
        logger.info("  %s covers %g to %g.", dial.name, min(values), max(values))
    return output


def _nudged(row: Row, index: int) -> Any:
    content = f"{user_text(row.messages)}\n\n{_NUDGES[index % len(_NUDGES)]}"
    return [*row.messages[:-1], {"role": "user", "content": content.rstrip()}]


def _sample(requests: list[Request], name: str, log: Path, overwrite: bool, options: Any) -> list[str]:
    """Each request's text, or nothing where the model didn't finish, which would teach cut endings."""
    identity = hashlib.sha256(repr((name, requests)).encode()).hexdigest().encode()
    # A kill can leave half a line at the end. Splitting on newlines leaves it as the last piece.
    *lines, _ = log.read_bytes().split(b"\n") if log.exists() else [b""]
    if lines and lines[0] != identity:
        if not overwrite:
            raise CtrlkitError(
                f"{log} is from other prompts or settings. Repeat that command, or pass --overwrite."
            )
        lines = []
    texts = [json.loads(line) for line in lines[1:]]
    if len(texts) == len(requests):
        return texts

    from ctrlkit.controlled import ControlledModel

    model = ControlledModel.from_base(name, **options)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab", buffering=0) as file:
        file.truncate(sum(len(line) + 1 for line in lines))
        file.write(b"" if lines else identity + b"\n")
        outcomes = model.generate_each(requests[len(texts) :])
        for outcome in progress(outcomes, "Sampling", len(requests), "answer", initial=len(texts)):
            finished = isinstance(outcome, Result) and outcome.finish_reason == "stop"
            texts.append(outcome.text if finished else "")
            file.write(json.dumps(texts[-1]).encode() + b"\n")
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
