"""`evaluate`: ask a model for many targets, and score what it gives."""

import os
import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from ctrlkit.attributes.gauge import check_bounds
from ctrlkit.controlled import ControlledModel
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.core.dial import Target
from ctrlkit.core.request import Request
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.data.rows import Columns
from ctrlkit.data.starter_set import held_out_rows
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation import cases as planning
from ctrlkit.evaluation import ruler
from ctrlkit.evaluation.answering import answer_cases
from ctrlkit.evaluation.interference import interference, interference_cases
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import Report, check_unused
from ctrlkit.evaluation.scoring import ending_metrics, ending_verdicts, score
from ctrlkit.model import loading
from ctrlkit.store.manifest import UNTUNED


def evaluate(
    model: ControlledModel | str | os.PathLike[str],
    data: Source | None = None,
    *,
    columns: Columns | None = None,
    split: str | None = None,
    limit: int | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    ranges: planning.Ranges | None = None,
    controls: Mapping[str, Target] | None = None,
    ruler_set: str | None = None,
    wording: int | None = None,
    interference_prompts: int = 20,
    reference: str | Reference | None = DEFAULT_REFERENCE,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    """docs/evaluation.md describes each argument. `options` are fields of `Request`, such as `decoding`."""
    started = time.perf_counter()
    check_unused(output, overwrite)
    if not isinstance(model, ControlledModel):
        model = ControlledModel.from_pretrained(model, load=False)
    manifest, ranges, controls = model.manifest, ranges or {}, dict(controls or {})
    options.setdefault("decoding", "search" if manifest.method == "feedback" else "plain")
    template = Request("", controls, seed=seed, **options)
    typed = [*controls.items(), *((name, v) for name, values in (sweep or {}).items() for v in values)]
    for name, target in [*typed, *((n, end) for n, ends in ranges.items() for end in check_bounds(ends, n))]:
        manifest.goals({name: target}, template.clamp)
    if wording and manifest.method != UNTUNED:
        raise CtrlkitError("A prompt baseline is for the base model. Call evaluate_baselines.")
    if ruler_set:
        _check_ruler_set(model, ruler_set, bool(sweep or ranges or ruler_set in controls))

    rows = (
        held_out_rows() if data is None else read_rows(data, columns or Columns(), split=split, need="prompt")
    )
    rows = rows[:limit]
    if ruler_set:
        cases = ruler.ruler_cases(rows, ruler_set, seed)
    elif sweep:
        cases = planning.swept_cases(rows, sweep)
    else:
        cases = planning.own_cases(rows, manifest.dials, ranges, seed)
    cases = [replace(case, controls=case.controls | controls) for case in cases]
    free = [dial for dial in manifest.dials if dial.gauge and dial.name not in controls]
    probes = interference_cases(rows[:interference_prompts], free, ranges, seed) if len(free) > 1 else []
    probes = (
        [] if sweep or ruler_set else [replace(case, controls=case.controls | controls) for case in probes]
    )
    if isinstance(reference, str):
        loading.load_config(reference)
    if output is not None:
        Path(output).mkdir(parents=True, exist_ok=True)

    results, goals = answer_cases(model, [*cases, *probes], template, wording)
    judge = Reference(reference, str(model.device)) if isinstance(reference, str) else reference
    figures, samples = score(results[: len(cases)], goals[: len(cases)], judge, ruler_set)
    if judge and (answers := [answer_text(row) for row in rows if answer_text(row)]):
        figures["data_answers"] = ending_metrics(ending_verdicts(answers, [True] * len(answers), judge))
    if probes:
        figures["interference"] = interference(results[len(cases) :], free, ranges)
    context = {
        "method": manifest.method,
        "baseline": f"prompt-{wording}" if wording else None,
        "decoding": template.decoding,
        "checkpoint": model.folder and str(model.folder),
        "base_model": manifest.base_model,
        "data": os.fspath(data) if isinstance(data, str | os.PathLike) else None,
        "split": split,
        "request": {key: value for key, value in vars(template).items() if key != "prompt"},
        "sweep": sweep and {name: list(values) for name, values in sweep.items()},
        "ranges": dict(ranges),
        "ruler_set": ruler_set,
        "reference": judge and judge.name,
        "device": f"{model.device}, {str(model.dtype).removeprefix('torch.')}, {platform.machine()}",
        "versions": {name: metadata.version(name) for name in ("ctrlkit", "torch", "transformers")},
        "seconds": round(time.perf_counter() - started, 1),
    }
    report = Report(context | figures, samples)
    if output is not None:
        report.write(Path(output))
    return report


def _check_ruler_set(model: ControlledModel, name: str, other_targets: bool) -> None:
    if other_targets:
        raise CtrlkitError(f"--ruler-set chooses the targets. Leave out --sweep, --range and --set {name}.")
    try:
        for target in ruler.TARGETS:
            model.manifest.goals({name: target})
    except CtrlkitError as error:
        cause = str(error).partition(" Choose")[0]
        raise CtrlkitError(f"{cause} --ruler-set needs a dial that covers {ruler.TARGETS}.") from error
