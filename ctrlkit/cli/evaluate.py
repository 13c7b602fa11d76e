"""`ctrlkit evaluate`."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

from ctrlkit.cli import options
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.cases import sweep_values
from ctrlkit.store.hub import is_hub_id, locate
from ctrlkit.store.manifest import read_manifest
from ctrlkit.store.output import UNFINISHED


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--data", metavar="FILE_OR_HUB_ID", help="[default: the 100 held-out prompts]")
@options.column_options
@click.option("--limit", type=click.IntRange(1), help="Use only the first rows.")
@click.option("--sweep", multiple=True, metavar="NAME=LO:HI:STEP", help="Ask every prompt for each value.")
@click.option(
    "--range", "ranges", multiple=True, metavar="NAME=LO:HI", help="Draw targets at random from this."
)
@click.option("--ruler-set", metavar="NAME", help="Ask this dial for 10, 30, 50 or 80, and add PM and FM.")
@options.set_option
@click.option(
    "--interference-prompts",
    type=click.IntRange(0),
    help="Prompts on which each of several dials is swept alone.  [default: 20]",
)
@click.option(
    "--reference", metavar="ID", help="The model that judges endings, or 'none'.  [default: SmolLM2-360M]"
)
@click.option("--untuned", is_flag=True, help="Score the base model under the same decoding.")
@click.option(
    "--baseline",
    metavar="all|N",
    help="Score the base model with the target in its prompt: wording N, or all, with random and best.",
)
@click.option(
    "--attribute", "attributes", multiple=True, metavar="NAME", help="DIR is then a base model or its Hub id."
)
@options.bounds_option
@options.setting_option
@click.option("--output", metavar="DIR", help="[default: a new folder in DIR/evaluations]")
@click.option("--overwrite", is_flag=True, help="Replace an evaluation in --output.")
@click.option("--resume", is_flag=True, help="Go on with an interrupted evaluation: --output, or the latest.")
@options.decoding_options
@click.option("--seed", type=int, help="[default: 0]")
@options.model_options
def evaluate(
    folder: str, untuned: bool, baseline: str | None, attributes: tuple[str, ...], **given: Any
) -> None:
    """Score a checkpoint or a baseline. Prints a table, and writes the summary, the samples and plots."""
    described, reference = options.take_attribute_options(given), given.pop("reference")
    if not (baseline in (None, "all") or str(baseline).isdecimal()):
        raise CtrlkitError(f"Can't read --baseline {baseline}. Give all, or a prompt's number such as 3.")
    if attributes and not (baseline or untuned):
        raise CtrlkitError(
            "--attribute scores a model that has no training. Add --baseline all or --untuned."
        )
    if any(described.values()) and not attributes:
        raise CtrlkitError(
            "A checkpoint has its own bounds and settings. Leave them out, or add --attribute."
        )
    sweeps = options.numbers(given["sweep"], "NAME=LO:HI:STEP")
    given["sweep"] = {name: sweep_values(*ends) for name, ends in sweeps.items()}
    given["ranges"] = options.bounds(given["ranges"])
    given["controls"] = options.assignments(given.pop("targets"), "--set NAME=VALUE")
    columns, model_options = options.take_columns(given), options.take_model_options(given)
    path = Path("runs") if attributes else locate(folder)
    manifest = None if attributes else read_manifest(path)
    home = Path() if manifest and is_hub_id(folder) else path
    if not (output := given["output"]) and given["resume"]:
        output = max((str(each.parent) for each in home.glob(f"evaluations/*/{UNFINISHED}")), default=None)
    output = output or str(home / "evaluations" / f"{datetime.now():%Y-%m-%d-%H%M%S}")

    from ctrlkit.controlled import ControlledModel
    from ctrlkit.evaluation.baselines import base_with_dials, evaluate_baselines
    from ctrlkit.evaluation.run import evaluate as run

    if manifest:
        model = ControlledModel(manifest, path, **model_options)
    else:
        model = base_with_dials(folder, attributes, **described | model_options)
    chosen: dict[str, Any] = options.only_given(given) | {"columns": columns, "output": output}
    if reference:
        chosen["reference"] = options.reference_model(reference)
    if baseline:
        reports = evaluate_baselines(model, wording=None if baseline == "all" else int(baseline), **chosen)
        click.echo("\n\n\n".join(map(str, reports.values())))
    else:
        click.echo(run(model.untuned() if untuned else model, **chosen))
    click.echo(f"Wrote {output}.", err=True)
