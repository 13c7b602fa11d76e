"""`ctrlkit data`."""

import shlex
from dataclasses import asdict, replace
from os.path import isfile
from pathlib import Path
from typing import Any

import click

from ctrlkit.attributes.registry import get_gauges
from ctrlkit.cli import options
from ctrlkit.core.terminal import format_table
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.output import FILE, Output


@click.group()
def data() -> None:
    """Make training data, and describe it."""


@data.command()
@click.option(
    "--attribute", "attributes", multiple=True, required=True, metavar="NAME", help="Repeat for several."
)
@click.option("--prompts", "--data", required=True, metavar="FILE_OR_HUB_ID", help="Rows of prompts.")
@click.option("--output", required=True, metavar="FILE.jsonl")
@click.option("--model", metavar="ID", help="[default: SmolLM2-135M-Instruct]")
@click.option("--samples", type=int, help="Answers to sample for each prompt.  [default: 8]")
@click.option("--keep", type=int, help="Answers to keep for each prompt.  [default: 3]")
@click.option("--max-tokens", type=int, help="Discard answers that run longer.  [default: 320]")
@click.option("--temperature", type=float, help="[default: 0.7]")
@click.option("--seed", type=int, help="[default: 0]")
@options.bounds_option
@options.setting_option
@options.column_options
@options.model_options
@click.option("--overwrite", is_flag=True, help="Replace --output if it exists.")
def bootstrap(**given: Any) -> None:
    """Sample answers to prompts, and keep contrasting ones. Run it again to resume."""
    given |= options.take_attribute_options(given)
    columns = options.take_columns(given)
    # Checked before torch is imported, so that a slip is reported at once.
    get_gauges(given["attributes"], given["attribute_settings"])
    Output(given["output"], inputs=[given["prompts"]], overwrite=given["overwrite"]).check()

    from ctrlkit.data.bootstrap import bootstrap as run

    output = run(columns=columns, **options.only_given(given))
    names = " ".join(f"--attribute {name}" for name in given["attributes"])
    click.echo(
        f"\nRead some of them, then:\n  ctrlkit train {names} --data {shlex.quote(str(output))}", err=True
    )


binning_options = options.together(
    click.option("--attribute", multiple=True, metavar="NAME", help="[default: word_count]"),
    click.option("--bins", type=int, help="Equal bins over the bounds.  [default: 8]"),
    options.bounds_option,
    options.setting_option,
    options.column_options,
    click.option("--workers", type=int, help="Processes.  [default: one for each core]"),
)


def _binning_arguments(given: dict[str, Any]) -> dict[str, Any]:
    attribute, *others = given.pop("attribute") or [None]
    if others:
        raise CtrlkitError("Rows are binned by one attribute. Give --attribute once.")
    parsed = {"attribute": attribute, "columns": options.take_columns(given)}
    parsed |= options.take_attribute_options(given)
    return options.only_given(given | parsed)


@data.command()
@click.option(
    "--source",
    "--data",
    "sources",
    multiple=True,
    metavar="FILE_OR_HUB_ID",
    help="Repeat for several.  [default: MS MARCO (non-commercial research only), OpenAssistant 1 and 2, "
    "and Dolly, from the Hub]",
)
@click.option(
    "--evaluation",
    multiple=True,
    metavar="FILE_OR_HUB_ID",
    help="A set whose prompts stay out of training. It is copied to DIR/evaluation. Repeat for several.",
)
@click.option("--output", metavar="DIR", default="data/verbosityctrl", show_default=True)
@click.option("--rows", type=int, help="Training rows, as even as the sources allow.  [default: equal bins]")
@click.option("--validation-rows", type=int, help="[default: a tenth, at most 1,000]")
@click.option("--language", metavar="CODE", help="The language to keep, or 'any'.  [default: en]")
@click.option(
    "--coding-filter",
    type=click.Choice(["paper", "words", "none"]),
    help="Drop rows with a coding keyword anywhere, only as a whole word, or never.  [default: paper]",
)
@binning_options
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier build in --output.")
def build(**given: Any) -> None:
    """Filter and balance sources into train, validation and range sets, as the CIE paper does."""
    from ctrlkit.data.building.run import build as run

    manifest = run(**_binning_arguments(given))
    lines = [("Read", manifest["read"])]
    lines += [(f"Dropped: {reason}", count) for reason, count in manifest["dropped"].items()]
    lines += [(str(Path(given["output"], name)), file["rows"]) for name, file in manifest["files"].items()]
    click.echo(format_table(("", "Rows"), [(label, f"{count:,}") for label, count in lines]))


@data.command()
@click.argument("paths", nargs=-1, metavar="DIR_FILE_OR_HUB_ID...")
@click.option("--data", "more", multiple=True, metavar="FILE_OR_HUB_ID", help="The same as an argument.")
@binning_options
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--plot", type=Path, metavar="FILE.png", help="Also draw the histograms (.png, .svg or .pdf).")
@click.option("--overwrite", is_flag=True, help="Replace --plot if it exists.")
def stats(
    paths: tuple[str, ...],
    more: tuple[str, ...],
    as_json: bool,
    plot: Path | None,
    overwrite: bool,
    **given: Any,
) -> None:
    """Print each set's mean, range, spread and histogram. A built folder stands for all of its files."""
    from ctrlkit.data.building.stats import stats as run

    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CtrlkitError(f"Can't draw {plot}. End its name in .png, .svg or .pdf.")
    kind = replace(FILE, option="--plot")
    if (
        output := Output(plot, kind, inputs=filter(isfile, [*paths, *more]), overwrite=overwrite)
        if plot
        else None
    ):
        output.check()
    found = run([*paths, *more], **_binning_arguments(given))
    if as_json:
        options.echo_json(asdict(found))
    else:
        click.echo(found)
    if output:
        with output.claimed(), output.publishing() as ready:
            found.figure().savefig(ready)
