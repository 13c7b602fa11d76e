"""What the policy costs by itself, for each token of each request, on logits that a model gave earlier.

python benchmarks/policy.py runs/word_count
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from common import hardware, print_table
from speed import long_prompts

from ctrlkit import ControlledModel, Request
from ctrlkit.decoding import editing
from ctrlkit.model.transfer import send, syncs


def requests(batch: int, words: int, first: int) -> list[Request]:
    prompts = long_prompts()
    return [
        Request(prompts[(first + i) % len(prompts)], {"word_count": words - 10 + i % 21}, "single-pass")
        for i in range(batch)
    ]


def record(checkpoint: str, asked: list[Request], path: Path) -> None:
    """For each step: which requests took part, their logits, and the tokens that they took."""
    model = ControlledModel.from_pretrained(checkpoint, batch_size=len(asked))
    jobs = [model.prepare(request) for request in asked]
    numbers, steps = {job.policy: number for number, job in enumerate(jobs)}, []

    def watch(logits, rows):
        before = logits.to("cpu", copy=True)
        shortlists = editing.edit_logits(logits, rows)
        steps.append(([numbers[policy] for policy, _ in rows], before, [each[0][0] for each in shortlists]))
        return shortlists

    model.engine.edit = watch
    for job in jobs:
        model.engine.submit(job)
    model.engine.run_until(lambda: all(job.outcome for job in jobs))
    torch.save(steps, path)


def replay(model: ControlledModel, asked: list[Request], steps: list) -> Counter:
    policies = [model.prepare(request).policy for request in asked]
    rows, spent = [(policy, policy.start()) for policy in policies], Counter()
    # On a CPU, this leaves out the time that other programs take.
    clock = time.thread_time if model.device.type == "cpu" else time.perf_counter
    for numbers, recorded, tokens in steps:
        logits, batch = send(recorded.clone(), model.device), [rows[number] for number in numbers]
        while logits.is_cuda and not torch.cuda.current_stream().query():
            pass
        start = clock()
        shortlists = editing.edit_logits(logits, batch)
        edited = clock()
        for (policy, draft), token in zip(batch, tokens, strict=True):
            if token not in model.vocabulary.stops:
                policy.feed(draft, token)
        spent.update(editing=edited - start, feeding=clock() - edited, tokens=len(tokens))
        spent["same"] += sum(each[0][0] == token for each, token in zip(shortlists, tokens, strict=True))
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--words", type=int, default=60, help="The targets lie within 10 of this.")
    parser.add_argument("--logits", type=Path, help="A folder that keeps them for another run.")
    arguments = parser.parse_args()
    print(hardware())
    first, later = requests(36, arguments.words, 64), requests(arguments.batch, arguments.words, 0)
    model = ControlledModel.from_pretrained(arguments.checkpoint, load=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.logits or Path(scratch)
        folder.mkdir(exist_ok=True)
        # Elsewhere, or this process would remember every word's measure.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name, asked in ("first", first), ("next", later):
                if not (folder / name).exists():
                    pool.submit(record, arguments.checkpoint, asked, folder / name).result()
        replay(model, first, torch.load(folder / "first", mmap=True))
        steps = torch.load(folder / "next", mmap=True)
        runs = {
            f"One count, after {len(first)} other answers": later,
            "The same again, with every word remembered": later,
            "No dial": [Request(each.prompt) for each in later],
        }
        spent = {name: replay(model, asked, steps) for name, asked in runs.items()}
        table = {
            name: {
                part.title(): f"{each[part] / each['tokens'] * 1e6:.0f}" for part in ("editing", "feeding")
            }
            for name, each in spent.items()
        }
        guided = next(iter(spent.values()))
        print_table(f"Microseconds a token: {guided['tokens']:,} tokens, batch {arguments.batch}", table)
        print(f"\n{guided['same']:,} of the tokens were those recorded.")
        if model.device.type == "cuda":
            print(f"{syncs(lambda: replay(model, later, steps))} waits for the card in {len(steps)} steps.")


if __name__ == "__main__":
    main()
