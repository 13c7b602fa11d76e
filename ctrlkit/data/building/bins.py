"""Equal bins over an attribute's bounds, and the range set's targets."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctrlkit.core.dial import plain_number, range_text

Values = NDArray[np.float64]
DEFAULT_BINS = 8
MAX_BINS = 100
TARGETS = 10


@dataclass(frozen=True)
class Bins:
    """Whole numbers each take up one `step`, so that 1 to 200 in eight bins is 1 to 25, 26 to 50, ..."""

    lower: float
    upper: float
    count: int
    step: int
    """0 where the values are not whole numbers."""

    @classmethod
    def over(cls, bounds: tuple[float, float], count: int, values: Values) -> Bins:
        lower, upper = bounds
        points = np.unique(np.append(values, bounds))
        step = 0 if (points % 1).any() else math.gcd(*(int(point - lower) for point in points))
        return cls(lower, upper, min(count, int(upper - lower) // step + 1) if step else count, step)

    @property
    def _width(self) -> float:
        return self.upper - self.lower + self.step

    def index(self, values: Values) -> NDArray[np.int64]:
        places = np.round((values - self.lower) * self.count / self._width, 9)
        return np.minimum(places.astype(np.int64), self.count - 1)

    def counts(self, values: Values) -> list[int]:
        inside = values[(values >= self.lower) & (values <= self.upper)]
        return np.bincount(self.index(inside), minlength=self.count).tolist()

    def _edges(self, parts: int) -> list[float]:
        offsets = [self._width * part / parts for part in range(parts + 1)]
        if self.step:
            offsets = [math.ceil(offset / self.step) * self.step for offset in offsets]
        return [plain_number(round(self.lower + offset, 12)) for offset in offsets]

    @property
    def labels(self) -> list[str]:
        edges = self._edges(self.count)
        return [range_text(edges[i], edges[i + 1] - self.step) for i in range(self.count)]

    @property
    def targets(self) -> list[float]:
        """The top of each tenth of the bounds: 20, 40, ... 200 over 1 to 200."""
        return sorted({edge - self.step for edge in self._edges(TARGETS)[1:]})
