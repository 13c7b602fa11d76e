"""Three dials at once, beside best-of-N from the untuned model at the same token cost.

python benchmarks/composition.py runs/three_dials
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

from common import Relevance, hardware, print_table, save_samples, text_cells

from ctrlkit import ControlledModel, Request, evaluate
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.data.reading import read_rows
from ctrlkit.evaluation.answering import answer_cases
from ctrlkit.evaluation.cases import Case
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import show
from ctrlkit.evaluation.scoring import score

PROMPTS = Path(__file__).with_name("open_prompts.jsonl")
RANGES = {"word_count": (40, 120), "reading_grade": (4, 14), "sentiment": (-0.8, 0.8)}


def best_of_n(untuned: ControlledModel, samples: list[dict]) -> tuple[list, list]:
    """Draws answers to each prompt until it has spent what the search did, and keeps the nearest."""
    goals = [untuned.manifest.goals(sample["controls"]) for sample in samples]
    drawn: list[list] = [[] for _ in samples]

    def spent(index: int) -> int:
        return sum(result.tokens_generated for result in drawn[index])

    while due := [i for i, sample in enumerate(samples) if spent(i) < sample["tokens_generated"]]:
        options = {"decoding": "single-pass", "temperature": 0.8, "top_p": 0.95, "max_tokens": 200}
        requests = [Request(samples[i]["prompt"], seed=1000 * i + len(drawn[i]), **options) for i in due]
        for i, result in zip(due, untuned.generate_each(requests), strict=True):
            drawn[i].append(result)

    def distance(result, targets) -> float:
        return sum(abs(goal.error(result.achieved[goal.dial.name] or 0)) / goal.dial.span for goal in targets)

    best = [
        min(results, key=lambda each, t=t: distance(each, t)) for results, t in zip(drawn, goals, strict=True)
    ]
    return [replace(result, tokens_generated=spent(i)) for i, result in enumerate(best)], goals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--peer-rows", type=int, default=50)
    parser.add_argument("--interference-prompts", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("runs/composition"))
    arguments = parser.parse_args()
    print(hardware())
    model, reference = ControlledModel.from_pretrained(arguments.checkpoint), Reference(DEFAULT_REFERENCE)
    rows, relevance, table, reports = read_rows(PROMPTS), Relevance(), {}, {}

    def add(name: str, summary: dict, samples: list[dict]) -> None:
        found = summary["attributes"]
        table[name] = {"n": str(len(samples)), "word_count exact": show(found["word_count"]["cpr"], "%")}
        for attribute, figures in found.items():
            table[name] |= {
                f"{attribute} MAE": show(figures["mae"]),
                f"{attribute} r": show(figures["correlation"]),
            }
        similarity = relevance(
            [each["text"] for each in samples], [row.answer for row in rows[: len(samples)]]
        )
        table[name] |= text_cells(summary["text"]) | {"Relevance": show(similarity, "%")}

    for mode, probes in (("search", arguments.interference_prompts), ("single-pass", 0)):
        options = {"limit": arguments.limit, "ranges": RANGES, "reference": reference, "decoding": mode}
        output = {"output": arguments.output / mode, "overwrite": True}
        reports[mode] = evaluate(model, PROMPTS, interference_prompts=probes, **options, **output)
        print(f"\n{reports[mode]}", flush=True)
        add(f"ctrlkit, {mode}", reports[mode].summary, reports[mode].samples)

    summary, samples = score(
        *best_of_n(model.untuned(), reports["search"].samples[: arguments.peer_rows]), reference
    )
    add("untuned, best of N", summary, samples)
    save_samples(arguments.output, "best of n", samples)
    print_table("All three dials set at once", table)

    corners = itertools.product([40], RANGES["reading_grade"], RANGES["sentiment"])
    cases = [Case(rows[0], dict(zip(RANGES, corner, strict=True))) for corner in corners]
    print(f"\nThe corners, on the first prompt: {rows[0].messages[-1]['content']}")
    for result in answer_cases(model, cases, Request(""))[0]:
        print(f"\n{result.summary()}\n{result.text}")


if __name__ == "__main__":
    main()
