"""The paper's Table 1 in small: every method on the same rows and budget, beside untrained prompting.

python benchmarks/methods.py data/small/train.jsonl verbosityctrl-val.jsonl alpaca-li.jsonl

Repeat the command to resume it.
"""

import argparse
import json
from pathlib import Path

from common import evaluation_rows, hardware

import ctrlkit
from ctrlkit.core.defaults import DEFAULT_REFERENCE, SMALL_MODEL
from ctrlkit.evaluation.baselines import evaluate_baselines
from ctrlkit.evaluation.reference import Reference

METHODS = ("prompt", "ruler", "cie", "feedback", "guide")
NAME = "word_count"
PAPERS_PROMPT = 3


def write_sets(validation: str, alpaca: str, limit: int, folder: Path) -> list[Path]:
    """The range set is the first validation prompts, at 20, 40, ... 200."""
    rows = evaluation_rows(validation)[:limit]
    sets = {
        "validation": [{"prompt": row.messages, "answer": row.answer} for row in rows],
        "range": [
            {"prompt": row.messages, "controls": {NAME: target}}
            for row in rows[: limit // 10]
            for target in range(20, 201, 20)
        ],
        "alpaca-li": [{"prompt": r.messages, "answer": r.answer} for r in evaluation_rows(alpaca)[:limit]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, members in sets.items():
        text = "".join(json.dumps(member) + "\n" for member in members)
        (folder / f"{name}.jsonl").write_text(text, encoding="utf-8")
    return [folder / f"{name}.jsonl" for name in sets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="rows from `ctrlkit data build`")
    parser.add_argument("validation")
    parser.add_argument("alpaca")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--limit", type=int, default=60, help="answers in each set")
    parser.add_argument("--dtype", default="float32", help="for decoding")
    parser.add_argument("--output", type=Path, default=Path("runs/methods"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    print(hardware())

    home, reference = arguments.output, Reference(DEFAULT_REFERENCE)
    sets = write_sets(arguments.validation, arguments.alpaca, arguments.limit, home / "sets")
    shared = {"reference": reference, "max_tokens": 400, "clamp": True}

    def due(name: str, files: list[Path]) -> list[tuple[Path, Path]]:
        places = [(file, home / "scores" / name / file.stem) for file in files]
        return [(file, place) for file, place in places if not any(place.rglob("summary.json"))]

    for method in arguments.methods:
        settings = {
            "method": method,
            "data": arguments.train,
            "model": SMALL_MODEL,
            "max_length": 400,
            **({} if method == "guide" else {"max_steps": arguments.steps}),
        }
        folder = ctrlkit.train(NAME, output=home / method, resume=(home / method).exists(), **settings)
        model = ctrlkit.ControlledModel.from_pretrained(folder, dtype=arguments.dtype)
        for mode, files in {"plain": sets, "single-pass": sets[:1], "search": sets[:1]}.items():
            if mode == "plain" or method in ("cie", "feedback", "guide"):
                for file, place in due(f"{mode}/{method}", files):
                    ctrlkit.evaluate(model, file, decoding=mode, output=place, **shared)
    untuned = model.untuned()
    for file, place in due("plain/untrained", sets):
        evaluate_baselines(untuned, file, wording=PAPERS_PROMPT, output=place, **shared)
    print(ctrlkit.compare([home / "scores"], output=home / "report", overwrite=True))


if __name__ == "__main__":
    main()
