"""A word count's accuracy in each mode, with the target stated in the prompt and without.

python benchmarks/accuracy.py runs/word_count verbosityctrl-val.jsonl alpaca-li.jsonl
"""

import argparse
import itertools
from pathlib import Path

from common import evaluation_rows, hardware, print_table, save_samples, text_cells

from ctrlkit import ControlledModel, Request
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.evaluation.answering import answer_cases
from ctrlkit.evaluation.cases import Case, own_cases
from ctrlkit.evaluation.metrics import mean
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import show
from ctrlkit.evaluation.scoring import ending_metrics, ending_verdicts, score

NAME = "word_count"
RUNS = {
    f"{mode}{'-stated' * stated}": (mode, stated)
    for mode in ("search", "single-pass")
    for stated in (False, True)
}


def cells(results: list, goals: list, reference: Reference) -> tuple[dict[str, str], list[dict]]:
    summary, samples = score(results, goals, reference)
    found = summary["attributes"][NAME]
    judged = [each for each in samples if each["ending"] in ("complete", "incomplete")]
    return {
        "n": str(len(results)),
        "Exact": show(found["cpr"], "%"),
        "Exact and complete": show(mean(e["ending"] == "complete" and not e["missed"] for e in judged), "%"),
        "Within 5%": show(found["cpr@0.05"], "%"),
        "MAE": show(found["mae"]),
        **text_cells(summary["text"]),
    }, samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("files", nargs="+", help="the first also gives the short targets their prompts")
    parser.add_argument("--limit", type=int, help="rows of each file")
    parser.add_argument("--short", type=int, default=100, help="prompts that are asked for 1 to 10 words")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--gguf", help="runs on llama.cpp")
    parser.add_argument("--dtype")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    arguments = parser.parse_args()
    print(hardware())

    options = {"dtype": arguments.dtype, "batch_size": arguments.batch_size}
    options |= {"engine": "llama.cpp", "gguf": arguments.gguf} if arguments.gguf else {}
    model = ControlledModel.from_pretrained(arguments.checkpoint, **options)
    reference, table = Reference(DEFAULT_REFERENCE), {}
    files = {Path(path).stem: evaluation_rows(path)[: arguments.limit] for path in arguments.files}
    sets = {name: own_cases(rows, [model.dials[NAME]], {}, 0) for name, rows in files.items()}
    first = next(iter(files.values()))[: arguments.short]
    sets["1 to 10 words"] = [Case(row, {NAME: 1 + i % 10}) for i, row in enumerate(first)]

    # One queue for all sets keeps the batch full.
    for mode, stated in [RUNS[name] for name in arguments.only if model.steerers or not RUNS[name][1]]:
        asked = {name: cases for name, cases in sets.items() if cases and (mode == "search" or name in files)}
        template = Request("", decoding=mode, state_target=stated)
        results, goals = map(iter, answer_cases(model, [*itertools.chain(*asked.values())], template))
        for name, cases in asked.items():
            title = f"{name}, {mode}{', stated' * stated}"
            own = ([*itertools.islice(each, len(cases))] for each in (results, goals))
            table[title], samples = cells(*own, reference)
            save_samples(arguments.output, title, samples)
        print_table("So far", table)
    for name, rows in files.items():
        verdicts = ending_verdicts([row.answer for row in rows], [True] * len(rows), reference)
        table[f"{name}, its own answers"] = text_cells(ending_metrics(verdicts))
    print_table(model.manifest.base_model, table)


if __name__ == "__main__":
    main()
