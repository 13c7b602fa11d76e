"""All that can be settled about a run without torch, so that a slip is reported at once."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

from ctrlkit.attributes.gauge import Gauge, check_new_bounds
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.data.rows import Row
from ctrlkit.data.starter_set import other_language_rows, starter_rows
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.manifest import GUIDE, guide_file
from ctrlkit.store.runs import RUN
from ctrlkit.training import processes
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.subset import own_rows, spare_rows


@dataclass(frozen=True)
class TrainingPlan:
    settings: TrainingSettings
    gauges: list[Gauge]
    folder: RunFolder
    rows: list[Row]
    available: int
    """How many rows `max_rows` drew from."""
    held_out: list[Row]

    @property
    def data_name(self) -> str:
        data = self.settings.data
        if data is None:
            return "ctrlkit's starter set (model-written)"
        if not isinstance(data, str):
            return "rows given in Python"
        return Path(data).name if Path(data).exists() else data


def plan_training(
    settings: TrainingSettings, recipe: str | os.PathLike[str] | None = None, hold_out: int = 0
) -> TrainingPlan:
    """Up to `hold_out` of the user's own rows are kept out of training, if there are enough to spare."""
    gauges = get_gauges(settings.attributes, settings.attribute_settings)
    names = [*(gauge.name for gauge in gauges), *settings.label_columns]
    if len(set(names)) < len(names):
        raise CtrlkitError("A labelled column repeats the name of another dial. Give each once.")
    check_new_bounds(settings.bounds, names)
    weights = ["config.json", "model.safetensors"] if settings.full else ["adapter_model.safetensors"]
    folder = RunFolder(
        settings.output or Path("runs", "+".join(names)),
        RUN,
        names=map(guide_file, names) if settings.method == GUIDE else weights,
        inputs=[settings.model, settings.data, recipe],
        overwrite=settings.overwrite,
        resume=settings.resume,
    )
    if not processes.launched():
        folder.check()
    if settings.data is None:
        rows, held_out = starter_rows(), list[Row]()
        if settings.method == GUIDE:
            rows += other_language_rows()
    else:
        rows, held_out = spare_rows(own_rows(settings), gauges, settings, hold_out if gauges else 0)
    available = len(rows)
    if settings.max_rows and available > settings.max_rows:
        rows = random.Random(settings.seed).sample(rows, settings.max_rows)
    return TrainingPlan(settings, gauges, folder, rows, available, held_out)
