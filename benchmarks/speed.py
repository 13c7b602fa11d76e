"""Decoding and fine-tuning speed beside TRL and transformers, in one run. It uses CUDA where there is a card.

python benchmarks/speed.py runs/word_count
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from common import hardware, print_table
from transformers import TrainerCallback

import ctrlkit
from ctrlkit import ControlledModel, Request
from ctrlkit.core.messages import user_text
from ctrlkit.data.starter_set import held_out_rows, starter_rows
from ctrlkit.model import loading

System = Callable[[list[str], int], int]
"""Answers prompts with up to some number of tokens each, and returns how many it made."""


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments, **options) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def on_train_begin(self, *arguments, **options) -> None:
        self.on_step_end()


def peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def train_ours(model: str, rows: list[dict], batch: int, options: dict) -> tuple[float, float]:
    from ctrlkit.training import fitting, trainer

    clock = Clock()
    trainer.Progress = lambda: clock
    # Each row exactly once, as the peer sees them.
    fitting.draw_rows = lambda weights, count, seed: list(range(count))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"epochs": 1, "batch_size": batch, "save_steps": 10**6} | options
        ctrlkit.train("word_count", method="feedback", model=model, data=rows, output=folder, **settings)
    return clock.times[-1] - clock.times[0], peak_gigabytes()


def train_trl(model: str, rows: list[dict], batch: int, options: dict) -> tuple[float, float]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batch,
            train_sampling_strategy="group_by_length",
            gradient_checkpointing=False,
            bf16=options["dtype"] == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            model_init_kwargs=options,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        adapter = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        SFTTrainer(
            model, config, train_dataset=Dataset.from_list(rows), peft_config=adapter, callbacks=[clock]
        ).train()
    return clock.times[-1] - clock.times[0], peak_gigabytes()


def training(model: ControlledModel, steps: int, batch: int) -> None:
    chosen, encoder = starter_rows()[:: 1800 // (steps * batch)][: steps * batch], model.conditioner.encoder
    rows = [
        {"prompt": row.messages, "completion": [{"role": "assistant", "content": row.answer}]}
        for row in chosen
    ]
    tokens = sum(
        len(encoder.encode_prompt(row.messages).ids + encoder.encode_text(row.answer)) for row in chosen
    )
    native = loading.choose_dtype(None, model.device) == torch.bfloat16
    runs = {
        "ctrlkit": (train_ours, {}),
        **{f"TRL, {dtype}": (train_trl, {"dtype": dtype}) for dtype in ("float32", "bfloat16")[: 1 + native]},
    }
    table = {}
    for name, (function, options) in runs.items():
        # A new process for each, so that each has its own peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(function, model.manifest.base_model, rows, batch, options).result()
        table[name] = {"Tokens/s": f"{tokens / seconds:.0f}", "Peak GB": f"{peak:.2f}"}
    print_table(f"Training: {len(rows)} rows, {tokens:,} tokens, batches of {batch}, LoRA of rank 16", table)


def long_prompts() -> list[str]:
    return [f"{user_text(row.messages)} Answer at length." for row in held_out_rows()]


def ours(model: ControlledModel, dial: bool = True, **options) -> System:
    def run(prompts: list[str], tokens: int) -> int:
        # About as many words as fit, so that the guide steers over the last part of each answer.
        controls = {"word_count": round(0.85 * tokens)} if dial else {}
        settings = {"decoding": "single-pass", "max_tokens": tokens, "state_target": False} | options
        return sum(result.tokens_generated for result in model.generate_batch(prompts, controls, **settings))

    return run


def peer(lm, **options) -> System:
    tokenizer = loading.load_tokenizer(lm.name_or_path)
    tokenizer.padding_side = "left"

    def run(prompts: list[str], tokens: int) -> int:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        lm.generate(**inputs.to(lm.device), do_sample=False, **lengths, **options).tolist()
        return tokens * len(prompts)

    return run


def compare(
    systems: dict[str, System], prompts: list[str], sizes: list[int], length: int, repeats: int
) -> None:
    """Whole calls, prompts included. Rows run to about `length` tokens, so all sides do the same work."""
    table: dict[str, dict[str, str]] = {name: {} for name in systems}
    made: Counter[str] = Counter()
    for size in sizes:
        for run in systems.values():
            run([prompts[-1 - i % len(prompts)] for i in range(size)], 8)
        rates: dict[str, list[float]] = {name: [] for name in systems}
        for repeat in range(repeats):
            batch = [prompts[(repeat + i) % len(prompts)] for i in range(size)]
            for name, run in systems.items():
                start = time.perf_counter()
                tokens = run(batch, length)
                rates[name].append(tokens / (time.perf_counter() - start))
                made[name] += tokens
        for name in systems:
            table[name][f"Batch {size}"] = f"{statistics.median(rates[name]):,.0f}"
    for name in systems:
        table[name]["Tokens a row"] = f"{made[name] / (repeats * sum(sizes)):.0f}"
    print_table(f"Decoding, tokens/s: up to {length} tokens a row, median of {repeats}", table)


def decoding(checkpoint: str, length: int, repeats: int, dtypes: list[str]) -> None:
    models = {
        dtype: ControlledModel.from_pretrained(checkpoint, dtype=dtype) for dtype in {"float32", *dtypes}
    }
    model, prompts = models["float32"], long_prompts()
    systems = {f"ctrlkit, {dtype}": ours(each) for dtype, each in sorted(models.items())}
    systems["ctrlkit, float32, no dial"] = ours(model, dial=False)
    for dtype in dtypes:
        lm = loading.load_lm(model.manifest.base_model, None, loading.DTYPES[dtype], model.device)
        systems[f"`generate`, {dtype}"] = peer(lm)
    compare(systems, prompts, [1, 4, 32], length, repeats)

    requests = [Request(prompt, {"word_count": 40}, "single-pass", max_tokens=64) for prompt in prompts[:8]]
    plain = ControlledModel.from_pretrained(checkpoint, dtype="float32", fast=False)
    same = [a == b for a, b in zip(model.generate_each(requests), plain.generate_each(requests), strict=True)]
    print(f"\nIn float32, {sum(same)} of {len(same)} greedy answers equal the plain path's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--only", choices=("training", "decoding"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    print(hardware())
    if arguments.only != "decoding":
        training(
            ControlledModel.from_pretrained(arguments.checkpoint, load=False),
            arguments.steps,
            arguments.batch,
        )
    if arguments.only != "training":
        decoding(arguments.checkpoint, arguments.tokens, arguments.repeats, arguments.dtypes)


if __name__ == "__main__":
    main()
