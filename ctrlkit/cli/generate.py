"""`ctrlkit generate`."""

import sys
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.cli.options import option
from ctrlkit.core.request import Request
from ctrlkit.data.batch import Batch
from ctrlkit.engines.choice import check_engine
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.combining import open_checkpoints


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("prompt", required=False)
@options.controls
@option("--system", "TEXT", "A system message for PROMPT.")
@option("--input source", "FILE", "Rows of prompts and controls, in place of PROMPT.")
@options.columns
@option("--output", "FILE", "For --input's results: JSON lines, .csv or .tsv.  [default: stdout]")
@option("--overwrite", bool, "Replace --output if it exists.")
@option("--resume", bool, "Go on with an interrupted --output.")
@option("--json as_json", bool, "Print the whole result as JSON.")
@options.decoding
@option("--seed", int, "Makes sampling repeatable.")
@options.others
@options.model
@options.engine
def generate(
    folder: str, others: Any, prompt: str | None, source: str | None, as_json: bool, **given: Any
) -> None:
    """Answer PROMPT ('-' reads it from stdin) with the dials set."""
    system, batching = given.pop("system"), options.take(given, "output", "overwrite", "resume", "split")
    if (prompt is None) == (source is None):
        raise CtrlkitError("Give either a prompt or --input FILE.")
    if source is None and "output" in batching:
        raise CtrlkitError("--output goes with --input. For one prompt, redirect stdout.")
    if "resume" in batching and "output" not in batching:
        raise CtrlkitError("--resume goes on with a file of results. Give the --output that it had.")
    if source is not None and system is not None:
        raise CtrlkitError("--system goes with one prompt. In a file, give each row a `system` column.")
    columns, model_options = options.take_columns(given), options.take(given, *options.FOR_MODEL)
    template = Request("", **options.only_given(given))
    # Checked before torch is imported, so that a slip is reported at once.
    manifest, path = open_checkpoints([folder, *others])
    manifest.goals(template.controls, template.clamp)
    check_engine(manifest, **model_options)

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
