"""A blind comparison of two systems' answers, from the samples that fluency.py saved.

python benchmarks/blind.py OURS.jsonl THEIRS.jsonl > pairs.md        # for the judge to read
python benchmarks/blind.py OURS.jsonl THEIRS.jsonl --verdicts "A B tie ..."
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs=2, type=Path)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--verdicts", help="A, B or tie for each pair, in order")
    arguments = parser.parse_args()
    ours, theirs = ([json.loads(line) for line in path.open(encoding="utf-8")] for path in arguments.samples)
    rng = random.Random(0)
    pairs = [(a, b, rng.choice("AB")) for a, b in zip(ours, theirs, strict=True)][: arguments.pairs]
    if arguments.verdicts:
        verdicts = zip(arguments.verdicts.split(), pairs, strict=True)
        print(
            dict(
                Counter(
                    "tie" if v == "tie" else "win" if v == side else "loss" for v, (_, _, side) in verdicts
                )
            )
        )
        return
    for number, (a, b, side) in enumerate(pairs, 1):
        first, second = (a, b) if side == "A" else (b, a)
        print(f"# Pair {number}: {a['controls']}\n\n{a['prompt']}\n")
        print(f"## A\n\n{first['text']}\n\n## B\n\n{second['text']}\n")


if __name__ == "__main__":
    main()
