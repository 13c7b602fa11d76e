"""`train`: checks what can be checked quickly, then fine-tunes."""

import logging
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctrlkit.attributes.gauge import check_new_bounds
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns
from ctrlkit.data.starter_set import starter_rows
from ctrlkit.errors import CtrlkitError
from ctrlkit.training import processes
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.settings import TrainingSettings

logger = logging.getLogger(__name__)


def train(
    attributes: Sequence[str | Attribute] | str = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Path:
    """Fine-tunes a model with one dial for each attribute, and returns the checkpoint's folder.

    An attribute is an installed one's name, or an object. `options` are the fields of `TrainingSettings`.
    Under a launcher such as torchrun, every process makes the same call.
    """
    if attributes:
        options["attributes"] = list(attributes) if isinstance(attributes, list | tuple) else [attributes]
    return run_training(TrainingSettings.create(recipe, **options))


def run_training(settings: TrainingSettings) -> Path:
    with processes.joined(settings.device):
        return _run(settings)


def _run(settings: TrainingSettings) -> Path:
    gauges = get_gauges(settings.attributes, settings.attribute_settings)
    names = [*(gauge.name for gauge in gauges), *settings.label_columns]
    if len(set(names)) < len(names):
        raise CtrlkitError("A labelled column repeats the name of another dial. Give each once.")
    check_new_bounds(settings.bounds, names)
    folder = RunFolder(Path(settings.output or Path("runs", "+".join(names))).expanduser())
    processes.on_first(lambda: folder.check(settings.resume, settings.overwrite))
    if settings.resume and processes.on_first(lambda: folder.finished):
        logger.info("The run in %s has already finished.", folder.path)
        return folder.path
    if settings.data is None:
        rows = starter_rows()
    else:
        named = settings.prompt_column, settings.answer_column, settings.context_column
        rows = read_rows(settings.data, Columns(*named, tuple(settings.label_columns)), split=settings.split)
    if settings.max_rows and len(rows) > settings.max_rows:
        logger.info("Drew %s of %s rows at random (max_rows).", f"{settings.max_rows:,}", f"{len(rows):,}")
        rows = random.Random(settings.seed).sample(rows, settings.max_rows)

    from ctrlkit.training.fitting import fit

    fit(settings, gauges, rows, folder)
    return folder.path
