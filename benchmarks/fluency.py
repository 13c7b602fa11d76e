"""What a word count costs in fluency: loss under a larger model, against the base model's own answers.

python benchmarks/fluency.py runs/word_count runs/accuracy/*-search.jsonl

The samples are accuracy.py's. Each base answer is cut to the length of its guided one, or the reverse.
It also saves the base model's answers when it is merely prompted, for blind.py.
"""

import argparse
import json
import random
from pathlib import Path

from common import hardware, print_table, save_samples

from ctrlkit import ControlledModel, Request
from ctrlkit.core.messages import as_messages
from ctrlkit.evaluation.metrics import ratio
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.report import show
from ctrlkit.model.conditioning import instruction, with_instructions

NAME = "word_count"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("samples", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=60, help="drawn at random")
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="or 'none'")
    parser.add_argument("--prompted", action="store_true", help="also ask the base model for the length")
    parser.add_argument("--dtype")
    parser.add_argument("--output", type=Path, default=Path("runs/fluency"))
    arguments = parser.parse_args()
    print(hardware())
    samples = [json.loads(line) for path in arguments.samples for line in path.open(encoding="utf-8")]
    samples = random.Random(0).sample(samples, min(arguments.rows, len(samples)))
    save_samples(arguments.output, "guided", samples)
    prompts = [as_messages(sample["prompt"]) for sample in samples]
    base = ControlledModel.from_pretrained(arguments.checkpoint, dtype=arguments.dtype, load=False).untuned()

    if arguments.prompted:
        told = [[instruction(base.dials[NAME], sample["controls"][NAME])] for sample in samples]
        results = base.generate_batch(
            list(map(with_instructions, prompts, told, strict=True)), decoding="plain"
        )
        save_samples(arguments.output, "prompted", [result.to_dict() for result in results])
    if arguments.judge == "none":
        return
    encoder = base.conditioner.encoder
    guided = [encoder.encode_text(sample["text"]) for sample in samples]
    requests = [
        Request(p, decoding="plain", max_tokens=len(ids) or 1) for p, ids in zip(prompts, guided, strict=True)
    ]
    own = [encoder.encode_text(result.text) for result in base.generate_each(requests)]
    judge, table, losses = Reference(arguments.judge), {}, {}
    pairs = list(zip(guided, own, strict=True))
    texts = {
        "base": [encoder.decode(theirs[: len(ours)]) for ours, theirs in pairs],
        "guided, cut alike": [encoder.decode(ours[: len(theirs)]) for ours, theirs in pairs],
        "guided, whole": [sample["text"] for sample in samples],
    }
    scored: dict[tuple[int, str], tuple[float, int]] = {}
    for name, answers in texts.items():
        new = [key for key in enumerate(answers) if key not in scored]
        scored |= zip(new, judge.losses([prompts[i] for i, _ in new], [text for _, text in new]), strict=True)
        losses[name] = ratio([scored[key] for key in enumerate(answers)])
        change = losses[name].value / losses["base"].value - 1
        table[name] = {"Loss per token": show(losses[name]), "Against the base": f"{change:+.1%}"}
    print_table(f"{len(samples)} answers, under {arguments.judge}", table)


if __name__ == "__main__":
    main()
