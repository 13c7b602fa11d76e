"""On a GPU: the time to train a guide, and decoding with a dial, with none, and by transformers' `generate`.

python benchmarks/gpu.py ibm-granite/granite-4.0-350m
"""

import argparse
import tempfile
import time

import torch
import transformers
from common import hardware
from speed import compare, long_prompts, ours, peer

import ctrlkit
from ctrlkit import ControlledModel
from ctrlkit.model import loading


def train(name: str, folder: str) -> None:
    start = time.perf_counter()
    ctrlkit.train("word_count", model=name, output=folder)
    seconds = time.perf_counter() - start
    tokens = ControlledModel.from_pretrained(folder, load=False).manifest.training["tokens"]
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"\nTraining word_count, with loading: {seconds:.0f} s, {tokens:,} tokens, {peak:.1f} GB")


def decode(folder: str, sizes: list[int], tokens: int, repeats: int, compiled: bool) -> None:
    model = ControlledModel.from_pretrained(folder, batch_size=max(sizes))
    lm = loading.load_lm(model.manifest.base_model, None, model.dtype, model.device)
    systems = {
        "No dial": ours(model, dial=False),
        "A dial": ours(model),
        "A dial, searching": ours(model, decoding="search"),
        "A dial, sampling": ours(model, temperature=0.8, top_p=0.95, seed=0),
        "`generate`": peer(lm),
    }
    if compiled:
        systems["`generate`, compiled"] = peer(lm, cache_implementation="static", max_cache_len=tokens + 160)
    compare(systems, long_prompts(), sizes, tokens, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--output", help="Keeps the guide here.")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 32])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compiled", action="store_true", help="Adds `generate` under torch.compile.")
    arguments = parser.parse_args()
    print(f"{arguments.model}: {hardware()}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or scratch
        train(arguments.model, folder)
        decode(folder, arguments.batches, arguments.tokens, arguments.repeats, arguments.compiled)


if __name__ == "__main__":
    main()
