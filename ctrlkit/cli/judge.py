"""`ctrlkit judge`."""

from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.cli.compare import labelled


@click.command()
@click.argument("folders", metavar="[LABEL=]DIR...", nargs=-1, required=True)
@click.option("--against", required=True, metavar="DIR", help="An evaluation, or baselines for their best.")
@click.option(
    "--model", required=True, metavar="ID", help="The judge: a local model, or one of --endpoint's."
)
@click.option("--endpoint", metavar="URL", help="An OpenAI-compatible server, which is sent the answers.")
@click.option("--api-key-env", metavar="VARIABLE", help="Holds the server's key.  [default: send no key]")
@click.option("--concurrency", type=int, help="Requests to the server at once.  [default: 4]")
@click.option("--retries", type=click.IntRange(0), help="For each request that fails.  [default: 5]")
@click.option("--temperature", type=float, help="[default: 0]")
@click.option("--max-tokens", type=int, help="For each reply.  [default: 256 locally, or the server's]")
@click.option("--limit", type=int, help="Judge only this many pairs of each run, drawn at random.")
@click.option("--seed", type=int, help="Sets which answer is shown first.  [default: 0]")
@click.option("--output", metavar="DIR", help="[default: judgement/ in the first evaluation]")
@click.option("--overwrite", is_flag=True, help="Replace a different judgement in --output.")
@options.model_options
def judge(folders: tuple[str, ...], **given: Any) -> None:
    """Have a model say which run answers better. Run it again to resume."""
    click.echo(ctrlkit.judge(labelled(folders), **options.only_given(given)))
