"""`ctrlkit generate`."""

import sys
from typing import Any

import click

from ctrlkit.cli import options
from ctrlkit.errors import CtrlkitError


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("prompt", required=False)
@options.set_option
@click.option("--system", metavar="TEXT", help="A system message for PROMPT.")
@click.option("--input", "source", metavar="FILE", help="Rows of prompts and controls, in place of PROMPT.")
@click.option("--output", metavar="FILE", help="Where --input's results go.  [default: stdout]")
@click.option("--overwrite", is_flag=True, help="Replace --output if it exists.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@options.decoding_options
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@options.model_options
def generate(
    folder: str,
    prompt: str | None,
    targets: tuple[str, ...],
    system: str | None,
    source: str | None,
    output: str | None,
    overwrite: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer PROMPT ('-' reads it from stdin) with the dials set."""
    from ctrlkit.core.request import Request
    from ctrlkit.store.hub import locate
    from ctrlkit.store.manifest import read_manifest

    if (prompt is None) == (source is None):
        raise CtrlkitError("Give either a prompt or --input FILE.")
    if source is None and output is not None:
        raise CtrlkitError("--output goes with --input. For one prompt, redirect stdout.")
    if source is not None and system is not None:
        raise CtrlkitError("--system goes with one prompt. In a file, give each row a `system` column.")
    controls = options.assignments(targets, "--set NAME=VALUE")
    model_options = options.take_model_options(given)
    template = Request("", controls, **options.only_given(given))
    # Checked before torch is imported, so that a slip is reported at once.
    path = locate(folder)
    manifest = read_manifest(path)
    manifest.goals(controls, template.clamp)

    if source is not None:
        from ctrlkit.data.batch import answer_file

        answer_file(manifest, path, source, output, template, overwrite, **model_options)
        return

    from ctrlkit.controlled import ControlledModel

    text = sys.stdin.read() if prompt == "-" else str(prompt)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}] if system else text
    request: dict[str, Any] = vars(template) | {"prompt": messages}
    stream = ControlledModel(manifest, path, **model_options).stream(**request)
    if as_json:
        options.echo_json(stream.result.to_dict())
        return
    for piece in stream:
        click.echo(piece, nl=False)
    click.echo()
    click.echo(stream.result.summary(), err=True)
