"""Verdicts become rates: a table for the terminal, and files for later."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrlkit.core.terminal import format_table
from ctrlkit.errors import explaining
from ctrlkit.evaluation.intervals import prompt_key, rate_interval
from ctrlkit.evaluation.outputs import JUDGEMENT
from ctrlkit.evaluation.plots import win_bars
from ctrlkit.evaluation.report import read_figures, write_figures
from ctrlkit.store.lines import read_lines, write_lines

OUTCOMES = ("win", "tie", "loss")
RATES = {"win": "Win", "tie": "Tie", "loss": "Loss", "win_or_tie": "Win or tie", "chose_first": "Chose first"}
COUNTS = {"judged": "Judged", "unreadable": "Unreadable", "failed": "Failed", "unmatched": "Unmatched"}


def tally(pairs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Counts, and each rate as `(rate, lower, upper)`, or None where there is no verdict to take it over."""
    counts = Counter(pair["outcome"] for pair in pairs)
    judged = [(prompt_key(pair), pair) for pair in pairs if pair["outcome"] in OUTCOMES]
    scores = {each: [(key, pair["outcome"] == each) for key, pair in judged] for each in OUTCOMES}
    scores["win_or_tie"] = [(key, pair["outcome"] != "loss") for key, pair in judged]
    scores["chose_first"] = [(key, p["verdict"] == "a") for key, p in judged if p["outcome"] != "tie"]
    rates = {key: rate_interval(found) if found else None for key, found in scores.items()}
    return rates | {key: counts[key] for key in COUNTS} | {"judged": len(judged)}


@dataclass(frozen=True)
class Judgement:
    summary: dict[str, Any]
    pairs: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> Judgement:
        with explaining(f"Can't read {folder / JUDGEMENT}", "Judge again, with --overwrite."):
            judgement = cls(read_figures(folder / JUDGEMENT), list(read_lines(folder / "pairs.jsonl")))
            str(judgement)
        return judgement

    def bars(self) -> list[tuple[str, list[float]]]:
        against = f"against {self.summary['against']}\njudged by {self.summary['setup']['judge']['model']}"
        return [
            (f"{run['name']} on {run['test_set']}\n{against}", [run[key][0] for key in OUTCOMES])
            for run in self.summary["runs"]
            if run["judged"]
        ]

    def __str__(self) -> str:
        def percent(found: Sequence[float] | None) -> str:
            return "{:.1%} ({:.0%} to {:.0%})".format(*found) if found else "-"

        runs, judge = self.summary["runs"], self.summary["setup"]["judge"]["model"]
        rows = [(title, *(percent(run[key]) for run in runs)) for key, title in RATES.items()]
        rows += [(title, *(f"{run[key]:,}" for run in runs)) for key, title in COUNTS.items()]
        table = format_table(("", *(run["name"] for run in runs)), rows)
        return f"Against {self.summary['against']}, judged by {judge}, with 95% intervals\n\n{table}"

    def write(self, folder: Path) -> None:
        write_lines(folder / "pairs.jsonl", self.pairs)
        write_figures(folder / JUDGEMENT, self.summary)
        if bars := self.bars():
            win_bars(bars).savefig(folder / "win_rates.png", dpi=130)
