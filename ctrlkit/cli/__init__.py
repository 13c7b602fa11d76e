"""The command line. Commands parse and print; each imports what needs torch when it runs."""

import io
import logging
import os
import re
import sys
from importlib import import_module
from typing import Any

import click

from ctrlkit import __version__
from ctrlkit.cli.attributes import attributes, measure
from ctrlkit.cli.compare import compare, judge
from ctrlkit.cli.evaluate import evaluate
from ctrlkit.cli.export import export, push
from ctrlkit.cli.generate import generate
from ctrlkit.cli.plugin import plugin
from ctrlkit.cli.serve import serve
from ctrlkit.cli.train import sweep, train
from ctrlkit.errors import CtrlkitError, first_line

# Libraries report these under many types of error, so they are known by their words.
_SHORTAGES = {
    r"no space left|disk quota|file too large|PytorchStreamWriter failed|unexpected pos \d": (
        "The disk is full ({}). Free some space, then repeat the command, with --resume if it has that."
    ),
    r"MemoryError|out of memory|can(no|')t allocate memory|not enough memory|bad_alloc": (
        "There isn't enough memory ({}). Lower --batch-size, or use a smaller model or less data."
    ),
}


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Exception as error:
            for words, message in _SHORTAGES.items():
                if not isinstance(error, CtrlkitError) and re.search(words, first_line(error), re.IGNORECASE):
                    raise click.ClickException(message.format(first_line(error))) from error
            if isinstance(error, CtrlkitError | OSError):
                raise click.ClickException(str(error)) from error
            raise


class DataCommands(click.Group):
    """These need NumPy, which is slow to import, so their module is loaded when one is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["bootstrap", "build", "stats"]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(import_module("ctrlkit.cli.data"), name) if name in self.list_commands(ctx) else None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ctrlkit")
def main() -> None:
    """Give a language model dials: train them in minutes, then ask for any values."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("ctrlkit")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)


data = DataCommands("data", help="Make training data, and describe it.")
for command in (
    *(train, generate, evaluate, attributes, measure, plugin, data),
    *(compare, judge, sweep, serve, export, push),
):
    main.add_command(command)
