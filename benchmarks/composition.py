"""Three dials at once, trained together or apart.

python benchmarks/composition.py runs/word_count runs/reading_grade runs/sentiment
"""

import argparse
import itertools
from pathlib import Path

from common import Relevance, hardware, print_table, text_cells

from ctrlkit import ControlledModel, Request, evaluate
from ctrlkit.core.defaults import DEFAULT_REFERENCE
from ctrlkit.data.reading import read_rows
from ctrlkit.evaluation.answering import answer_cases
from ctrlkit.evaluation.cases import Case
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import show

PROMPTS = Path(__file__).with_name("open_prompts.jsonl")
RANGES = {"word_count": (40, 120), "reading_grade": (4, 14), "sentiment": (-0.8, 0.8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--dtype")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--interference-prompts", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("runs/composition"))
    arguments = parser.parse_args()
    print(hardware())
    model = ControlledModel.from_pretrained(arguments.checkpoints, dtype=arguments.dtype)
    reference = Reference(DEFAULT_REFERENCE)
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

    print_table("All three dials set at once", table)

    corners = itertools.product([40], RANGES["reading_grade"], RANGES["sentiment"])
    cases = [Case(rows[0], dict(zip(RANGES, corner, strict=True))) for corner in corners]
    print(f"\nThe corners, on the first prompt: {rows[0].messages[-1]['content']}")
    for result in answer_cases(model, cases, Request(""))[0]:
        print(f"\n{result.summary()}\n{result.text}")


if __name__ == "__main__":
    main()
