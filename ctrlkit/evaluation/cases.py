"""What to ask the model: prompts, each with its targets."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrlkit.core.dial import Dial, plain_number
from ctrlkit.data.measuring import answer_text, measure_rows
from ctrlkit.data.requests import named_cells
from ctrlkit.data.rows import Row
from ctrlkit.errors import CtrlkitError

MAX_CASES = 1_000_000
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Case:
    row: Row
    controls: dict[str, Any]


def sweep_values(start: float, stop: float, step: float) -> list[float]:
    """From `start` to `stop`, both included."""
    if not (step > 0 and 0 <= (stop - start) / step <= 10_000):
        raise CtrlkitError("A sweep runs from low to high in at most 10,000 steps, such as 20:200:20.")
    steps = math.floor((stop - start) / step + 1e-9)
    return [plain_number(round(start + i * step, 10)) for i in range(steps + 1)]


def point_in(dial: Dial, ranges: Ranges, share: float) -> float:
    """The value `share` of the way across the range that the dial is tested on."""
    lower, upper = ranges.get(dial.name, dial.trained)
    value = lower + share * (upper - lower)
    rounded = dial.snap(value) if dial.step else round(value, 2 - math.floor(math.log10(dial.span)))
    return plain_number(min(max(rounded, lower), upper))


def draw_targets(dials: Sequence[Dial], ranges: Ranges, rng: random.Random) -> dict[str, Any]:
    """Each drawn on its own, so combinations that the training data never holds are tested too."""
    return {dial.name: point_in(dial, ranges, rng.random()) for dial in dials}


def with_one_count(dials: Sequence[Dial], turn: int = 0) -> list[Dial]:
    """Counts take turns, since arbitrary targets for two of them, such as words and characters, conflict."""
    counts = [dial for dial in dials if dial.direction]
    return [dial for dial in dials if not dial.direction or dial is counts[turn % len(counts)]]


def own_cases(rows: Sequence[Row], dials: Sequence[Dial], ranges: Ranges, seed: int) -> list[Case]:
    """A row's own targets; else what its answer measures; else, or with `ranges`, random targets."""
    rng = random.Random(seed)
    measured = measure_rows(rows, [dial.gauge for dial in dials if dial.gauge and not ranges])
    cases = []
    for row, values in zip(rows, measured, strict=True):
        # A built set has a column for its attribute, which mustn't override the ranges that were asked for.
        controls = {} if ranges else named_cells(row, [dial.name for dial in dials])
        if row.controls is not None:
            controls |= row.controls
        elif answer_text(row) and not ranges:
            controls = {name: value for name, value in values.items() if value is not None} | controls
        elif not controls:
            controls = draw_targets(dials, ranges, rng)
        cases.append(Case(row, controls))
    return cases


def swept_cases(rows: Sequence[Row], sweep: Mapping[str, Sequence[float]]) -> list[Case]:
    """Every prompt at every combination of the swept values."""
    if len(rows) * math.prod(map(len, sweep.values())) > MAX_CASES:
        raise CtrlkitError(f"That sweep makes over {MAX_CASES:,} answers. Use larger steps or --limit.")
    grid = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    return [Case(row, controls) for row in rows for controls in grid]
