"""`sentiment` against the library, for equality and speed: python benchmark.py ROWS.jsonl"""

import json
import sys
from collections.abc import Callable
from time import process_time

from ctrlkit_sentiment import Sentiment
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer


def main(rows: str) -> None:
    with open(rows, encoding="utf-8") as lines:
        texts = [json.loads(line)["response"].translate(str.maketrans("’‘ʼ“”", "'''\"\"")) for line in lines]
    analyzer = SentimentIntensityAnalyzer()
    measures: dict[str, Callable[[str], float]] = {
        "library": lambda text: analyzer.polarity_scores(text)["compound"],
        "plugin": Sentiment().measure,
    }
    long_texts = [words for words in map(str.split, texts) if len(words) >= 200][:20]
    prefixes = [" ".join(words[:end]) for words in long_texts for end in range(1, 201)]
    for name, measure in measures.items():
        measure("")
        start = process_time()
        for prefix in prefixes:
            measure(prefix)
        print(
            f"{name}: {1000 * (process_time() - start) / len(prefixes):.3f} ms a call, {len(prefixes)} calls"
        )
    equal = sum(measures["library"](text) == measures["plugin"](text) for text in texts)
    print(f"{equal} of {len(texts)} whole texts score the same")


if __name__ == "__main__":
    main(sys.argv[1])
