"""`ctrlkit sweep`."""

import shlex
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.core.request import MODES
from ctrlkit.store.manifest import METHODS


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else [click.FLOAT(part, parameter, context) for part in text.split(",")]


@click.command()
@click.option("--attribute", "attributes", multiple=True, metavar="NAME", help="Repeat for several dials.")
@click.option("--recipe", metavar="FILE", help="Training settings. Options given here win over it.")
@click.option("--data", metavar="FILE_OR_HUB_ID", help="The training data, never the set that you report.")
@click.option("--model", metavar="ID", help="[default: SmolLM2-135M-Instruct]")
@click.option("--method", type=click.Choice(METHODS), help="[default: feedback]")
@click.option("--full", is_flag=True, help="Train every weight instead of a LoRA adapter.")
@click.option("--epochs", metavar="N,N,...", callback=_numbers, help="[default: 3,5,7]")
@click.option("--learning-rates", metavar="R,R,...", callback=_numbers, help="[default: 5e-6,1e-5,5e-5,1e-4]")
@click.option("--rows", type=int, help="Rows to train on.  [default: 10000]")
@click.option("--selection-rows", type=int, help="Other rows to score each trial on.  [default: 200]")
@click.option("--metric", help="mae, cpr, cpr@0.05 or cpr@0.1.  [default: mae]")
@click.option("--decoding", type=click.Choice(MODES), help="[default: plain]")
@click.option("--reference", metavar="ID", help="The model that judges endings, or 'none'.")
@click.option(
    "--launcher", metavar="COMMAND", help="Trains each trial: 'torchrun --nproc-per-node 8 -m ctrlkit'."
)
@click.option("--discard-models", is_flag=True, help="Delete each trial's weights once it is scored.")
@click.option("--output", metavar="DIR", help="[default: runs/sweep]")
@click.option("--seed", type=int, help="[default: 0]")
@options.bounds_option
@options.setting_option
@options.column_options
@options.hardware_options
def sweep(**given: Any) -> None:
    """Search over epochs and learning rate on a subset of the data. Run it again to resume."""
    given |= options.take_attribute_options(given)
    found = ctrlkit.sweep(**options.only_given(given))
    click.echo(found)
    click.echo(f"\nNext:\n  ctrlkit train --recipe {shlex.quote(str(found.folder / 'best.yaml'))}", err=True)
