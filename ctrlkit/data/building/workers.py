"""Work on rows, shared among processes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from joblib import Parallel, cpu_count, delayed

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.data.measuring import measure_rows
from ctrlkit.data.reading import batched
from ctrlkit.data.rows import Row
from ctrlkit.errors import CtrlkitError

T = TypeVar("T")
_LEAST_TASK = 16
_TASKS_EACH = 4


class Workers:
    def __init__(self, count: int | None = None) -> None:
        if count is not None and not 1 <= count <= 256:
            raise CtrlkitError(f"Can't run {count} workers. Choose from 1 to 256.")
        self.count = count or cpu_count()
        self.round = 1000 * min(self.count, 16)
        """The most rows to hold at once."""

    def map(self, function: Callable[..., list[T]], rows: Sequence[Row], *arguments: Any) -> list[T]:
        """`function(rows, *arguments)`, computed in parts."""
        parts = list(batched(rows, max(_LEAST_TASK, -(-len(rows) // (_TASKS_EACH * self.count)))))
        if self.count == 1 or len(parts) < 2:
            return function(rows, *arguments)
        results = Parallel(self.count, batch_size=1)(delayed(function)(part, *arguments) for part in parts)
        return [result for part in results for result in part]

    def measure(self, rows: Sequence[Row], gauge: Gauge) -> list[float | None]:
        # A slow attribute runs a model, which uses the cores itself and is too large to load on each.
        return _measure(rows, gauge) if gauge.slow else self.map(_measure, rows, gauge)


def _measure(rows: Sequence[Row], gauge: Gauge) -> list[float | None]:
    return [values[gauge.name] for values in measure_rows(rows, [gauge])]
