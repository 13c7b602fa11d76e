"""`ctrlkit export` and `ctrlkit push`."""

from typing import Any

import click

from ctrlkit.cli import options
from ctrlkit.cli.options import option
from ctrlkit.export.grid import DEFAULT_GRID
from ctrlkit.export.plan import FORMATS, ExportPlan
from ctrlkit.store import hub
from ctrlkit.store.manifest import GUIDE


@click.command()
@click.argument("folder", metavar="DIR")
@option("--to", click.Choice(list(FORMATS)), "For transformers, or for llama.cpp.", required=True)
@option("--output", "PATH", "A new folder for hf, or a file for gguf.", required=True)
@option("--grid", int, f"The most tokens for each dial.  [default: {DEFAULT_GRID}]")
@option("--dtype", str, "float32, bfloat16 or float16.  [default: float32]")
@option("--overwrite", bool, "Replace an earlier export.")
def export(folder: str, output: str, **given: Any) -> None:
    """Write a plain model for stock engines. For guides, the model beneath them, as a GGUF file."""
    plan = ExportPlan(folder, output, **options.only_given(given))

    from ctrlkit.export.run import run_export

    written = run_export(plan)
    advice = "Set its dials with the chat template's `controls` variable."
    if plan.manifest.method == GUIDE:
        advice = f"It holds the model alone: run the dials in {folder} on it with --engine llama.cpp --gguf."
    click.echo(f"Wrote {written}. {advice}", err=True)


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("repo_id", metavar="OWNER/NAME")
@option("--public", bool, "Let anyone see it.  [default: private]")
@option("--overwrite", bool, "Commit to a repository that already holds files.")
def push(folder: str, repo_id: str, public: bool, overwrite: bool) -> None:
    """Upload a checkpoint and its card to the Hugging Face Hub."""
    click.echo(hub.push(hub.locate(folder), repo_id, private=not public, overwrite=overwrite))
