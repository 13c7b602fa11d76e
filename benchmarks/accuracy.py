"""Length accuracy and text quality: a checkpoint beside the untuned model, in one run.

python benchmarks/accuracy.py runs/word_count verbosityctrl-val.jsonl alpaca-li.jsonl
"""

import argparse
import random
import re
from dataclasses import replace
from pathlib import Path

from common import Relevance, evaluation_rows, hardware, print_table, save_samples, text_cells

from ctrlkit import ControlledModel, Request
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.evaluation.answering import answer_cases
from ctrlkit.evaluation.cases import own_cases, swept_cases
from ctrlkit.evaluation.metrics import ratio
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import show
from ctrlkit.evaluation.scoring import ending_metrics, ending_verdicts, score

NAME = "word_count"


def cut_at_target(untuned: ControlledModel, cases: list) -> list:
    """The end token is held back until the target is reached, and whatever follows is cut off."""
    measure = untuned.dials[NAME].gauge.measure
    requests = [
        Request(case.row.messages, case.controls, "single-pass", max_tokens=2 * case.controls[NAME] + 16)
        for case in cases
    ]
    results = []
    for result in untuned.generate_each(requests):
        target, text = result.controls[NAME], ""
        for word in re.findall(r"\s*\S+", result.text):
            if measure(text + word) > target:
                break
            text += word
        missed = [NAME] * (measure(text) != target)
        results.append(replace(result, text=text, achieved={NAME: measure(text)}, missed=missed))
    return results


def cells(results: list, goals: list, reference: Reference) -> tuple[dict[str, str], list[dict]]:
    summary, samples = score(results, goals, reference)
    found = summary["attributes"][NAME]
    rates = {"Exact": show(found["cpr"], "%"), "CPR@0.05": show(found["cpr@0.05"], "%")}
    return {
        "n": str(len(results)),
        **rates,
        "MAE": show(found["mae"]),
        **text_cells(summary["text"]),
    }, samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("files", nargs="+", help="the first also gives the sweep its prompts")
    parser.add_argument("--limit", type=int, help="rows of each file")
    parser.add_argument("--sweep-prompts", type=int, default=15)
    parser.add_argument(
        "--peer-rows", type=int, default=120, help="rows, drawn at random, that the peers answer too"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    arguments = parser.parse_args()
    print(hardware())

    model, reference = ControlledModel.from_pretrained(arguments.checkpoint), Reference(DEFAULT_REFERENCE)
    files = {Path(path).stem: evaluation_rows(path)[: arguments.limit] for path in arguments.files}
    sets = {name: own_cases(rows, model.manifest.dials, {}, 0) for name, rows in files.items()}
    first = next(iter(files))
    sets["sweep 20 to 200"] = swept_cases(files[first][: arguments.sweep_prompts], {NAME: range(20, 201, 20)})

    table, ours = {}, {}
    for name, cases in sets.items():
        for mode in ("search", "single-pass", "plain")[: 3 if name == first else 2]:
            results, goals = answer_cases(model, cases, Request("", decoding=mode))
            table[f"{name}, {mode}"], samples = cells(results, goals, reference)
            save_samples(arguments.output, f"{name} {mode}", samples)
            ours[name, mode] = results
        if name in files:
            verdicts = ending_verdicts([row.answer for row in files[name]], [True] * len(cases), reference)
            table[f"{name}, its own answers"] = text_cells(ending_metrics(verdicts))
    print_table("ctrlkit", table)

    places = [(name, index) for name in files for index in range(len(sets[name]))]
    places = random.Random(0).sample(places, min(arguments.peer_rows, len(places)))
    cases, untuned = [sets[name][index] for name, index in places], model.untuned()
    searched, goals = answer_cases(untuned, cases, Request(""))
    free = untuned.generate_batch([case.row.messages for case in cases], decoding="single-pass")
    systems = {
        **{
            f"ctrlkit, {mode}": [ours[name, mode][i] for name, i in places]
            for mode in ("search", "single-pass")
        },
        "untuned, no target": [replace(result, missed=[NAME]) for result in free],
        "untuned, end held back and cut": cut_at_target(untuned, cases),
        "untuned, with the search": searched,
    }
    relevance, table = Relevance(), {}
    for name, results in systems.items():
        texts = [result.text for result in results]
        table[name], samples = cells(results, goals, reference)
        table[name]["Loss per token"] = show(
            ratio(reference.losses([case.row.messages for case in cases], texts))
        )
        table[name]["Relevance"] = show(relevance(texts, [case.row.answer for case in cases]), "%")
        save_samples(arguments.output, f"peers {name}", samples)
    print_table("Beside the untuned model, on the same rows", table)


if __name__ == "__main__":
    main()
