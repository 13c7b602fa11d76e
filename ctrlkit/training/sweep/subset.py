"""The rows that a sweep trains on, and the rows that it selects on, both drawn from the training data."""

import json
import random
from collections.abc import Iterator, Sequence

from ctrlkit.attributes.gauge import BATCH_SIZE, Gauge
from ctrlkit.core.messages import user_text
from ctrlkit.data.measuring import answer_text, measure_rows
from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError
from ctrlkit.training.settings import TrainingSettings


def draw_subset(
    settings: TrainingSettings, gauges: Sequence[Gauge], rows: int, selection_rows: int
) -> tuple[list[Row], list[Row]]:
    """Training rows and selection rows, at random, with no prompt in both."""
    named = settings.prompt_column, settings.answer_column, settings.context_column
    source = read_rows(settings.data, Columns(*named, tuple(settings.label_columns)), split=settings.split)
    random.Random(settings.seed).shuffle(source)
    training: list[Row] = []
    selection: dict[str, Row] = {}
    for row in _usable(source, gauges, settings):
        prompt = " ".join(user_text(row.messages).casefold().split())
        if len(selection) < selection_rows:
            selection.setdefault(prompt, row)
        elif prompt not in selection:
            training.append(row)
            if len(training) == rows:
                break
    if not training:
        raise CtrlkitError(
            f"The data has {len(selection):,} different prompts with an answer inside the bounds, which "
            "leaves none to train on. Lower --selection-rows, or use more data."
        )
    return training, list(selection.values())


def as_jsonl(rows: Sequence[Row]) -> str:
    records = (
        {"messages": [*row.messages, {"role": "assistant", "content": row.answer}], **row.labels}
        for row in rows
    )
    return "".join(json.dumps(record) + "\n" for record in records)


def _usable(rows: Sequence[Row], gauges: Sequence[Gauge], settings: TrainingSettings) -> Iterator[Row]:
    """Measured only as they are needed, since the subset may be a small part of the data."""
    bounds = {gauge.name: settings.bounds.get(gauge.name, gauge.bounds) for gauge in gauges}
    for start in range(0, len(rows), BATCH_SIZE):
        batch = [row for row in rows[start : start + BATCH_SIZE] if answer_text(row)]
        for row, values in zip(batch, measure_rows(batch, gauges), strict=True):
            if all((v := values[name]) is not None and lo <= v <= hi for name, (lo, hi) in bounds.items()):
                yield row
