"""`ctrlkit train`."""

import gc
import shlex
import time
from pathlib import Path
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.data.rows import Columns
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.card import example_value
from ctrlkit.store.manifest import METHODS
from ctrlkit.training import processes
from ctrlkit.training.plan import TrainingPlan, plan_training
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.subset import as_records

_GRACE_SECONDS = 15


@click.command()
@click.option("--attribute", "attributes", multiple=True, metavar="NAME", help="Repeat for several dials.")
@click.option("--model", metavar="ID", help="A Hub id or a folder.  [default: SmolLM2-135M-Instruct]")
@click.option("--data", metavar="FILE_OR_HUB_ID", help="[default: the built-in starter set]")
@click.option("--output", metavar="DIR", help="[default: runs/NAME]")
@click.option("--recipe", metavar="FILE", help="A YAML file of settings. Options given here win over it.")
@click.option("--method", type=click.Choice(METHODS), help="[default: feedback]")
@options.bounds_option
@options.setting_option
@click.option(
    "--label-column", "label_columns", multiple=True, metavar="NAME", help="A column to use as a dial."
)
@options.column_options
@click.option("--full", is_flag=True, help="Train every weight instead of a LoRA adapter.")
@click.option("--epochs", type=float, help="[default: 1 of your data, or up to 4 if it is little]")
@click.option("--max-steps", type=int, help="Train for exactly this many steps.")
@click.option("--batch-size", type=int, help="In each process.  [default: 4]")
@click.option("--gradient-accumulation", type=int, help="[default: 1]")
@click.option("--gradient-checkpointing", is_flag=True, help="Use less memory and more time.")
@click.option("--zero-stage", type=int, help="2 or 3: shard over a launcher's processes with DeepSpeed.")
@click.option("--learning-rate", type=float, help="For the adapter or the weights.")
@click.option("--max-rows", type=int, help="Use a random subset of the data.")
@click.option("--max-length", type=int, help="Drop rows with more tokens.  [default: 2048]")
@click.option("--seed", type=int, help="[default: 0]")
@options.hardware_options
@click.option("--save-steps", type=int, help="Steps between checkpoints.  [default: 50]")
@click.option(
    "--report-to", multiple=True, metavar="LOGGER", help="A Trainer logger: tensorboard, wandb, ..."
)
@click.option("--eval-prompts", type=int, help="Size of the closing evaluation, 0 for none.  [default: 32]")
@click.option("--reference", metavar="ID", help="The model that judges its endings, or 'none'.")
@click.option("--resume", is_flag=True, help="Go on with an interrupted run.")
@click.option("--overwrite", is_flag=True, help="Replace an existing run, once the new one has finished.")
def train(recipe: str | None, **given: Any) -> None:
    """Fine-tune a model with one dial for each attribute."""
    try:
        given |= options.take_attribute_options(given)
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
    model = ctrlkit.ControlledModel.from_pretrained(folder, load=False, device=settings.device)
    if settings.eval_prompts and plan.gauges:
        if settings.data is not None and not plan.held_out:
            click.echo("The data has too few prompts to spare, so these are the built-in ones.", err=True)
        try:
            report = ctrlkit.evaluate(
                model,
                as_records(plan.held_out) or None,
                columns=Columns(labels=tuple(settings.label_columns)),
                limit=settings.eval_prompts,
                interference_prompts=0,
                reference=options.reference_model(settings.reference),
                clamp=True,
            )
            click.echo(report)
        except CtrlkitError as error:
            click.echo(f"The model is saved, but its evaluation couldn't run. {error}", err=True)
    targets = " ".join(f"--set {name}={example_value(dial)}" for name, dial in model.dials.items())
    click.echo(
        f'\nNext:\n  ctrlkit generate {shlex.quote(str(folder))} "Why is the sky blue?" {targets}', err=True
    )
