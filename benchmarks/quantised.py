"""Words kept a second: the search on llama.cpp, beside transformers' `generate` with no control at all.

python benchmarks/quantised.py runs/word_count model-q4.gguf

Whole calls are timed, prompts included. `generate` is held to as many tokens as the search kept.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import hardware, print_table, save_samples
from peers import stock_answers

from ctrlkit import ControlledModel
from ctrlkit.data.starter_set import held_out_rows
from ctrlkit.model import loading

NAME = "word_count"


def timed(answer: Callable[[list], list], chats: list, size: int) -> tuple[list, float]:
    start = time.perf_counter()
    found = [each for first in range(0, len(chats), size) for each in answer(chats[first : first + size])]
    return found, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a word_count guide")
    parser.add_argument("gguf")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--words", type=int, default=50)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--peer-dtypes", nargs="+", choices=loading.DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--output", type=Path, default=Path("runs/quantised"))
    arguments = parser.parse_args()
    print(hardware())
    *chats, other = (row.messages for row in held_out_rows()[: arguments.prompts + 1])
    ours, tokens = f"`search`, {Path(arguments.gguf).name}", 0
    table: dict[str, dict[str, str]] = {ours: {}}

    for size in arguments.batch_sizes:
        # A new engine for each size, so that no timed prompt is in its cache.
        model = ControlledModel.from_pretrained(arguments.checkpoint, engine="llama.cpp", gguf=arguments.gguf)
        model.generate(other, {NAME: 3})
        results, seconds = timed(partial(model.generate_batch, controls={NAME: arguments.words}), chats, size)
        table[ours][f"Batch {size}"] = f"{sum(each.achieved[NAME] for each in results) / seconds:.1f}"
        tokens = round(sum(each.tokens_kept for each in results) / len(results))
        save_samples(arguments.output, f"batch {size}", [each.to_dict() for each in results])

    for dtype in arguments.peer_dtypes:
        lm = loading.load_base(model.manifest, loading.DTYPES[dtype], model.device)
        stock_answers(lm, [other], max_new_tokens=2)
        row = table[f"`generate`, {dtype}"] = {}
        for size in arguments.batch_sizes:
            answer = partial(stock_answers, lm, min_new_tokens=tokens, max_new_tokens=tokens)
            texts, seconds = timed(answer, chats, size)
            words = sum(model.dials[NAME].gauge.measure(text, "") for text in texts)
            row[f"Batch {size}"] = f"{words / seconds:.1f}"
        del lm, answer
        print_table(f"{model.manifest.base_model}: words kept a second, {len(chats)} prompts", table)


if __name__ == "__main__":
    main()
