"""A dial is an attribute as one checkpoint knows it. A goal is a dial turned to a value or a range."""

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ctrlkit.attributes.gauge import Gauge, is_number
from ctrlkit.errors import CtrlkitError

DEFAULT_TOLERANCE = 0.05
ROUNDING = 1e-9

Target = float | tuple[float | None, float | None] | str
"""A value, a `(lower, upper)` pair with None for an open end, or either as text: `50`, `40:60`, `:100`."""


@dataclass(frozen=True)
class Dial:
    name: str
    bounds: tuple[float, float]
    trained: tuple[float, float]
    """The part of the bounds where there were enough rows to learn from."""
    direction: int = 0
    """1 if adding text only raises the value, -1 if it only lowers it, 0 if it moves both ways."""
    step: float | None = None
    """The unit of a count. None for any other attribute."""
    gauge: Gauge | None = field(default=None, compare=False, repr=False)
    """None for an attribute that exists only as a labelled column."""
    wide: tuple[float, float] | None = None
    """For a count with a guide, a wider range that may be asked for."""
    guide: Path | None = field(default=None, compare=False, repr=False)
    """Its file, if it is a guide."""

    @property
    def limits(self) -> tuple[float, float]:
        """The values that may be asked for."""
        return self.wide or self.trained

    @property
    def span(self) -> float:
        return self.bounds[1] - self.bounds[0]

    def with_tokenizer(self, tokenize: Callable[[str], Sized]) -> Dial:
        return replace(self, gauge=self.gauge.with_tokenizer(tokenize)) if self.gauge else self

    def position(self, value: float) -> float:
        """0 at the lower bound and 1 at the upper: the paper's 1 - alpha."""
        return (value - self.bounds[0]) / self.span

    def gap(self, target: float, value: float | None) -> float:
        """How far the text so far has to go, as a share of the bounds. NaN means no signal."""
        if value is None:
            return math.nan
        share = (target - value) / self.span
        # A count can't come back, so past its target the only thing left to do is to finish.
        return max(share * self.direction, 0.0) if self.direction else share

    def tolerance(self, target: float) -> float:
        declared = self.gauge.tolerance(target) if self.gauge else None
        if declared is not None:
            return declared
        return 0.0 if self.step else DEFAULT_TOLERANCE * self.span

    def goal(self, target: Target, clamp: bool = False) -> Goal:
        lower, upper = _ends(self.name, target)
        least, most = self.limits
        if any(end is not None and not is_number(end) for end in (lower, upper)):
            raise CtrlkitError(f"{self.name}={target} is not a number. Use {range_text(least, most)}.")
        low, high = -math.inf if lower is None else lower, math.inf if upper is None else upper
        if low > high:
            raise CtrlkitError(f"The range {self.name}={target} is reversed. Put the lower end first.")
        if high < least or low > most:
            if not clamp:
                raise CtrlkitError(
                    f"{self.name}={target} is outside the trained range, {range_text(least, most)}. "
                    "Choose a value in it, or pass --clamp (clamp=True in Python) to use the nearest one."
                )
            nearest = high if high < least else low
            if self.gauge and self.gauge.bounds == self.bounds and not self.wide:
                nearest = self.gauge.clamp(nearest)
            # A range's far end is a promise, which decoding can keep however low the dial was trained.
            if low == high or self.direction != (1 if high < least else -1):
                low = high = min(max(nearest, least), most)
        goal = Goal(self, low, high)
        if self.step and not goal.met(self.snap(goal.middle)):
            raise CtrlkitError(
                f"{self.name} counts in steps of {number_text(self.step)}, so it can't be {target}. Round it."
            )
        return goal

    def snap(self, value: float) -> float:
        """The nearest value that a count can take."""
        if not self.step:
            return value
        return self.trained[0] + round((value - self.trained[0]) / self.step) * self.step


def _ends(name: str, target: Any) -> tuple[Any, Any]:
    if isinstance(target, str):
        try:
            target = [float(end) if end.strip() else None for end in target.split(":")]
        except ValueError:
            return target, target
        target = target[0] if len(target) == 1 else target
    ends = tuple(target) if isinstance(target, list | tuple) else (target, target)
    if len(ends) != 2 or ends == (None, None):
        raise CtrlkitError(f"Can't read the target for {name}. Give a number (50) or a range (40:60, :100).")
    return ends[0], ends[1]


def plain_number(value: float) -> float:
    """50 rather than 50.0, for people and for JSON."""
    return int(value) if value == int(value) else value


def number_text(value: float, digits: int = 15) -> str:
    """As it was typed. Fewer `digits` shorten a measured value's fraction, but never its whole part."""
    return f"{value:.{max(digits, len(f'{abs(value):.0f}'))}g}"


def range_text(lower: float, upper: float) -> str:
    return f"{number_text(lower, 6)} to {number_text(upper, 6)}"


@dataclass(frozen=True)
class Goal:
    dial: Dial
    lower: float
    upper: float

    @property
    def asked(self) -> Any:
        """The target as results show it: a number, or `[lower, upper]` with None for an open end."""
        ends = [plain_number(end) if math.isfinite(end) else None for end in (self.lower, self.upper)]
        return ends[0] if self.lower == self.upper else ends

    @property
    def near(self) -> float:
        """For a count, the end that it reaches first."""
        return self.upper if self.dial.direction < 0 else self.lower

    @property
    def far(self) -> float:
        return self.lower if self.dial.direction < 0 else self.upper

    @property
    def is_cap(self) -> bool:
        """Whether it only limits a count."""
        return bool(self.dial.direction) and math.isinf(self.near)

    @property
    def reachable(self) -> tuple[float, float]:
        """An open end stands for the end of the trained range."""
        (least, most), (first, last) = self.dial.limits, self.dial.trained
        lower = max(self.lower, least) if math.isfinite(self.lower) else min(first, self.upper)
        upper = min(self.upper, most) if math.isfinite(self.upper) else max(last, self.lower)
        return min(lower, self.upper), max(upper, self.lower)

    @property
    def middle(self) -> float:
        """The single value that the control embedding stands for."""
        return sum(self.reachable) / 2

    def gap(self, value: float | None, sentence_ended: bool) -> float:
        direction = self.dial.direction
        if not direction or value is None or self.lower == self.upper:
            return self.dial.gap(self.middle, value)
        # Within a range, count down to its far end, and let any sentence past its middle be the last.
        if sentence_ended and (value - self.middle) * direction >= 0:
            return 0.0
        return self.dial.gap(self.reachable[direction > 0], value)

    def error(self, value: float) -> float:
        """The signed distance from the target, which is zero anywhere inside a range."""
        return value - min(max(value, self.lower), self.upper)

    @cached_property
    def margin(self) -> float:
        """A range is a promise of its own, so only a point gets the attribute's tolerance."""
        return self.dial.tolerance(self.lower) if self.lower == self.upper else 0.0

    def met(self, value: float | None) -> bool:
        allowed = self.margin + ROUNDING * self.dial.span
        return value is not None and self.lower - value <= allowed and value - self.upper <= allowed

    def progress(self, value: float | None) -> int:
        """For a count: -1 while it is short, 0 on target, 1 once it is past. Otherwise always 0."""
        if not self.dial.direction or self.met(value):
            return 0
        return 1 if value is not None and (value - self.far) * self.dial.direction > 0 else -1
