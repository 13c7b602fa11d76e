"""`ctrlkit generate`."""

import sys
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.core.request import Request
from ctrlkit.data.batch import Batch
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.hub import locate
from ctrlkit.store.manifest import read_manifest


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("prompt", required=False)
@options.set_option
@click.option("--system", metavar="TEXT", help="A system message for PROMPT.")
@click.option("--input", "source", metavar="FILE", help="Rows of prompts and controls, in place of PROMPT.")
@options.column_options
@click.option(
    "--output", metavar="FILE", help="For --input's results: JSON lines, .csv or .tsv.  [default: stdout]"
)
@click.option("--overwrite", is_flag=True, help="Replace --output if it exists.")
@click.option("--resume", is_flag=True, help="Go on with an interrupted --output.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@options.decoding_options
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@options.model_options
def generate(
    folder: str, prompt: str | None, system: str | None, source: str | None, as_json: bool, **given: Any
) -> None:
    """Answer PROMPT ('-' reads it from stdin) with the dials set."""
    batching = {key: given.pop(key) for key in ("output", "overwrite", "resume", "split")}
    if (prompt is None) == (source is None):
        raise CtrlkitError("Give either a prompt or --input FILE.")
    if source is None and batching["output"] is not None:
        raise CtrlkitError("--output goes with --input. For one prompt, redirect stdout.")
    if batching["resume"] and batching["output"] is None:
        raise CtrlkitError("--resume goes on with a file of results. Give the --output that it had.")
    if source is not None and system is not None:
        raise CtrlkitError("--system goes with one prompt. In a file, give each row a `system` column.")
    controls = options.assignments(given.pop("targets"), "--set NAME=VALUE")
    columns, model_options = options.take_columns(given), options.take_model_options(given)
    template = Request("", controls, **options.only_given(given))
    # Checked before torch is imported, so that a slip is reported at once.
    path = locate(folder)
    manifest = read_manifest(path)
    manifest.goals(controls, template.clamp)

    if source is not None:
        batch = Batch(manifest, path, source, template, columns=columns, **batching)
        if failed := batch.answer(ctrlkit.ControlledModel(manifest, path, **model_options)):
            raise CtrlkitError(f"{failed:,} of the rows failed. Each has an `error` in its result.")
        return

    text = sys.stdin.read() if prompt == "-" else str(prompt)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}] if system else text
    request: dict[str, Any] = vars(template) | {"prompt": messages}
    stream = ctrlkit.ControlledModel(manifest, path, **model_options).stream(**request)
    if as_json:
        options.echo_json(stream.result.to_dict())
        return
    for piece in stream:
        click.echo(piece, nl=False)
    click.echo()
    click.echo(stream.result.summary(), err=True)
