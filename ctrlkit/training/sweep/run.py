"""`sweep`: trains and scores each point of the grid. Run again, it goes on where it stopped."""

import gc
import hashlib
import itertools
import json
import logging
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ctrlkit.attributes.gauge import check_new_bounds
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.controlled import ControlledModel
from ctrlkit.core.request import Request
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.report import SUMMARY, Report, read_figures, write_figures
from ctrlkit.evaluation.run import evaluate
from ctrlkit.model.loading import load_config
from ctrlkit.store.lines import write_lines
from ctrlkit.store.output import Kind, Output
from ctrlkit.store.runs import RUN
from ctrlkit.training.plan import plan_training
from ctrlkit.training.run import run_training
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.subset import as_records, draw_subset
from ctrlkit.training.sweep.results import METRICS, Sweep, Trial

logger = logging.getLogger(__name__)

MAX_TRIALS = 200
_FILES = ("sweep.json", "train.jsonl", "selection.jsonl", "results.json", "best.yaml")
_IDENTITY, _TRAINING, _SELECTION, _RESULTS, _BEST = _FILES
_SWEEP = Kind("a sweep", lambda path: _FILES if (path / _IDENTITY).exists() else (), _IDENTITY, shares=False)
_FROM_SUBSET: dict[str, Any] = dict.fromkeys(("split", "prompt_column", "answer_column", "context_column"))
# These may differ between a sweep and its resumption. The data is compared by content.
_INCIDENTAL = {
    *("data", *_FROM_SUBSET, "epochs", "learning_rate", "device", "gradient_checkpointing"),
    *("save_steps", "report_to", "eval_prompts", "reference", "output"),
}


def sweep(
    attributes: Sequence[str | Attribute] | str = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    epochs: Sequence[float] = (3, 5, 7),
    learning_rates: Sequence[float] = (5e-6, 1e-5, 5e-5, 1e-4),
    rows: int = 10_000,
    selection_rows: int = 200,
    metric: str = "mae",
    decoding: str = "plain",
    launcher: str | None = None,
    discard_models: bool = False,
    output: str | os.PathLike[str] = "runs/sweep",
    **options: Any,
) -> Sweep:
    """docs/comparing.md describes each argument. `options` are the settings of `train`."""
    # Any epochs make it a fine-tuning run, and refuse a guide, which has none.
    settings = TrainingSettings.create(recipe, attributes=attributes, epochs=1, **options)
    # A recipe's step count would override the grid's epochs.
    settings = replace(settings, max_steps=None, resume=False, overwrite=False)
    grid = [
        replace(settings, epochs=count, learning_rate=rate)
        for count, rate in itertools.product(dict.fromkeys(epochs), dict.fromkeys(learning_rates))
    ]
    gauges = get_gauges(settings.attributes, settings.attribute_settings)
    check_new_bounds(settings.bounds, [*(gauge.name for gauge in gauges), *settings.label_columns])
    by_name = all(isinstance(each, str) for each in settings.attributes)
    Request("", decoding=decoding)
    faults = {
        "A sweep draws its rows from your training data. Give it with --data.": settings.data is None,
        "A labelled column can't be scored. Add an --attribute.": not gauges,
        f"The grid has {len(grid)} points. Give from 1 to {MAX_TRIALS}.": not 0 < len(grid) <= MAX_TRIALS,
        "--rows and --selection-rows must be 1 or more.": min(rows, selection_rows) < 1,
        f"There is no metric '{metric}'. Use one of {', '.join(METRICS)}.": metric not in METRICS,
        "A launcher can't be handed an attribute object. Install it as a plugin.": launcher and not by_name,
        "Start a sweep as one process, and give torchrun or the like as its --launcher.": (
            os.environ.get("WORLD_SIZE", "1") != "1"
        ),
    }
    for message in (message for message, found in faults.items() if found):
        raise CtrlkitError(message)

    training, selection = draw_subset(settings, gauges, rows, selection_rows)
    logger.info("Training on %d rows, and selecting on %d others.", len(training), len(selection))
    files = {_TRAINING: as_records(training), _SELECTION: as_records(selection)}
    texts = {name: "".join(json.dumps(each) + "\n" for each in records) for name, records in files.items()}
    identity = {key: value for key, value in _changed(settings).items() if key not in _INCIDENTAL}
    identity |= {
        "attributes": {gauge.name: gauge.settings for gauge in gauges},
        "rows": hashlib.sha256(json.dumps(texts).encode()).hexdigest(),
        "decoding": decoding,
    }
    if settings.reference.lower() != "none":
        load_config(settings.reference)
    # A sweep never replaces a trial, and its other files follow from those.
    place = Output(output, _SWEEP, inputs=[settings.model, settings.data, recipe], overwrite=True)
    folder = place.path
    with place.claimed():
        if any(folder.glob("epochs-*/*/")):
            place.check_same(dict.fromkeys(identity) | read_figures(folder / _IDENTITY), identity)
        with place.writing(folder / _IDENTITY) as aside:
            write_figures(aside, identity)
        for name, records in files.items():
            with place.writing(folder / name) as aside:
                write_lines(aside, records)
        trials = []
        for number, point in enumerate(grid, 1):
            logger.info("Trial %d of %d: %s.", number, len(grid), _trial_name(point))
            trials.append(_trial(point, place, decoding, launcher, discard_models))
        if not any(trial.summary for trial in trials):
            raise CtrlkitError(f"No trial finished. {trials[0].error}")
        found = Sweep(folder, metric, trials)
        best: dict[str, Any] = {"epochs": found.best.epochs, "learning_rate": found.best.learning_rate}
        with place.publishing() as ready:
            for name in (_IDENTITY, *files):
                shutil.copy(folder / name, ready)
            results = {"metric": metric, "best": best, "trials": [asdict(trial) for trial in trials]}
            write_figures(ready / _RESULTS, results)
            if by_name and isinstance(settings.data, str):
                (ready / _BEST).write_bytes(_recipe(replace(settings, **best), folder / _BEST))
    return found


