"""A sweep's trials, ranked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ctrlkit.core.terminal import format_table
from ctrlkit.evaluation.report import CONTROL_COLUMNS, TEXT_ROWS, show

METRICS = ("mae", "cpr", "cpr@0.05", "cpr@0.1")


@dataclass(frozen=True)
class Trial:
    epochs: float
    learning_rate: float
    summary: dict[str, Any] | None = None
    """Its evaluation on the selection rows, unless it failed."""
    error: str | None = None

    def cost(self, metric: str) -> tuple[float, float]:
        """Lower is better. A rate's ties go to the smaller error. Both are means over the attributes."""
        assert self.summary is not None
        attributes = self.summary["attributes"].values()
        error = fmean(map(_error, attributes))
        return (error if metric == "mae" else -fmean(each[metric].value for each in attributes)), error


def _error(figures: Mapping[str, Any]) -> float:
    """An answer that can't be measured is wrong by the whole range, so that silence doesn't win."""
    error, asked = figures["mae_share_of_range"], figures["cpr"].n
    return ((error.value or 0) * error.n + asked - error.n) / asked


@dataclass(frozen=True)
class Sweep:
    folder: Path
    metric: str
    trials: list[Trial]

    @property
    def best(self) -> Trial:
        finished = (trial for trial in self.trials if trial.summary)
        return min(finished, key=lambda trial: trial.cost(self.metric))

    def __str__(self) -> str:
        best = self.best
        assert best.summary is not None
        names = list(best.summary["attributes"])
        columns = [(name, key) for name in names for key in METRICS]
        texts = [key for key in ("complete_endings", "looping") if key in best.summary["text"]]
        titles = [f"{name} " * (len(names) > 1) + CONTROL_COLUMNS[key][0] for name, key in columns]
        rows = []
        for trial in self.trials:
            found = trial.summary or {"attributes": {name: {} for name in names}, "text": {}}
            cells = [show(found["attributes"][n].get(key), CONTROL_COLUMNS[key][1]) for n, key in columns]
            cells += [show(found["text"].get(key), "%") for key in texts]
            note = "best" if trial is best else "failed" if trial.error else ""
            rows.append((f"{trial.epochs:g}", f"{trial.learning_rate:g}", *cells, note))
        header = ("epochs", "learning rate", *titles, *(TEXT_ROWS[key][0] for key in texts), "")
        return (
            f"Selected by {CONTROL_COLUMNS[self.metric][0]} in {best.summary['decoding']} mode, on "
            f"{best.summary['samples']:,} rows held out of the training data\n\n{format_table(header, rows)}"
        )
