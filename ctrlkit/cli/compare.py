"""`ctrlkit compare` and `ctrlkit judge`."""

import os
from collections.abc import Iterable
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.cli.options import option


def labelled(items: Iterable[str]) -> list[Any]:
    """Each `DIR` or `LABEL=DIR`. A folder whose own name holds an equals sign is a folder."""
    return [tuple(item.split("=", 1)) if "=" in item and not os.path.exists(item) else item for item in items]


@click.command()
@click.argument("folders", metavar="[LABEL=]DIR...", nargs=-1, required=True)
@option("--against", "NAME", "The row to show changes from.  [default: the last prompt]")
@option("--samples", int, "Prompts of each set whose answers are shown.  [default: 3]")
@option("--seed", int, "Chooses those prompts.  [default: 0]")
@option("--output", "DIR", default="runs/comparison", show_default=True)
@option("--overwrite", bool, "Replace a report in --output.")
def compare(folders: tuple[str, ...], **given: Any) -> None:
    """Set evaluations side by side. Prints Markdown tables, and writes report.md and report.html."""
    click.echo(ctrlkit.compare(labelled(folders), **options.only_given(given)))
    click.echo(f"Wrote report.md and report.html in {given['output']}.", err=True)


@click.command()
@click.argument("folders", metavar="[LABEL=]DIR...", nargs=-1, required=True)
@option("--against", "DIR", "An evaluation, or baselines for their best.", required=True)
@option("--model", "ID", "The judge: a local model, or one of --endpoint's.", required=True)
@option("--endpoint", "URL", "An OpenAI-compatible server, which is sent the answers.")
@option("--api-key-env", "VARIABLE", "Holds the server's key.  [default: send no key]")
@option("--concurrency", int, "Requests to the server at once.  [default: 4]")
@option("--retries", click.IntRange(0), "For each request that fails.  [default: 5]")
@option("--temperature", float, "[default: 0]")
@option("--max-tokens", int, "For each reply.  [default: 256 locally, or the server's]")
@option("--limit", int, "Judge only this many pairs of each run, drawn at random.")
@option("--seed", int, "Sets which answer is shown first.  [default: 0]")
@option("--output", "DIR", "[default: judgement/ in the first evaluation]")
@option("--overwrite", bool, "Replace a different judgement in --output.")
@options.model
def judge(folders: tuple[str, ...], **given: Any) -> None:
    """Have a model say which run answers better. Run it again to resume."""
    click.echo(ctrlkit.judge(labelled(folders), **options.only_given(given)))
