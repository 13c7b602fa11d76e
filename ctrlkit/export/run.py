"""`export_model`: a checkpoint as a plain model."""

import os
from pathlib import Path
from typing import Any

from ctrlkit.export.hf import write_folder
from ctrlkit.export.plan import ExportPlan
from ctrlkit.export.stock import PlainModel, StockModel
from ctrlkit.libraries import Library
from ctrlkit.store.manifest import GUIDE

# It needs the gguf package, which is optional.
gguf_model = Library("ctrlkit.export.gguf_model")


def export_model(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> Path:
    """Writes a transformers folder (`to="hf"`) or a llama.cpp file (`to="gguf"`), and returns its path.

    Its chat template takes a variable, `controls`. For guides, the file is of the model beneath them, as it
    is. `options` are those of `ExportPlan`.
    """
    return run_export(ExportPlan(checkpoint, output, **options))


def run_export(plan: ExportPlan) -> Path:
    with plan.output.claimed(), plan.output.publishing() as ready:
        if plan.to == "gguf":
            gguf_model.write_gguf((PlainModel if plan.manifest.method == GUIDE else StockModel)(plan), ready)
        else:
            write_folder(StockModel(plan), ready)
    return plan.output.path.resolve()
