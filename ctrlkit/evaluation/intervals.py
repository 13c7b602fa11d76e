"""95% intervals in which the answers to one prompt count as one draw, since a sweep repeats its prompts."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ctrlkit.core.dial import Dial
from ctrlkit.evaluation.metrics import RELATIVE_TOLERANCES, Estimate, goal_of, ratio, within
from ctrlkit.evaluation.report import Report
from ctrlkit.evaluation.ruler import matches

Z = 1.96
Scores = Sequence[tuple[str, float]]
"""Each answer's prompt and score."""


def prompt_key(sample: Mapping[str, Any]) -> str:
    return json.dumps(sample["prompt"])


def hits(report: Report, name: str) -> dict[str, list[tuple[str, float]]]:
    """For each rate, whether each answer that was asked for `name` met it."""
    dial = Dial(name, (0, 1), (0, 1))
    found: dict[str, list[tuple[str, float]]] = {}
    for sample in report.samples:
        if name in sample["controls"]:
            goal, value = goal_of(dial, sample["controls"][name]), sample["achieved"][name]
            met = {f"cpr@{share}": within(goal, value, share) for share in RELATIVE_TOLERANCES}
            met["cpr"] = name not in sample["missed"]
            if report.summary.get("ruler_set") == name:
                met |= matches(sample, name)
            prompt = prompt_key(sample)
            for key, hit in met.items():
                found.setdefault(key, []).append((prompt, hit))
    return found


def by_prompt(scores: Iterable[tuple[str, float]]) -> Estimate:
    """The mean over answers, with its standard error over prompts. `n` counts the prompts."""
    groups: dict[str, list[float]] = {}
    for prompt, score in scores:
        groups.setdefault(prompt, []).append(score)
    return ratio([(sum(group), len(group)) for group in groups.values()])


def rate_interval(scores: Scores) -> tuple[float, float, float]:
    """The rate and its Wilson interval, at the number of independent answers that its error is worth."""
    found = by_prompt(scores)
    rate, n = found.value or 0.0, float(found.n)
    if found.stderr:
        n = min(max(rate * (1 - rate) / found.stderr**2, n), len(scores))
    middle = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return rate, max(0.0, middle - half), min(1.0, middle + half)


def difference(scores: Scores, others: Scores) -> Estimate:
    """Paired, answer by answer."""
    return by_prompt((prompt, a - b) for (prompt, a), (_, b) in zip(scores, others, strict=True))
