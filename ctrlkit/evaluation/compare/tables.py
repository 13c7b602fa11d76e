"""The comparison's tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctrlkit.core.dial import number_text
from ctrlkit.evaluation.compare.document import Cell, Grid
from ctrlkit.evaluation.intervals import Scores, Z, difference, hits, rate_interval
from ctrlkit.evaluation.judge.tally import COUNTS, RATES
from ctrlkit.evaluation.metrics import Estimate
from ctrlkit.evaluation.report import CONTROL_COLUMNS, TEXT_ROWS, show
from ctrlkit.evaluation.runs import Run, System, titles

_ABSENT = Cell("-")


def rates_table(
    runs: Sequence[Run], name: str, columns: Mapping[str, str], references: Mapping[str, System]
) -> Grid:
    """A row for each system, and `columns` for each test set. `references` is keyed by base model."""
    scores = {(run.system, run.test_set): hits(run.report, name) for run in runs}
    systems = {run.system: run for run in runs}
    sets = list(dict.fromkeys(run.test_set for run in runs))
    labels, rows = _labels(list(systems.values()))
    for test_set in sets:
        for key in columns:
            column = {each: scores[each, test_set][key] for each in systems if (each, test_set) in scores}
            for system, row in zip(systems, rows, strict=True):
                row.append(_rate_cell(system, column, references.get(system.model)))
    return Grid(labels, {test_set: list(columns.values()) for test_set in sets}, rows)


def text_table(runs: Sequence[Run]) -> Grid:
    """For runs on one test set."""
    labels, rows = _labels(runs)
    summaries = [run.report.summary for run in runs]
    names = list(dict.fromkeys(name for summary in summaries for name in summary["attributes"]))
    keys = [key for key in TEXT_ROWS if any(key in summary["text"] for summary in summaries)]
    for summary, row in zip(summaries, rows, strict=True):
        row += [Cell(f"{summary['samples']:,}"), Cell(f"{summary['failed']:,}")]
        row += [Cell(show(summary["attributes"].get(name, {}).get("mae"))) for name in names]
        row += [Cell(show(summary["text"].get(key), TEXT_ROWS[key][1])) for key in keys]
    if own := next((summary["data_answers"] for summary in summaries if "data_answers" in summary), None):
        blank = [Cell("")] * (len(labels) + 1 + len(names))
        rows.append([Cell("data's own answers"), *blank, *(Cell(show(own.get(key), "%")) for key in keys)])
    errors = [f"{CONTROL_COLUMNS['mae'][0]}, {name}" for name in names]
    return Grid(labels, {"": ["Answers", "Failed", *errors, *(TEXT_ROWS[key][0] for key in keys)]}, rows)


def answers_table(runs: Sequence[Run], index: int) -> Grid:
    labels, rows = _labels(runs)
    for run, row in zip(runs, rows, strict=True):
        sample = run.report.samples[index]
        values = [(name, sample["achieved"].get(name)) for name in sample["controls"]]
        achieved = "\n".join(
            f"{name}: {'-' if value is None else number_text(value, 4)}" for name, value in values
        )
        notes = [f"Failed: {sample['error']}"] if "error" in sample else []
        notes += ["Cut short by the token limit."] * (sample.get("finish_reason") == "length")
        row += [Cell(achieved, ["missed"] * bool(sample["missed"])), Cell(sample["text"], notes)]
    return Grid(labels, {"": ["Achieved", "Answer"]}, rows, prose=True)


def judgements_table(judgements: Sequence[Mapping[str, Any]]) -> Grid:
    rows = [
        [
            Cell(run["name"], [run["test_set"]]),
            Cell(judgement["against"]),
            Cell(judgement["setup"]["judge"]["model"]),
            *(_interval_cell(run[key]) for key in RATES),
            *(Cell(f"{run[key]:,}") for key in COUNTS),
        ]
        for judgement in judgements
        for run in judgement["runs"]
    ]
    return Grid(["Run", "Against", "Judge"], {"": [*RATES.values(), *COUNTS.values()]}, rows)


def _labels(runs: Sequence[Run]) -> tuple[list[str], list[list[Cell]]]:
    """The headings and cells that name each row."""
    rows = [[Cell(part) for part in title] for title in titles(runs)]
    return ["Model", "Run", "Mode"][-len(rows[0]) :], rows


def _rate_cell(system: System, column: Mapping[System, Scores], reference: System | None) -> Cell:
    if system not in column:
        return _ABSENT
    totals = {each: sum(hit for _, hit in scores) for each, scores in column.items()}
    peers = [totals[s] for s in column if (s.model, s.decoding) == (system.model, system.decoding)]
    others = column.get(reference) if reference and reference != system else None
    change = [_change(difference(column[system], others))] if others else []
    return _interval_cell(rate_interval(column[system]), change, min(peers) < totals[system] == max(peers))


def _interval_cell(interval: Sequence[float] | None, notes: Sequence[str] = (), strong: bool = False) -> Cell:
    if interval is None:
        return _ABSENT
    rate, lower, upper = (f"{100 * each:.1f}" for each in interval)
    return Cell(rate, [f"{lower} to {upper}", *notes], strong)


def _change(change: Estimate) -> str:
    value = 100 * (change.value or 0)
    margin = f" ± {100 * Z * change.stderr:.1f}" if change.stderr else ""
    return f"{'↑' if value > 0 else '↓' if value < 0 else '='} {abs(value):.1f}{margin}"
