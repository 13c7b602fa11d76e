"""`ctrlkit compare`."""

import os
from collections.abc import Iterable
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options


def labelled(items: Iterable[str]) -> list[Any]:
    """Each `DIR` or `LABEL=DIR`. A folder whose own name holds an equals sign is a folder."""
    return [tuple(item.split("=", 1)) if "=" in item and not os.path.exists(item) else item for item in items]


@click.command()
@click.argument("folders", metavar="[LABEL=]DIR...", nargs=-1, required=True)
@click.option("--against", metavar="NAME", help="The row to show changes from.  [default: the last prompt]")
@click.option("--samples", type=int, help="Prompts of each set whose answers are shown.  [default: 3]")
@click.option("--seed", type=int, help="Chooses those prompts.  [default: 0]")
@click.option("--output", metavar="DIR", default="runs/comparison", show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace a report in --output.")
def compare(folders: tuple[str, ...], **given: Any) -> None:
    """Set evaluations side by side. Prints Markdown tables, and writes report.md and report.html."""
    click.echo(ctrlkit.compare(labelled(folders), **options.only_given(given)))
    click.echo(f"Wrote report.md and report.html in {given['output']}.", err=True)
