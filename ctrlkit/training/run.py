"""`train`: checks what can be checked quickly, then trains guides or fine-tunes."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.model.loading import choose_device
from ctrlkit.store.manifest import GUIDE
from ctrlkit.training import processes
from ctrlkit.training.fitting import fit
from ctrlkit.training.guide.run import train_guides
from ctrlkit.training.plan import TrainingPlan, plan_training
from ctrlkit.training.settings import TrainingSettings

logger = logging.getLogger(__name__)


def train(
    attributes: Sequence[str | Attribute] | str = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Path:
    """Trains a dial for each attribute, and returns the checkpoint's folder.

    An attribute is an installed one's name, or an object. `options` are the fields of `TrainingSettings`.
    Under a launcher such as torchrun, every process makes the same call.
    """
    settings = TrainingSettings.create(recipe, attributes=attributes, **options)
    return run_training(plan_training(settings, recipe))


def run_training(plan: TrainingPlan) -> Path:
    with processes.joined(choose_device(plan.settings.device)):
        processes.on_first(plan.folder.check)
        if plan.held_out:
            logger.info("Held %d prompts out of training, for the closing evaluation.", len(plan.held_out))
        if len(plan.rows) < plan.available:
            logger.info(f"Drew {len(plan.rows):,} of {plan.available:,} rows at random (max_rows).")
        (train_guides if plan.settings.method == GUIDE else fit)(plan)
    return plan.folder.path
