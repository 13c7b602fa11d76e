"""Figures over a set of answers, each with its standard error."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import regex

from ctrlkit.attributes.words import words
from ctrlkit.core.dial import ROUNDING, Dial, Goal

LOOPING_SHARE = 0.2
RELATIVE_TOLERANCES = (0.05, 0.1)
_LAYOUT = regex.compile(r"^[ \t]*(?:\|.*\||[-=*_+|: ]{3,80})[ \t\r]*$", regex.MULTILINE)
"""A table's row, or a rule."""
_RUN = 4
_STUTTER = 5


@dataclass(frozen=True)
class Estimate:
    value: float | None
    stderr: float | None
    n: int


def mean(values: Iterable[float]) -> Estimate:
    data = [float(value) for value in values]
    stderr = statistics.stdev(data) / math.sqrt(len(data)) if len(data) > 1 else None
    return Estimate(statistics.fmean(data) if data else None, stderr, len(data))


def ratio(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """The sum of the first numbers over the sum of the second."""
    below = sum(b for _, b in pairs)
    if not below:
        return Estimate(None, None, len(pairs))
    value = sum(a for a, _ in pairs) / below
    return Estimate(value, mean((a - value * b) * len(pairs) / below for a, b in pairs).stderr, len(pairs))


def correlation(xs: Sequence[float], ys: Sequence[float]) -> Estimate:
    if len(xs) < 3 or len(set(xs)) < 2 or len(set(ys)) < 2:
        return Estimate(None, None, len(xs))
    r = statistics.correlation(xs, ys)
    return Estimate(r, math.sqrt(max(0.0, 1 - r * r) / (len(xs) - 2)), len(xs))


def goal_of(dial: Dial, asked: Any) -> Goal:
    """The goal that a result's `controls` entry stands for."""
    lower, upper = asked if isinstance(asked, list) else (asked, asked)
    return Goal(dial, -math.inf if lower is None else lower, math.inf if upper is None else upper)


def control_metrics(pairs: Sequence[tuple[Goal, float | None]]) -> dict[str, Estimate]:
    """For one attribute. An answer with no value misses every rate, and has no error to count."""
    measured = [(goal, value) for goal, value in pairs if value is not None]
    metrics = {"cpr": mean(goal.met(value) for goal, value in pairs)}
    for share in RELATIVE_TOLERANCES:
        metrics[f"cpr@{share}"] = mean(within(goal, value, share) for goal, value in pairs)
    return metrics | {
        "mae": mean(abs(goal.error(value)) for goal, value in measured),
        "mae_share_of_range": mean(abs(goal.error(value)) / goal.dial.span for goal, value in measured),
        "correlation": correlation([goal.middle for goal, _ in measured], [value for _, value in measured]),
    }


def within(goal: Goal, value: float | None, share: float) -> bool:
    if value is None:
        return False
    error = goal.error(value)
    return abs(error) <= share * abs(value - error) + ROUNDING * goal.dial.span


def is_looping(text: str) -> bool:
    """Whether over a fifth of the text's runs of words repeat an earlier one, or it stutters on marks."""
    found = [word for run in regex.findall(r"\w+", text.lower()) for word in words(run) or [run]]
    # A Chinese or Japanese character is about half a word, so a run of them is twice as long.
    characters = sum(len(word) == 1 and not word.isascii() for word in found)
    length = 2 * _RUN if characters > len(found) / 2 else _RUN
    runs = list(zip(*(found[start:] for start in range(length)), strict=False))
    return len(runs) - len(set(runs)) > LOOPING_SHARE * len(runs) or _stutters(text)


def _stutters(text: str) -> bool:
    """Whether a fifth of the text, outside tables and rules, is a lone mark that repeats the one before."""
    pieces = _LAYOUT.sub("|", text).split()
    repeats = sum(a == b != "|" and not any(map(str.isalnum, a)) for a, b in pairwise(pieces))
    return repeats >= _STUTTER and repeats > LOOPING_SHARE * len(pieces)
