"""Guides for two attributes that ctrlkit has never seen, each with only a name, bounds and a measure.

python benchmarks/outside.py
"""

import argparse
from pathlib import Path

from common import hardware

import ctrlkit
from ctrlkit.core.defaults import SMALL_MODEL


class CommaCount(ctrlkit.BaseAttribute):
    name, bounds = "comma_count", (0, 12)

    def measure(self, text: str) -> int:
        return text.count(",")


class LongWords(ctrlkit.BaseAttribute):
    """The percentage of words with seven or more letters."""

    name, bounds = "long_words", (5, 45)

    def measure(self, text: str) -> float:
        words = text.split()
        return 100 * sum(sum(map(str.isalpha, word)) >= 7 for word in words) / len(words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/outside"))
    arguments = parser.parse_args()
    print(hardware())
    attributes = [CommaCount(), LongWords()]
    folder = ctrlkit.train(attributes, model=SMALL_MODEL, output=arguments.output, resume=True)
    model = ctrlkit.ControlledModel.from_pretrained(folder, attributes=attributes)
    for name, values in {"comma_count": [0, 3, 6, 9], "long_words": [10, 20, 30, 40]}.items():
        report = ctrlkit.evaluate(model, limit=8, sweep={name: values}, max_tokens=200)
        print(
            report,
            *(f"\n{each['achieved']}\n{each['text']}" for each in report.samples[:4]),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
