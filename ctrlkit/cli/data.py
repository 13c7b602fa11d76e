"""`ctrlkit data`."""

import shlex
from dataclasses import asdict, replace
from os.path import isfile
from pathlib import Path
from typing import Any

import click

from ctrlkit.attributes.registry import get_gauges
from ctrlkit.cli import options
from ctrlkit.cli.options import SOURCE, option
from ctrlkit.core.terminal import format_table
from ctrlkit.data.building.filters import CODING_FILTERS
from ctrlkit.data.building.run import build as build_sets
from ctrlkit.data.building.stats import stats as describe
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.output import FILE, Output


@click.command()
@options.attributes
@option("--prompts --data", SOURCE, "Rows of prompts.", required=True)
@option("--output", "FILE.jsonl", required=True)
@option("--model", "ID", "[default: SmolLM2-135M-Instruct]")
@option("--samples", int, "Answers to sample for each prompt.  [default: 8]")
@option("--keep", int, "Answers to keep for each prompt.  [default: 3]")
@option("--max-tokens", int, "Discard answers that run longer.  [default: 320]")
@option("--temperature", float, "[default: 0.7]")
@options.seed
@options.measuring
@options.model
@option("--overwrite", bool, "Replace --output if it exists.")
def bootstrap(**given: Any) -> None:
    """Sample answers to prompts, and keep contrasting ones. Run it again to resume."""
    columns = options.take_columns(given)
    # Checked before torch is imported, so that a slip is reported at once.
    get_gauges(given["attributes"], given["attribute_settings"])
    Output(given["output"], inputs=[given["prompts"]], overwrite=given["overwrite"]).check()

    from ctrlkit.data.bootstrap import bootstrap as run

    output = run(columns=columns, **options.only_given(given))
    names = " ".join(f"--attribute {name}" for name in given["attributes"])
    click.echo(f"\nRead some, then:\n  ctrlkit train {names} --data {shlex.quote(str(output))}", err=True)


binning_options = options.together(
    option("--attribute", "NAME", "[default: word_count]", multiple=True),
    option("--bins", int, "Equal bins over the bounds.  [default: 8]"),
    options.measuring,
    option("--workers", int, "Processes.  [default: one for each core]"),
)


def _binning_arguments(given: dict[str, Any]) -> dict[str, Any]:
    attribute, *others = given.pop("attribute") or [None]
    if others:
        raise CtrlkitError("Rows are binned by one attribute. Give --attribute once.")
    columns = options.take_columns(given)
    return options.only_given(given | {"attribute": attribute, "columns": columns})


_SOURCES = """Repeat for several.  [default: MS MARCO (non-commercial research only), OpenAssistant 1 and 2,
and Dolly, from the Hub]"""
_EVALUATION = "A set whose prompts stay out of training. It is copied to DIR/evaluation. Repeat for several."
_CODING = "Drop rows with a coding keyword anywhere, only as a whole word, or never.  [default: paper]"


@click.command()
@option("--source --data sources", SOURCE, _SOURCES, multiple=True)
@option("--evaluation", SOURCE, _EVALUATION, multiple=True)
@option("--output", "DIR", default="data/verbosityctrl", show_default=True)
@option("--rows", int, "Training rows, as even as the sources allow.  [default: equal bins]")
@option("--validation-rows", int, "[default: a tenth, at most 1,000]")
@option("--language", "CODE", "The language to keep, or 'any'.  [default: en]")
@option("--coding-filter", click.Choice(list(CODING_FILTERS)), _CODING)
@binning_options
@options.seed
@option("--overwrite", bool, "Replace an earlier build in --output.")
def build(**given: Any) -> None:
    """Filter and balance sources into train, validation and range sets, as the CIE paper does."""
    manifest = build_sets(**_binning_arguments(given))
    lines = [("Read", manifest["read"])]
    lines += [(f"Dropped: {reason}", count) for reason, count in manifest["dropped"].items()]
    lines += [(str(Path(given["output"], name)), file["rows"]) for name, file in manifest["files"].items()]
    click.echo(format_table(("", "Rows"), [(label, f"{count:,}") for label, count in lines]))


@click.command()
@click.argument("paths", nargs=-1, metavar="DIR_FILE_OR_HUB_ID...")
@option("--data more", SOURCE, "The same as an argument.", multiple=True)
@binning_options
@option("--json as_json", bool, "Print the figures as JSON.")
@option("--plot", Path, "Also draw the histograms (.png, .svg or .pdf).", metavar="FILE.png")
@option("--overwrite", bool, "Replace --plot if it exists.")
def stats(as_json: bool, plot: Path | None, overwrite: bool, **given: Any) -> None:
    """Print each set's mean, range, spread and histogram. A built folder stands for all of its files."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CtrlkitError(f"Can't draw {plot}. End its name in .png, .svg or .pdf.")
    sources, kind = [*given.pop("paths"), *given.pop("more")], replace(FILE, option="--plot")
    if output := plot and Output(plot, kind, inputs=filter(isfile, sources), overwrite=overwrite):
        output.check()
    found = describe(sources, **_binning_arguments(given))
    if as_json:
        options.echo_json(asdict(found))
    else:
        click.echo(found)
    if output:
        with output.claimed(), output.publishing() as ready:
            found.figure().savefig(ready)