def _trial_name(point: TrainingSettings) -> str:
    return f"epochs-{point.epochs:.12g}_rate-{point.learning_rate:.12g}"


def _trial(
    point: TrainingSettings, output: Output, decoding: str, launcher: str | None, discard: bool
) -> Trial:
    assert point.epochs and point.learning_rate
    place = output.path / _trial_name(point)
    model, scores = place / "model", place / "evaluation"
    if not (scores / SUMMARY).exists():
        subset = replace(point, data=str(output.path / _TRAINING), output=str(model), **_FROM_SUBSET)
        try:
            _train(replace(subset, resume=True, eval_prompts=0), launcher, output, place / "recipe.yaml")
            gc.collect()
            _score(point, model, output.path / _SELECTION, decoding, scores)
        except CtrlkitError as error:
            # A rate that is too high diverges, and the rest of the grid is still worth running.
            logger.warning("The trial failed. %s", error)
            return Trial(point.epochs, point.learning_rate, error=str(error))
        finally:
            gc.collect()
    if discard and model.exists():
        Output(model, RUN, overwrite=True).remove()
    return Trial(point.epochs, point.learning_rate, Report.read(scores).summary)


def _train(settings: TrainingSettings, launcher: str | None, output: Output, recipe: Path) -> None:
    if launcher is None:
        run_training(plan_training(settings))
        return
    with output.writing(recipe) as aside:
        aside.write_bytes(_recipe(settings, recipe))
    # Its output joins the progress on stderr.
    if status := subprocess.call([*shlex.split(launcher), "train", "--recipe", str(recipe)], stdout=2):
        raise CtrlkitError(f"The launcher stopped with status {status}. Its messages are above.")


def _score(settings: TrainingSettings, folder: Path, selection: Path, decoding: str, output: Path) -> None:
    objects = [each for each in settings.attributes if not isinstance(each, str)]
    model = ControlledModel.from_pretrained(folder, attributes=objects, load=False, device=settings.device)
    evaluate(model, selection, decoding=decoding, output=output, resume=True, **settings.scoring)


def _changed(settings: TrainingSettings) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    usual = TrainingSettings(attributes=[None])
    return {name: value for name, value in vars(settings).items() if value != getattr(usual, name)}


def _recipe(settings: TrainingSettings, path: Path) -> bytes:
    body = yaml.safe_dump(_changed(settings), sort_keys=False)
    return f"# ctrlkit train --recipe {shlex.quote(str(path))}\n{body}".encode()
