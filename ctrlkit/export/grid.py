"""The values of a dial that get a token of their own."""

import itertools
import math
from decimal import Decimal

from ctrlkit.core.dial import Dial, plain_number

DEFAULT_GRID = 256
MAX_GRID = 4096


def grid_values(dial: Dial, most: int) -> list[float]:
    """Every value of a count if they fit. Otherwise both ends, and the finest round numbers that do."""
    lower, upper = dial.trained
    if lower == upper:
        return [lower]
    if dial.step and (steps := round((upper - lower) / dial.step)) < most:
        return [lower, *(_tidy(lower + i * dial.step) for i in range(1, steps)), upper]
    for power in itertools.count(math.floor(math.log10((upper - lower) / most))):
        for unit in (1, 2, 5):
            spacing = Decimal(unit).scaleb(power)
            first, last = (int(Decimal(str(end)) / spacing) for end in (lower, upper))
            multiples = (_tidy(dial.snap(float(i * spacing))) for i in range(first, last + 1))
            inside = sorted({value for value in multiples if lower < value < upper})
            if len(inside) + 2 <= most:
                return [lower, *inside, upper]
            if spacing > upper - lower:
                return [lower, upper]
    raise AssertionError("The spacing grows without limit.")


def _tidy(value: float) -> float:
    return plain_number(float(f"{value:.15g}"))


def decimal(value: float) -> str:
    """With no exponent, which not every engine's Jinja reads."""
    return format(Decimal(str(plain_number(value))), "f")


def token_opening(dial: Dial) -> str:
    return f"<|{dial.name}="


def control_token(dial: Dial, value: float) -> str:
    return f"{token_opening(dial)}{decimal(value)}|>"
