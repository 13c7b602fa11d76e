"""Evaluations found on disk, sorted into systems (a table's rows) and test sets (its columns)."""

import itertools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ctrlkit.errors import CtrlkitError, check_count
from ctrlkit.evaluation.report import SUMMARY, Report
from ctrlkit.store.output import UNFINISHED, digest

logger = logging.getLogger(__name__)

MAX_EVALUATIONS = 200
Folder = str | os.PathLike[str]
Named = Folder | tuple[str, Folder]
"""A folder, or a label with a folder."""


class System(NamedTuple):
    model: str
    name: str
    decoding: str


@dataclass(frozen=True)
class Run:
    folder: Path
    report: Report
    system: System
    test_set: str
    """Runs with the same name here answered the same prompts at the same targets, in the same order."""

    @property
    def baseline(self) -> str | None:
        return self.report.summary.get("baseline")


def titles(runs: Sequence[Run]) -> list[list[str]]:
    """The parts of each run's name. The model is left out where all share it."""
    start = int(len({run.system.model for run in runs}) == 1)
    return [list(run.system[start:]) for run in runs]


def question(sample: Mapping[str, Any]) -> str:
    """A prompt with its targets, as a key. 50 and 50.0 are one target."""
    controls = json.loads(json.dumps(sample["controls"]), parse_int=float)
    return json.dumps([sample["prompt"], controls], sort_keys=True)


def listed(sources: Sequence[Named] | Folder) -> Sequence[Named]:
    return [sources] if isinstance(sources, str | os.PathLike) else sources


def find(sources: Sequence[Named], filename: str) -> dict[Path, str | None]:
    """Each folder at or under the sources that holds `filename`, with its label."""
    found: dict[Path, str | None] = {}
    for source in sources:
        label, folder = source if isinstance(source, tuple) else (None, source)
        files = (each for each in Path(folder).expanduser().rglob(filename) if UNFINISHED not in each.parts)
        # A baseline's folders sort as the paper lists them.
        for file in sorted(files, key=lambda f: (f.parent.parent, f.parent.name == "best", f.parent.name)):
            found[file.parent.resolve()] = label or found.get(file.parent.resolve())
    return found


def read_runs(sources: Sequence[Named]) -> list[Run]:
    # A source with nothing in it is a slip, which mustn't pass as a shorter table.
    for source in sources:
        if not find([source], SUMMARY):
            raise CtrlkitError(
                f"There is no evaluation in {source[1] if isinstance(source, tuple) else source}. "
                "Give a folder that `ctrlkit evaluate` wrote."
            )
    labels = find(sources, SUMMARY)
    check_count("read {} evaluations", len(labels), 1, MAX_EVALUATIONS)
    reports = {folder: Report.read(folder) for folder in labels}
    summaries = [report.summary for report in reports.values()]
    sets: dict[str, str] = {}
    runs = []
    for folder, report in reports.items():
        asked = digest(map(question, report.samples))
        if asked not in sets:
            sets[asked] = _set_name(report, folder, list(sets.values()))
        name = _system_name(report, labels[folder], summaries)
        system = System(Path(report.summary["base_model"]).name, name, report.summary["decoding"])
        runs.append(Run(folder, report, system, sets[asked]))
    return runs


def _system_name(report: Report, label: str | None, summaries: Sequence[Mapping[str, Any]]) -> str:
    summary = report.summary
    if label:
        return f"{label}, {summary['baseline']}" if summary.get("baseline") else label
    alike = [s for s in summaries if all(s[key] == summary[key] for key in ("method", "base_model"))]
    checkpoints = {os.path.abspath(s["checkpoint"]) for s in alike if s["checkpoint"]}
    if len(checkpoints) < 2 or not summary["checkpoint"]:
        return report.system
    return f"{report.system} ({os.path.relpath(summary['checkpoint'], os.path.commonpath(checkpoints))})"


def _set_name(report: Report, folder: Path, taken: Sequence[str]) -> str:
    summary = report.summary
    kind = "Ruler set" if summary.get("ruler_set") else "swept" if summary["sweep"] else None
    source = Path(summary["data"]).stem if summary["data"] else "prompts"
    first = ", ".join(filter(None, (source, summary.get("split"), kind)))
    numbered = (f"{first} #{number}" for number in itertools.count(2))
    name = next(each for each in numbered if each not in taken) if first in taken else first
    if name != first:
        logger.warning(
            "%s has other prompts or targets than an earlier run on '%s', so it stands apart as '%s'. "
            "Evaluate with the same --data, --limit, --seed and --range to compare them.",
            *(folder, first, name),
        )
    return name
