"""The attribute that rows are binned by, and the processes that share the work on them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from joblib import Parallel, cpu_count, delayed

from ctrlkit.attributes.gauge import Gauge, check_new_bounds, is_number
from ctrlkit.core.dial import plain_number
from ctrlkit.data.measuring import answer_text, measure_rows
from ctrlkit.data.reading import batched
from ctrlkit.data.rows import Row
from ctrlkit.errors import check_count

_LEAST_TASK = 16
_TASKS_EACH = 4


class Meter:
    def __init__(self, gauge: Gauge, bounds: Mapping[str, Any] | None, workers: int | None) -> None:
        check_count("run {} workers", workers, 1, 256)
        check_new_bounds(bounds or {}, [gauge.name])
        self.gauge, self._workers = gauge, workers or cpu_count()
        self.lower, self.upper = map(plain_number, (bounds or {}).get(gauge.name, gauge.bounds))
        self.round = 1000 * min(self._workers, 16)
        """The most rows to hold at once."""

    def map[T](self, function: Callable[..., list[T]], rows: Sequence[Row], *arguments: Any) -> list[T]:
        """`function(rows, *arguments)`, computed in parts."""
        parts = list(batched(rows, max(_LEAST_TASK, -(-len(rows) // (_TASKS_EACH * self._workers)))))
        if self._workers == 1 or len(parts) < 2:
            return function(rows, *arguments)
        results = Parallel(self._workers, batch_size=1)(delayed(function)(part, *arguments) for part in parts)
        return [result for part in results for result in part]

    def measure(self, rows: Sequence[Row]) -> list[float | None]:
        # A slow attribute runs a model, which uses the cores itself and is too large to load on each.
        gauges = [self.gauge]
        found = measure_rows(rows, gauges) if self.gauge.slow else self.map(measure_rows, rows, gauges)
        return [values[self.gauge.name] for values in found]

    def asked(self, rows: Sequence[Row]) -> list[float | None]:
        """What `evaluate` would ask of each row: its own target, or else what its answer measures."""
        targets: list[Any] = [(row.controls or {}).get(self.gauge.name) for row in rows]
        places = [i for i, row in enumerate(rows) if targets[i] is None and answer_text(row)]
        measured = dict(zip(places, self.measure([rows[i] for i in places]), strict=True))
        return [target if is_number(target) else measured.get(i) for i, target in enumerate(targets)]
