"""Whether each dial moves its own attribute, and only its own."""

import random
from collections.abc import Sequence
from typing import Any

from ctrlkit.core.dial import Dial
from ctrlkit.core.request import Result
from ctrlkit.data.rows import Row
from ctrlkit.evaluation.cases import Case, Ranges, draw_targets, point_in
from ctrlkit.evaluation.metrics import Estimate, correlation, mean

STOPS = (0.0, 0.5, 1.0)


def interference_cases(rows: Sequence[Row], dials: Sequence[Dial], ranges: Ranges, seed: int) -> list[Case]:
    """For each prompt and each dial: that dial at each stop, with the others held at one random setting."""
    rng = random.Random(f"interference/{seed}")
    held = [draw_targets(dials, ranges, rng) for _ in rows]
    swept = [{dial.name: point_in(dial, ranges, stop)} for dial in dials for stop in STOPS]
    return [Case(row, others | one) for row, others in zip(rows, held, strict=True) for one in swept]


def interference(results: Sequence[Result], dials: Sequence[Dial], ranges: Ranges) -> dict[str, Any]:
    """`results` answer `interference_cases`, in order.

    `moves[a][b]` is the mean change in b from a's lowest stop to its highest, as a share of b's tested range.
    """
    runs = [results[start : start + len(STOPS)] for start in range(0, len(results), len(STOPS))]
    widths = {dial.name: point_in(dial, ranges, 1) - point_in(dial, ranges, 0) for dial in dials}
    own, moves = {}, {}
    for index, dial in enumerate(dials):
        name, sweeps = dial.name, runs[index :: len(dials)]
        moves[name] = {other: _mean_change(sweeps, other, width) for other, width in widths.items()}
        answers = [result for run in sweeps for result in run]
        pairs = [(r.controls[name], got) for r in answers if (got := r.achieved[name]) is not None]
        own[name] = {
            # Over evenly spaced stops, the least-squares slope is the change from end to end.
            "slope": moves[name][name],
            "correlation": correlation([asked for asked, _ in pairs], [got for _, got in pairs]),
            "mae": mean(abs(got - asked) for asked, got in pairs),
        }
    return {"prompts": len(runs) // len(dials), "controls": own, "moves": moves}


def _mean_change(sweeps: Sequence[Sequence[Result]], name: str, width: float) -> Estimate:
    ends = [(run[0].achieved[name], run[-1].achieved[name]) for run in sweeps]
    return mean((high - low) / width for low, high in ends if low is not None and high is not None)
