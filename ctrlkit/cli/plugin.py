"""`ctrlkit plugin new` and `ctrlkit plugin check`."""

import shlex
from typing import Any

import click

from ctrlkit.authoring import check_installed
from ctrlkit.authoring.scaffold import attribute_name, new_plugin
from ctrlkit.cli import options
from ctrlkit.cli.options import option


@click.group()
def plugin() -> None:
    """Write and test an attribute of your own."""


@plugin.command()
@click.argument("name")
@option("--output", "DIR", "A new or empty folder.  [default: ctrlkit-NAME]")
def new(name: str, output: str | None) -> None:
    """Write a plugin package for the attribute NAME. Prints its folder."""
    folder = new_plugin(name, output)
    click.echo(folder)
    click.echo(
        f"Put your own `measure` in its __init__.py, then run:\n"
        f"  pip install -e {shlex.quote(str(folder.absolute()))}\n"
        f"  ctrlkit plugin check {attribute_name(name)}",
        err=True,
    )


@plugin.command()
@click.argument("name")
@options.settings
def check(name: str, attribute_settings: dict[str, Any]) -> None:
    """Test an installed attribute against the contract.

    NAME is an attribute, or a distribution whose attributes are all tested. Exits with 1 if a check fails.
    """
    reports = check_installed(name, attribute_settings)
    click.echo("\n\n".join(map(str, reports)))
    if not all(report.passed for report in reports):
        raise SystemExit(1)
