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
from ctrlkit.store.output import Output

Evaluated = ControlledModel | str | os.PathLike[str]
Reports = dict[str, Report]


def evaluate(model: Evaluated, data: Source | None = None, **options: Any) -> Report:
    """`options` are those of `run_evaluations` and `EvaluationPlan`. docs/evaluation.md describes them."""
    return run_evaluations(opened(model), data, {"": None}, {}, **options)[""]


def opened(model: Evaluated) -> ControlledModel:
    return model if isinstance(model, ControlledModel) else ControlledModel.from_pretrained(model, load=False)


def run_evaluations(
    model: ControlledModel,
    data: Source | None,
    wordings: Mapping[str, int | None],
    derived: Mapping[str, Callable[[list[Report]], Report]],
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    **options: Any,
) -> Reports:
    """A report for each wording, then those derived from them. Each is named by its folder in `output`."""
    plan = EvaluationPlan(model, data, **options)

    def make(work: Path | None) -> Reports:
        journals = {name: Journal(work and work / f"answers-{n}.jsonl") for name, n in wordings.items()}
        asked = {name: plan.report(wording, journals[name]) for name, wording in wordings.items()}
        return asked | {name: derive(list(asked.values())) for name, derive in derived.items()}

    if output is None:
        if resume:
            raise CtrlkitError("Only an evaluation with an output can be resumed. Give the one that it had.")
        return make(None)
    folders = [*wordings, *derived]
    names = [Path(each, name).as_posix() for each in folders for name in EVALUATION_FILES[:3]]
    kind = evaluations(folders)
    place = Output(output, kind, names=names, inputs=[data], overwrite=overwrite, resume=resume)
    plan.context["identity"]["baselines"] = list(wordings.values())
    with place.claimed(plan.context["identity"]) as finished:
        if finished:
            return {name: Report.read(place.path / name) for name in folders}
        reports = make(place.work)
        with place.publishing() as ready:
            for name, report in reports.items():
                report.write(ready / name)
    return reports
