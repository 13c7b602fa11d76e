"""Accuracy in plain mode against training tokens, for runs on the starter set, beside untrained prompting.

python benchmarks/learning.py verbosityctrl-val.jsonl runs/short runs/exportable
"""

import argparse
from collections import defaultdict
from pathlib import Path

from common import evaluation_rows, hardware, print_table
from matplotlib.figure import Figure

from ctrlkit import ControlledModel, evaluate
from ctrlkit.data.corpus import build_corpus
from ctrlkit.data.starter_set import starter_rows
from ctrlkit.evaluation.baselines import evaluate_baselines
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import Report, show
from ctrlkit.training.fitting import plan_examples
from ctrlkit.training.settings import DEFAULT_REFERENCE, TrainingSettings

NAME = "word_count"


def training_tokens(model: ControlledModel, settings: TrainingSettings) -> int:
    """Prompts and answers, counted by planning the run's examples again."""
    gauges, encoder = [model.dials[NAME].gauge], model.conditioner.encoder
    corpus = build_corpus(starter_rows(), gauges, [], settings.bounds, encoder, settings.max_length)
    examples, _ = plan_examples(corpus, model.conditioner, settings)
    return sum(len(examples[index].ids) for index in range(len(examples)))


def cells(report: Report) -> dict[str, str]:
    found, text = report.summary["attributes"][NAME], report.summary["text"]
    return {
        "CPR@0.1": show(found["cpr@0.1"], "%"),
        "MAE": show(found["mae"]),
        "Complete endings": show(text["complete_endings"], "%"),
        "Looping": show(text["looping"], "%"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--limit", type=int, default=150)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--plot", type=Path, default=Path("learning.png"))
    arguments = parser.parse_args()
    print(hardware())

    rows = [{"prompt": r.messages, "answer": r.answer} for r in evaluation_rows(arguments.file)]
    options = {"limit": arguments.limit, "max_tokens": 400, "reference": Reference(DEFAULT_REFERENCE)}
    table, lines = {}, defaultdict(list)
    for folder in arguments.checkpoints:
        model = ControlledModel.from_pretrained(folder, dtype=arguments.dtype)
        settings = TrainingSettings([NAME], **model.manifest.training["settings"])
        name = settings.method + " with the counting probe" * bool(settings.counting_weight)
        tokens, report = training_tokens(model, settings), evaluate(model, rows, decoding="plain", **options)
        table[f"{name}, {tokens:,} tokens"] = cells(report)
        lines[name].append((tokens, report.summary["attributes"][NAME]["cpr@0.1"]))
    untrained = evaluate_baselines(model, rows, wording=3, **options)["prompt-3"]
    print_table("Plain mode", {"untrained, prompt 3": cells(untrained)} | table)

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        tokens, rates = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        heights, errors = [100 * rate.value for rate in rates], [100 * rate.stderr for rate in rates]
        axes.errorbar([count / 1000 for count in tokens], heights, errors, marker="o", capsize=3, label=name)
    baseline = 100 * untrained.summary["attributes"][NAME]["cpr@0.1"].value
    axes.axhline(baseline, color="grey", label="untrained prompting")
    axes.axhline(2 * baseline, color="grey", linestyle=":", label="twice that")
    axes.set(xlabel="Training tokens (thousands)", ylabel="CPR@0.1 (%)", xlim=0, ylim=0)
    axes.legend()
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
