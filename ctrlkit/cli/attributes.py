"""`ctrlkit attributes` and `ctrlkit measure`."""

from typing import Any

import click

from ctrlkit.attributes.registry import get_gauges, installed
from ctrlkit.cli import options
from ctrlkit.cli.options import SOURCE, option
from ctrlkit.core.dial import range_text
from ctrlkit.core.terminal import format_table
from ctrlkit.data.measuring import measure_rows
from ctrlkit.data.reading import read_rows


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
@options.attributes
@option("--data", SOURCE, required=True)
@options.settings
@options.columns
def measure(data: str, split: str | None, **given: Any) -> None:
    """Measure each row's answer. Prints one JSON object a row."""
    gauges = get_gauges(given["attributes"], given["attribute_settings"])
    rows = read_rows(data, options.take_columns(given), split=split, need="answer")
    for values in measure_rows(rows, gauges):
        options.echo_json(values)
