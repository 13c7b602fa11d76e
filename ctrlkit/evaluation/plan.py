"""What an evaluation asks, and the report on the answers."""

import os
import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from typing import Any

from ctrlkit.attributes.gauge import check_bounds
from ctrlkit.controlled import ControlledModel
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.core.dial import Target
from ctrlkit.core.request import Request
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.reading import Source, read_rows
from ctrlkit.data.requests import with_columns
from ctrlkit.data.rows import Columns
from ctrlkit.data.starter_set import held_out_rows
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation import cases as planning
from ctrlkit.evaluation import ruler
from ctrlkit.evaluation.answering import answer_cases
from ctrlkit.evaluation.interference import interference, interference_cases
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import Report
from ctrlkit.evaluation.scoring import ending_metrics, ending_verdicts, score
from ctrlkit.store.lines import Journal
from ctrlkit.store.output import digest


class EvaluationPlan:
    def __init__(
        self,
        model: ControlledModel,
        data: Source | None = None,
        *,
        columns: Columns | None = None,
        split: str | None = None,
        limit: int | None = None,
        sweep: Mapping[str, Sequence[float]] | None = None,
        ranges: planning.Ranges | None = None,
        controls: Mapping[str, Target] | None = None,
        ruler_set: str | None = None,
        interference_prompts: int = 20,
        reference: str | Reference | None = DEFAULT_REFERENCE,
        seed: int = 0,
        **options: Any,
    ) -> None:
        """docs/evaluation.md describes each argument. `options` are fields of `Request`."""
        manifest, ranges, controls = model.manifest, ranges or {}, dict(controls or {})
        reference = None if str(reference).lower() == "none" else reference
        options.setdefault("decoding", "search" if manifest.method in ("guide", "feedback") else "plain")
        template = Request("", controls, seed=seed, **options)
        typed = [*controls.items(), *((name, v) for name, values in (sweep or {}).items() for v in values)]
        typed += [(name, end) for name, ends in ranges.items() for end in check_bounds(ends, name)]
        for name, target in typed:
            manifest.goals({name: target}, template.clamp)
        if ruler_set:
            _check_ruler_set(model, ruler_set, bool(sweep or ranges or ruler_set in controls))

        if data is None:
            rows = held_out_rows()[:limit]
        else:
            rows = read_rows(data, columns or Columns(), split=split, need="prompt", extras=True)[:limit]
        free, probes = [dial for dial in manifest.dials if dial.gauge and dial.name not in controls], []
        if ruler_set:
            cases = ruler.ruler_cases(rows, ruler_set, seed)
        elif sweep:
            cases = planning.swept_cases(rows, sweep)
        else:
            cases = planning.own_cases(rows, manifest.dials, ranges, seed)
            if len(free) > 1:
                probes = interference_cases(rows[:interference_prompts], free, ranges, seed)
        self.model, self._template, self._reference = model, template, reference
        self._rows, self._free, self._scored = rows, free, len(cases)
        self._cases = [replace(case, controls=case.controls | controls) for case in (*cases, *probes)]
        self.context: dict[str, Any] = {
            "method": manifest.method,
            "decoding": template.decoding,
            "checkpoint": model.folder and str(model.folder),
            "base_model": manifest.base_model,
            "data": os.fspath(data) if isinstance(data, str | os.PathLike) else None,
            "split": split,
            "request": {key: value for key, value in vars(template).items() if key != "prompt"},
            "sweep": sweep and {name: list(values) for name, values in sweep.items()},
            "ranges": dict(ranges),
            "ruler_set": ruler_set,
            "reference": getattr(reference, "name", reference),
            "device": f"{model.runs_on}, {platform.machine()}",
            "versions": {name: metadata.version(name) for name in ("ctrlkit", "torch", "transformers")},
            "identity": {
                "model": model.digest,
                "prompts or targets": digest([case.row.messages, case.controls] for case in self._cases),
                "options": digest([vars(template), getattr(reference, "name", reference)]),
            },
        }

    def report(self, wording: int | None, journal: Journal) -> Report:
        # The reference model loads first, so that a broken one costs no answers.
        started, judge, count = time.perf_counter(), self._judge, self._scored
        results, goals = answer_cases(self.model, self._cases, self._template, wording, journal)
        figures, samples = score(results[:count], goals[:count], judge, self.context["ruler_set"])
        if self._own_endings:
            figures["data_answers"] = ending_metrics(self._own_endings)
        if results[count:]:
            figures["interference"] = interference(results[count:], self._free, self.context["ranges"])
        figures["baseline"] = f"prompt-{wording}" if wording else None
        figures["seconds"] = round(time.perf_counter() - started, 1)
        names, cases = list(self.model.dials), self._cases[:count]
        samples = [with_columns(each, case.row, names) for each, case in zip(samples, cases, strict=True)]
        return Report(self.context | figures, samples)

    @cached_property
    def _own_endings(self) -> list[str]:
        """Of the data's own answers, which are the same for every baseline."""
        answers = list(filter(None, map(answer_text, self._rows)))
        return ending_verdicts(answers, [True] * len(answers), self._judge) if self._judge else []

    @cached_property
    def _judge(self) -> Reference | None:
        named = self._reference
        return Reference(named, str(self.model.device)) if isinstance(named, str) else named


def _check_ruler_set(model: ControlledModel, name: str, other_targets: bool) -> None:
    if other_targets:
        raise CtrlkitError(f"--ruler-set chooses the targets. Leave out --sweep, --range and --set {name}.")
    try:
        for target in ruler.TARGETS:
            model.manifest.goals({name: target})
    except CtrlkitError as error:
        cause = str(error).partition(" Choose")[0]
        raise CtrlkitError(f"{cause} --ruler-set needs a dial that covers {ruler.TARGETS}.") from error
