"""Which files belong to an evaluation, and which to a judgement."""

from contextlib import suppress
from pathlib import Path

from ctrlkit.evaluation.report import SAMPLES, SUMMARY, read_figures
from ctrlkit.store.output import Identity, Kind

JUDGEMENT = "judgement.json"
REPLIES = "replies.jsonl"
EVALUATION_FILES = (SUMMARY, SAMPLES, "boxplot.png", "interference.png")
JUDGEMENT_FILES = (JUDGEMENT, "pairs.jsonl", REPLIES, "win_rates.png")


def evaluations(folders: list[str]) -> Kind:
    """An evaluation in each of these subfolders, of which "" is the output itself."""

    def files(path: Path) -> list[str]:
        return [Path(each, name).as_posix() for each in folders for name in _evaluation_files(path / each)]

    def identity(path: Path) -> Identity:
        summaries = [path / each / SUMMARY for each in folders]
        saved = read_figures(summaries[0]).get("identity") if all(map(Path.exists, summaries)) else None
        return saved or {"baselines, or by another version of ctrlkit": True}

    return Kind("an evaluation", files, SUMMARY, identity=identity)


def _evaluation_files(folder: Path) -> list[str]:
    """Its judgement is among them, since those verdicts are on these answers."""
    names: list[str] = []
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = read_figures(folder / SUMMARY)
        drawn = [True, summary["text"], summary["attributes"], summary.get("interference")]
        names += [name for name, there in zip(EVALUATION_FILES, drawn, strict=True) if there]
        names += [f"judgement/{name}" for name in _judgement_files(folder / "judgement")]
    return names


def _judgement_files(folder: Path) -> tuple[str, ...]:
    return JUDGEMENT_FILES if all((folder / name).exists() for name in JUDGEMENT_FILES[:2]) else ()


JUDGED = Kind("a judgement", _judgement_files, JUDGEMENT)
