"""An evaluation's outcome: a table for the terminal, and files for later."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ctrlkit.core.terminal import format_table
from ctrlkit.errors import explaining
from ctrlkit.evaluation import plots, ruler
from ctrlkit.evaluation.metrics import Estimate
from ctrlkit.store.lines import read_lines, write_lines

SUMMARY = "summary.json"
SAMPLES = "samples.jsonl"
CONTROL_COLUMNS = {
    "cpr": ("CPR", "%"),
    "cpr@0.05": ("CPR@0.05", "%"),
    "cpr@0.1": ("CPR@0.1", "%"),
    "mae": ("MAE", ""),
    "mae_share_of_range": ("MAE / range", "%"),
    "correlation": ("r", ""),
}
TEXT_ROWS = {
    "complete_endings": ("Complete endings", "%"),
    "list_endings": ("Ends on a list item", "%"),
    "looping": ("Looping", "%"),
    "cut_short": ("Cut short by the token limit", "%"),
    "tokens_sampled_per_kept": ("Tokens sampled per token kept", ""),
}
_SUMMARY_KEYS = {"method", "decoding", "checkpoint", "base_model", "data", "sweep", "attributes", "text"}
_SAMPLE_KEYS = {"prompt", "controls", "text", "achieved", "missed"}


def read_figures(path: Path) -> Any:
    """A JSON file that ctrlkit wrote, with each figure an `Estimate` again."""

    def revive(record: dict[str, Any]) -> Any:
        return Estimate(**record) if record.keys() == {"value", "stderr", "n"} else record

    return json.loads(path.read_text(encoding="utf-8-sig"), object_hook=revive)


def write_figures(path: Path, figures: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(figures, indent=2, default=asdict) + "\n", encoding="utf-8")


def show(estimate: Estimate | None, unit: str = "") -> str:
    if estimate is None or estimate.value is None:
        return "-"
    scale, digits = (100, 1) if unit == "%" else (1, 2)
    error = "" if estimate.stderr is None else f" ± {estimate.stderr * scale:.{digits}f}"
    return f"{estimate.value * scale:.{digits}f}{unit}{error}"


@dataclass(frozen=True)
class Report:
    summary: dict[str, Any]
    """As in `summary.json`, with each figure an `Estimate`."""
    samples: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> Report:
        remedy = "Give a folder as `ctrlkit evaluate` wrote it."
        with explaining(f"Can't read an evaluation in {folder}", remedy):
            summary = read_figures(folder / SUMMARY)
            samples = list(read_lines(folder / SAMPLES))
            if absent := (_SUMMARY_KEYS - summary.keys()).union(*(_SAMPLE_KEYS - s.keys() for s in samples)):
                raise KeyError(min(absent))
            if not 0 < len(samples) == summary["samples"]:
                raise ValueError(f"{SAMPLES} has {len(samples)} of {summary['samples']} answers")
        return cls(summary, samples)

    @property
    def system(self) -> str:
        """The method, or the kind of prompt baseline."""
        baseline = self.summary.get("baseline")
        return f"untuned, {baseline}" if baseline else self.summary["method"]

    def __str__(self) -> str:
        summary = self.summary
        failed = f", of which {summary['failed']:,} failed and count as misses" if summary["failed"] else ""
        parts = [f"{self.system} in {summary['decoding']} mode, {summary['samples']:,} answers{failed}"]
        rows = [
            (name, *(show(metrics[key], unit) for key, (_, unit) in CONTROL_COLUMNS.items()))
            for name, metrics in summary["attributes"].items()
        ]
        if rows:
            parts.append(format_table(("attribute", *(title for title, _ in CONTROL_COLUMNS.values())), rows))
        for name, metrics in summary["attributes"].items():
            if rates := {t: show(metrics[key], "%") for key, t in ruler.TITLES.items() if key in metrics}:
                parts.append(format_table(("Ruler's level 0", *rates), [(name, *rates.values())]))
        columns = {"model": summary["text"], "data's own answers": summary.get("data_answers")}
        shown = {title: figures for title, figures in columns.items() if figures}
        rows = [
            (title, *(show(figures.get(key), unit) for figures in shown.values()))
            for key, (title, unit) in TEXT_ROWS.items()
            if key in summary["text"]
        ]
        parts.append(format_table(("text", *shown), rows))
        if found := summary.get("interference"):
            header = ("swept alone", "slope", "r", "MAE", *(f"moves {name}" for name in found["moves"]))
            rows = [
                (name, *map(show, own.values()), *(show(move, "%") for move in found["moves"][name].values()))
                for name, own in found["controls"].items()
            ]
            parts.append(format_table(header, rows))
        return "\n\n".join(parts)

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_lines(folder / SAMPLES, self.samples)
        write_figures(folder / SUMMARY, self.summary)
        title = f"{self.system}, {self.summary['decoding']} mode"
        if names := list(self.summary["attributes"]):
            plots.box_plots(self.samples, names, title).savefig(folder / "boxplot.png", dpi=130)
        if found := self.summary.get("interference"):
            plots.heat_map(found["moves"], title).savefig(folder / "interference.png", dpi=130)
