"""`ctrlkit evaluate`."""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.cli.options import SOURCE, option, pairs
from ctrlkit.engines.choice import check_engine
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.cases import sweep_values
from ctrlkit.store.combining import open_checkpoints
from ctrlkit.store.hub import is_hub_id
from ctrlkit.store.output import UNFINISHED


@click.command()
@click.argument("folder", metavar="DIR")
@option("--data", SOURCE, "[default: the 100 held-out prompts]")
@option("--limit", click.IntRange(1), "Use only the first rows.")
@pairs("--sweep", "NAME=LO:HI:STEP", "Ask every prompt for each value.", options.numbers)
@pairs("--range ranges", "NAME=LO:HI", "Draw targets at random from this.", options.numbers)
@option("--ruler-set", "NAME", "Ask this dial for 10, 30, 50 or 80, and add PM and FM.")
@options.controls
@option(
    "--interference-prompts",
    click.IntRange(0),
    "Prompts on which each of several dials is swept alone.  [default: 20]",
)
@option("--reference", "ID", "The model that judges endings, or 'none'.  [default: SmolLM2-360M]")
@option("--untuned", bool, "Score the base model under the same decoding.")
@option(
    "--baseline",
    "all|N",
    "Score the base model with the target in its prompt: wording N, or all, with random and best.",
)
@option("--attribute attributes", "NAME", "DIR is then a base model or its Hub id.", multiple=True)
@options.measuring
@option("--output", "DIR", "[default: a new folder in DIR/evaluations]")
@option("--overwrite", bool, "Replace an evaluation in --output.")
@option("--resume", bool, "Go on with an interrupted evaluation: --output, or the latest.")
@options.decoding
@options.seed
@options.others
@options.model
@options.engine
def evaluate(
    folder: str, others: Any, untuned: bool, baseline: str | None, attributes: Any, **given: Any
) -> None:
    """Score a checkpoint or a baseline. Prints a table, and writes the summary, the samples and plots."""
    described = options.take(given, "bounds", "attribute_settings")
    if not (baseline in (None, "all") or str(baseline).isdecimal()):
        raise CtrlkitError(f"Can't read --baseline {baseline}. Give all, or a prompt's number such as 3.")
    if attributes and not (baseline or untuned):
        raise CtrlkitError("--attribute scores a model with no training. Add --baseline all or --untuned.")
    if described and not attributes:
        raise CtrlkitError("A checkpoint has its own bounds and settings. Omit them, or add --attribute.")
    given["sweep"] = {name: sweep_values(*ends) for name, ends in given["sweep"].items()}
    columns, model_options = options.take_columns(given), options.take(given, *options.FOR_MODEL)
    if attributes and others:
        raise CtrlkitError("--with adds dials to a checkpoint, not to a base model. Leave out --attribute.")
    manifest, path = (None, Path("runs")) if attributes else open_checkpoints([folder, *others])
    if manifest:
        check_engine(manifest, **model_options)
    home = Path() if manifest and is_hub_id(folder) else path
    if not (output := given["output"]) and given["resume"]:
        output = max((str(each.parent) for each in home.glob(f"evaluations/*/{UNFINISHED}")), default=None)
    output = output or str(home / "evaluations" / f"{datetime.now():%Y-%m-%d-%H%M%S}")

    from ctrlkit.evaluation.baselines import base_with_dials, evaluate_baselines

    if manifest:
        model = ctrlkit.ControlledModel(manifest, path, **model_options)
    else:
        model = base_with_dials(folder, attributes, **described | model_options)
    chosen: dict[str, Any] = options.only_given(given) | {"columns": columns, "output": output}
    if baseline:
        reports = evaluate_baselines(model, wording=None if baseline == "all" else int(baseline), **chosen)
        click.echo("\n\n\n".join(map(str, reports.values())))
    else:
        click.echo(ctrlkit.evaluate(model.untuned() if untuned else model, **chosen))
    click.echo(f"Wrote {output}.", err=True)
