"""Rows kept out of training to score a model on. No prompt is on both sides."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ctrlkit.attributes.gauge import BATCH_SIZE, Gauge
from ctrlkit.core.messages import user_text
from ctrlkit.data.measuring import answer_text, measure_rows
from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.manifest import GUIDE
from ctrlkit.training.settings import TrainingSettings

_FEWEST_SPARED = 5


def own_rows(settings: TrainingSettings) -> list[Row]:
    named = settings.prompt_column, settings.answer_column, settings.context_column
    columns = Columns(*named, tuple(settings.label_columns))
    # A guide learns from the model's own answers.
    return read_rows(
        settings.data, columns, split=settings.split, need="prompt" if settings.method == GUIDE else "both"
    )


def spare_rows(
    rows: list[Row], gauges: Sequence[Gauge], settings: TrainingSettings, most: int
) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and a row for each of up to a tenth of the prompts. None, if that is too few."""
    count = most and min(most, len(set(map(_prompt, rows))) // 10)
    spared = _distinct(_usable(rows, gauges, settings), count) if count else {}
    # Where few rows lie inside the bounds, they can't be spared either.
    enough = len(spared) >= min(most, _FEWEST_SPARED) > 0 and any(
        itertools.islice(_usable(rows, gauges, settings), 10 * len(spared) - 1, None)
    )
    if not enough:
        return rows, []
    return [row for row in rows if _prompt(row) not in spared], list(spared.values())


def draw_subset(
    settings: TrainingSettings, gauges: Sequence[Gauge], rows: int, selection_rows: int
) -> tuple[list[Row], list[Row]]:
    """A sweep's training rows and selection rows, at random."""
    usable = _usable(own_rows(settings), gauges, settings)
    selection = _distinct(usable, selection_rows)
    training = list(itertools.islice((row for row in usable if _prompt(row) not in selection), rows))
    if not training:
        raise CtrlkitError(
            f"The data has {len(selection):,} different prompts with an answer inside the bounds, which "
            "leaves none to train on. Lower --selection-rows, or use more data."
        )
    return training, list(selection.values())


def as_records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [
        {"messages": [*row.messages, {"role": "assistant", "content": row.answer}], **row.labels}
        for row in rows
    ]


def _prompt(row: Row) -> str:
    return " ".join(user_text(row.messages).casefold().split())


def _distinct(rows: Iterable[Row], count: int) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        found.setdefault(_prompt(row), row)
        if len(found) == count:
            break
    return found


def _usable(rows: Sequence[Row], gauges: Sequence[Gauge], settings: TrainingSettings) -> Iterator[Row]:
    """In a random order, and measured only as they are needed, since few may be."""
    rows = list(rows)
    random.Random(settings.seed).shuffle(rows)
    # No tokenizer is loaded yet. Training itself drops the rows with too many tokens.
    gauges = [gauge for gauge in gauges if not gauge.uses_tokens]
    bounds = {gauge.name: settings.bounds.get(gauge.name, gauge.bounds) for gauge in gauges}
    for start in range(0, len(rows), BATCH_SIZE):
        batch = [row for row in rows[start : start + BATCH_SIZE] if answer_text(row)]
        for row, values in zip(batch, measure_rows(batch, gauges), strict=True):
            if all((v := values[name]) is not None and lo <= v <= hi for name, (lo, hi) in bounds.items()):
                yield row
