"""`ctrlkit train` and `ctrlkit sweep`."""

import gc
import random
import shlex
import time
from pathlib import Path
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.cli.options import SOURCE, option
from ctrlkit.core.dial import Dial
from ctrlkit.core.request import MODES
from ctrlkit.data.starter_set import held_out_rows
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.cases import draw_targets, with_one_count
from ctrlkit.store.card import example_value
from ctrlkit.store.manifest import GUIDE, METHODS, read_record
from ctrlkit.training import processes
from ctrlkit.training.plan import TrainingPlan, plan_training
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.subset import as_records

_GRACE_SECONDS = 15
training_options = options.together(
    option("--attribute attributes", "NAME", "Repeat for several dials.", multiple=True),
    option(
        "--model",
        "ID",
        "A Hub id, a folder or a run.  [default: granite-4.0-350m, or SmolLM2-135M to fine-tune]",
    ),
    option("--recipe", "FILE", "A YAML file of settings. Options given here win over it."),
    option("--method", click.Choice(METHODS), "[default: guide, or feedback with a fine-tuning option]"),
    option("--full", bool, "Train every weight instead of a LoRA adapter."),
    options.measuring,
    options.seed,
    options.hardware,
    option("--reference", "ID", "The model that judges endings, or 'none'."),
)


@click.command()
@training_options
@option("--data", SOURCE, "[default: the built-in starter set]")
@option("--output", "DIR", "[default: runs/NAME]")
@option("--answers", int, "The model's own answers that guides learn from.  [default: 480]")
@option("--label-column label_columns", "NAME", "A column to use as a dial.", multiple=True)
@option("--epochs", float, "[default: 1 of your data, or up to 4 if it is little]")
@option("--max-steps", int, "Train for exactly this many steps.")
@option("--batch-size", int, "In each process.  [default: 4]")
@option("--gradient-accumulation", int, "[default: 1]")
@option("--gradient-checkpointing", bool, "Use less memory and more time.")
@option("--zero-stage", int, "2 or 3: shard over a launcher's processes with DeepSpeed.")
@option("--learning-rate", float, "For the adapter or the weights.")
@option("--max-rows", int, "Use a random subset of the data.")
@option("--max-length", int, "Drop rows with more tokens.  [default: 2048]")
@option("--save-steps", int, "Steps between checkpoints.  [default: 50]")
@option("--report-to", "LOGGER", "A Trainer logger: tensorboard, wandb, ...", multiple=True)
@option("--eval-prompts", int, "Size of the closing evaluation, 0 for none.  [default: 32]")
@option("--resume", bool, "Go on with an interrupted run.")
@option("--overwrite", bool, "Replace an existing run, once the new one has finished.")
def train(recipe: str | None, **given: Any) -> None:
    """Train a dial for each attribute."""
    try:
        chosen = TrainingSettings.create(recipe, **options.only_given(given))
        plan = plan_training(chosen, recipe, hold_out=chosen.eval_prompts)

        from ctrlkit.training.run import run_training

        folder = run_training(plan)
    except (CtrlkitError, OSError) as error:
        if not processes.rank():
            raise
        # If the first process has the same error, it reports it and the launcher then stops this one.
        time.sleep(_GRACE_SECONDS)
        raise CtrlkitError(f"Process {processes.rank()}: {error}") from error
    processes.leave()
    if processes.rank():
        return
    click.echo(f"Saved to {folder}.", err=True)
    gc.collect()
    _evaluate_briefly(folder, plan)


def _evaluate_briefly(folder: Path, plan: TrainingPlan) -> None:
    settings = plan.settings
    hardware: dict[str, Any] = {name: getattr(settings, name) for name in ("device", "device_map", "dtype")}
    if settings.method == GUIDE:
        # These answers are longer than training's, and mustn't need more memory than it did.
        trained = read_record(folder)["training"]
        hardware |= {"dtype": trained["dtype"], "batch_size": trained["batch_size"] // 4}
    model = ctrlkit.ControlledModel.from_pretrained(folder, load=False, **hardware)
    dials = list(model.dials.values())
    if settings.eval_prompts and plan.gauges:
        if settings.data is not None and not plan.held_out:
            click.echo("The data has too few prompts to spare, so these are the built-in ones.", err=True)
        records = as_records(plan.held_out) or _built_in_cases([d for d in dials if d.gauge])
        try:
            click.echo(ctrlkit.evaluate(model, records, limit=settings.eval_prompts, **settings.scoring))
        except CtrlkitError as error:
            click.echo(f"The model is saved, but its evaluation couldn't run. {error}", err=True)
    targets = " ".join(f"--set {dial.name}={example_value(dial)}" for dial in with_one_count(dials))
    command = f'ctrlkit generate {shlex.quote(str(folder))} "Why is the sky blue?" {targets}'
    click.echo(f"\nNext:\n  {command}", err=True)


def _built_in_cases(dials: list[Dial]) -> list[dict[str, Any]]:
    rng = random.Random(0)
    return [
        {"prompt": row.messages, "controls": draw_targets(with_one_count(dials, turn), {}, rng)}
        for turn, row in enumerate(held_out_rows())
    ]


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else [click.FLOAT(part, parameter, context) for part in text.split(",")]


@click.command()
@training_options
@option("--data", SOURCE, "The training data, never the set that you report.")
@option("--epochs", "N,N,...", "[default: 3,5,7]", callback=_numbers)
@option("--learning-rates", "R,R,...", "[default: 5e-6,1e-5,5e-5,1e-4]", callback=_numbers)
@option("--rows", int, "Rows to train on.  [default: 10000]")
@option("--selection-rows", int, "Other rows to score each trial on.  [default: 200]")
@option("--metric", str, "mae, cpr, cpr@0.05 or cpr@0.1.  [default: mae]")
@option("--decoding", click.Choice(MODES), "[default: plain]")
@option("--launcher", "COMMAND", "Trains each trial: 'torchrun --nproc-per-node 8 -m ctrlkit'.")
@option("--discard-models", bool, "Delete each trial's weights once it is scored.")
@option("--output", "DIR", "[default: runs/sweep]")
def sweep(**given: Any) -> None:
    """Search over epochs and learning rate on a subset of the data. Run it again to resume."""
    found = ctrlkit.sweep(**options.only_given(given))
    click.echo(found)
    click.echo(f"\nNext:\n  ctrlkit train --recipe {shlex.quote(str(found.folder / 'best.yaml'))}", err=True)
