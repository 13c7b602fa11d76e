"""The test of Ruler (Li et al. 2024) at its level 0: four targets, scored by precise and flexible match."""

import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ctrlkit.core.dial import Dial
from ctrlkit.data.rows import Row
from ctrlkit.evaluation.cases import Case
from ctrlkit.evaluation.metrics import Estimate, mean

TARGETS = (10, 30, 50, 80)
TITLES = {
    "pm": "PM",
    "fm": "FM",
    "pm_ruler_count": "PM, Ruler's count",
    "fm_ruler_count": "FM, Ruler's count",
}
_WORD = re.compile(r"\w+")


def ruler_cases(rows: Sequence[Row], name: str, seed: int) -> list[Case]:
    rng = random.Random(f"ruler/{seed}")
    return [Case(row, {name: rng.choice(TARGETS)}) for row in rows]


def matches(sample: Mapping[str, Any], name: str) -> dict[str, bool]:
    """By the attribute's own measure, then by Ruler's count. A window holds its upper end, not its lower."""
    target = sample["controls"][name]
    margins = {"pm": 10, "fm": 10 if target < 80 else 20}
    values = {"": sample["achieved"][name], "_ruler_count": len(_WORD.findall(sample["text"]))}
    return {
        key + counter: value is not None and target - margin < value <= target + margin
        for counter, value in values.items()
        for key, margin in margins.items()
    }


def ruler_metrics(samples: Sequence[Mapping[str, Any]], dial: Dial) -> dict[str, Estimate]:
    """Ruler's own count is left out for an attribute that doesn't count words."""
    gauge = dial.gauge
    counts_words = gauge and not gauge.uses_tokens and gauge.measure("The boats came in at first light") == 7
    found = [matches(sample, dial.name) for sample in samples]
    return {key: mean(each[key] for each in found) for key in (TITLES if counts_words else ("pm", "fm"))}
