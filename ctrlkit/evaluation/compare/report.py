"""`compare`: evaluations in the layout of the paper's tables and figures."""

import io
import logging
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrlkit.attributes.gauge import is_number
from ctrlkit.core.messages import as_messages
from ctrlkit.core.request import MODES
from ctrlkit.errors import CtrlkitError, check_count
from ctrlkit.evaluation import plots, ruler
from ctrlkit.evaluation.compare import tables
from ctrlkit.evaluation.compare.document import Heading, Image, Part, to_html, to_markdown
from ctrlkit.evaluation.intervals import prompt_key
from ctrlkit.evaluation.judge.tally import JUDGEMENT, Judgement
from ctrlkit.evaluation.report import CONTROL_COLUMNS, SUMMARY
from ctrlkit.evaluation.runs import Folder, Named, Run, System, find, listed, read_runs, titles
from ctrlkit.store.output import Kind, Output

logger = logging.getLogger(__name__)

MAX_SAMPLES = 100
_TITLE = "Comparison"
_RATES = {key: title for key, (title, _) in CONTROL_COLUMNS.items() if key.startswith("cpr")}
_KEY = (
    "Rates are in percent, each above its 95% interval. An arrow gives the paired change from {}, with its "
    "95% margin. Bold marks the highest rate of a model in one decoding mode. A failed answer is a miss."
)
_RULERS_COUNT = "Ruler's count takes each run of letters, digits and underscores as a word."


@dataclass(frozen=True)
class Comparison:
    tables: list[Part]
    details: list[Part]
    """The figures and sample answers."""

    def __str__(self) -> str:
        return to_markdown(self.tables).rstrip()

    def write(self, folder: Folder, overwrite: bool = False) -> None:
        parts = [*self.tables, *self.details]
        files = {part.filename: part.png for part in parts if isinstance(part, Image)}
        files |= {"report.md": to_markdown(parts).encode(), "report.html": to_html(parts, _TITLE).encode()}
        output = Output(folder, _REPORT, names=files, overwrite=overwrite)
        with output.claimed(), output.publishing() as ready:
            for name, content in files.items():
                (ready / name).write_bytes(content)


def _report_files(folder: Path) -> list[str]:
    text = (folder / "report.md").read_text(encoding="utf-8")
    images = re.findall(r"^!\[.*\]\((report-(?:wins|boxes-\d+)\.png)\)$", text, re.MULTILINE)
    return ["report.md", "report.html", *images] if text.startswith(f"# {_TITLE}\n\nBase model: ") else []


_REPORT = Kind("a report", _report_files, "report.md")


