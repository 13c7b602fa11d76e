"""`evaluate`: ask a model for many targets, and score what it gives."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ctrlkit.controlled import ControlledModel
from ctrlkit.data.reading import Source
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.outputs import EVALUATION_FILES, evaluations
from ctrlkit.evaluation.plan import EvaluationPlan
from ctrlkit.evaluation.report import Report
from ctrlkit.store.lines import Journal
from ctrlkit.store.manifest import UNTUNED
from ctrlkit.store.output import Output

Reports = dict[str, Report]


def evaluate(
    model: ControlledModel | str | os.PathLike[str],
    data: Source | None = None,
    *,
    wording: int | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    **options: Any,
) -> Report:
    """docs/evaluation.md describes each argument. `options` are those of `EvaluationPlan`."""
    if not isinstance(model, ControlledModel):
        model = ControlledModel.from_pretrained(model, load=False)
    if wording and model.manifest.method != UNTUNED:
        raise CtrlkitError("A prompt baseline is for the base model. Call evaluate_baselines.")
    return run_plan(EvaluationPlan(model, data, **options), {"": wording}, {}, output, overwrite, resume)[""]


def run_plan(
    plan: EvaluationPlan,
    wordings: Mapping[str, int | None],
    derived: Mapping[str, Callable[[list[Report]], Report]],
    output: str | os.PathLike[str] | None,
    overwrite: bool,
    resume: bool,
) -> Reports:
    """A report for each wording, then those derived from them. Each is named by its folder in `output`."""

    def make(work: Path | None) -> Reports:
        asked = {
            name: plan.report(n, Journal(work and work / f"answers-{n}.jsonl"))
            for name, n in wordings.items()
        }
        return asked | {name: derive(list(asked.values())) for name, derive in derived.items()}

    if output is None:
        if resume:
            raise CtrlkitError("Only an evaluation with an output can be resumed. Give the one that it had.")
        return make(None)
    folders = [*wordings, *derived]
    names = [Path(each, name).as_posix() for each in folders for name in EVALUATION_FILES[:3]]
    inputs = [plan.context["data"]]
    place = Output(
        output, evaluations(folders), names=names, inputs=inputs, overwrite=overwrite, resume=resume
    )
    plan.context["identity"]["baselines"] = list(wordings.values())
    with place.claimed(plan.context["identity"]) as finished:
        if finished:
            return {name: Report.read(place.path / name) for name in folders}
        reports = make(place.work)
        with place.publishing() as ready:
            for name, report in reports.items():
                report.write(ready / name)
    return reports
