"""`ctrlkit attributes` and `ctrlkit measure`."""

import click

from ctrlkit.attributes.registry import get_gauges, installed
from ctrlkit.cli.options import attribute_settings, column_options, echo_json, setting_option
from ctrlkit.core.dial import range_text
from ctrlkit.core.terminal import format_table
from ctrlkit.data.measuring import measure_rows
from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns


@click.command()
def attributes() -> None:
    """List the installed attributes."""
    registry = installed()
    rows = [
        (name, range_text(*gauge.bounds), gauge.package, gauge.description)
        for name, gauge in sorted(registry.gauges.items())
    ]
    click.echo(format_table(("name", "bounds", "package", "description"), rows))
    for problem in registry.problems:
        click.echo(problem, err=True)


@click.command()
@click.option(
    "--attribute", "names", multiple=True, required=True, metavar="NAME", help="Repeat for several."
)
@click.option("--data", required=True, metavar="FILE_OR_HUB_ID")
@setting_option
@column_options
def measure(
    names: tuple[str, ...],
    data: str,
    settings: tuple[str, ...],
    prompt_column: str | None,
    answer_column: str | None,
    context_column: str | None,
    split: str | None,
) -> None:
    """Measure each row's answer. Prints one JSON object a row."""
    gauges = get_gauges(names, attribute_settings(settings))
    rows = read_rows(data, Columns(prompt_column, answer_column, context_column), split=split, need="answer")
    for values in measure_rows(rows, gauges):
        echo_json(values)