def compare(
    sources: Sequence[Named],
    *,
    against: str | None = None,
    samples: int = 3,
    seed: int = 0,
    output: Folder | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Reads every evaluation and judgement at or under `sources`. docs/comparing.md describes the rest."""
    check_count("show {} samples of each set", samples, 0, MAX_SAMPLES)
    sources = listed(sources)
    runs = _in_order(read_runs([s for s in sources if find([s], SUMMARY) or not find([s], JUDGEMENT)]))
    judgements = list(_current_judgements(find(sources, JUDGEMENT), runs))
    references = _references(runs, against)
    shown = [run for run in runs if not run.baseline or run.system in references.values()]
    shown = shown if any(not run.baseline for run in runs) else runs
    sets = {run.test_set: [each for each in shown if each.test_set == run.test_set] for run in shown}

    models = ", ".join(references)
    changes_from = " or ".join(dict.fromkeys(f"'{s.name}' in {s.decoding} mode" for s in references.values()))
    top: list[Part] = [Heading(_TITLE, 1), f"Base model: {models}. {_KEY.format(changes_from)}"]
    top += _accuracy(runs, shown, references)
    top += [Heading("Errors and text"), "Each figure is given with its standard error over answers."]
    for name, members in sets.items():
        top += [Heading(name, 3), tables.text_table(members)]
    details: list[Part] = []
    if judgements:
        top += [Heading("Judged quality"), tables.judgements_table([each.summary for each in judgements])]
        if bars := [bar for each in judgements for bar in each.bars()]:
            details.append(_image("report-wins.png", "Wins, ties and losses", plots.win_bars(bars)))
    comparison = Comparison(top, [*details, *_box_plots(sets), *_samples(sets, samples, seed)])
    if output is not None:
        comparison.write(output, overwrite)
    return comparison


def _current_judgements(folders: Iterable[Path], runs: Sequence[Run]) -> Iterator[Judgement]:
    """Those whose answers are still the ones in these evaluations."""
    texts = {str(run.folder): {None, *(sample["text"] for sample in run.report.samples)} for run in runs}
    for folder in folders:
        judgement = Judgement.read(folder)
        judged = [(pair["run"], pair["text"]) for pair in judgement.pairs]
        judged += [(judgement.summary["setup"]["against"], pair["other_text"]) for pair in judgement.pairs]
        if all(text in texts[run] for run, text in judged if run in texts):
            yield judgement
        else:
            logger.warning("%s is left out, as its answers have since been replaced. Judge again.", folder)


def _in_order(runs: Sequence[Run]) -> list[Run]:
    """By model, then from the plainest mode, with the baselines first and the rest as they were given."""
    seen: dict[tuple[System, str], Run] = {}
    for run in runs:
        if (first := seen.setdefault((run.system, run.test_set), run)) is not run:
            raise CtrlkitError(
                f"{first.folder} and {run.folder} are both '{run.system.name}' in {run.system.decoding} mode "
                f"on '{run.test_set}'. Leave one out, or name each as LABEL=DIR."
            )
    models = [run.system.model for run in runs]
    return sorted(
        runs, key=lambda r: (models.index(r.system.model), -MODES.index(r.system.decoding), not r.baseline)
    )


def _references(runs: Sequence[Run], against: str | None) -> dict[str, System]:
    """For each model, the row that changes are measured from. The paper's is its last prompt."""
    names = list(dict.fromkeys(run.system.name for run in runs))
    if against is not None and against not in names:
        raise CtrlkitError(f"No run is named '{against}'. Choose from: {'; '.join(names)}.")
    prompts = [run for run in runs if str(run.baseline).startswith("prompt")]
    last_first = sorted(prompts, key=lambda run: str(run.baseline), reverse=True)
    named = [run for run in runs if run.system.name == against]
    preferred = [run.system for run in (*named, *last_first, *runs)]
    return {run.system.model: next(s for s in preferred if s.model == run.system.model) for run in runs}


def _accuracy(runs: Sequence[Run], shown: Sequence[Run], references: Mapping[str, System]) -> Iterator[Part]:
    for name in dict.fromkeys(name for run in runs for name in run.report.summary["attributes"]):
        ruled = _scoring(runs, name, "pm")
        usual = [run for run in _scoring(shown, name, "cpr") if run.report.summary.get("ruler_set") != name]
        baselines = [r for r in _scoring(runs, name, "cpr") if r.baseline and not _scoring([r], name, "pm")]
        if any(not run.baseline for run in usual):
            yield from (Heading(f"Accuracy: {name}"), tables.rates_table(usual, name, _RATES, references))
        if ruled:
            columns = {key: title for key, title in ruler.TITLES.items() if _scoring(ruled, name, key)}
            yield Heading(f"Ruler's level 0: {name}")
            yield f"PM and FM are by {name}'s own measure. {_RULERS_COUNT if len(columns) > 2 else ''}"
            yield tables.rates_table(ruled, name, columns, references)
        if baselines:
            yield from (Heading(f"Prompt baselines: {name}"), tables.rates_table(baselines, name, _RATES, {}))


def _scoring(runs: Sequence[Run], name: str, key: str) -> list[Run]:
    return [run for run in runs if key in run.report.summary["attributes"].get(name, {})]


def _box_plots(sets: Mapping[str, Sequence[Run]]) -> Iterator[Part]:
    asked = {test_set: runs[0].report for test_set, runs in sets.items()}
    # A file of request rows can be a sweep too, so it is told by its repeated prompts.
    swept = {s: r for s, r in asked.items() if 2 * len(set(map(prompt_key, r.samples))) <= len(r.samples)}
    plotted = [
        (test_set, name)
        for test_set, report in (swept or asked).items()
        for name in report.summary["attributes"]
        if any(is_number(sample["controls"].get(name)) for sample in report.samples)
    ]
    if plotted:
        yield Heading("Achieved against asked")
        yield "A box spans the middle half of the answers. Its line is the median, and its triangle the mean."
    for number, (test_set, name) in enumerate(plotted, 1):
        runs = sets[test_set]
        panels = {", ".join(title): run.report.samples for title, run in zip(titles(runs), runs, strict=True)}
        yield Heading(f"{test_set}: {name}", 3)
        yield _image(f"report-boxes-{number}.png", f"Box plots of {name}", plots.box_grid(panels, name))


def _samples(sets: Mapping[str, Sequence[Run]], count: int, seed: int) -> Iterator[Part]:
    if count:
        yield from (Heading("Sample answers"), f"Drawn at random, with seed {seed}.")
    for test_set, runs in sets.items():
        asked = runs[0].report.samples
        for index in sorted(random.Random(seed).sample(range(len(asked)), min(count, len(asked)))):
            targets = ", ".join(f"{name} = {value}" for name, value in asked[index]["controls"].items())
            yield Heading(f"{test_set}, answer {index + 1}: {targets}", 3)
            for message in as_messages(asked[index]["prompt"]):
                yield f"{message['role'].capitalize()}: {message['content']}"
            yield tables.answers_table(runs, index)


def _image(filename: str, description: str, figure: Any) -> Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return Image(filename, description, buffer.getvalue())
