"""Tokens spent for each answer within 5% of a length: a dial, beside asking in words until one is.

python benchmarks/retrying.py runs/word_count verbosityctrl-val.jsonl

Both sides sample at one temperature, and a prompt is given up after --tries. Each prompt is asked for the
length of its own answer.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from common import evaluation_rows, hardware, print_table, save_samples
from peers import results_of

from ctrlkit import ControlledModel, Request
from ctrlkit.evaluation.cases import Case, own_cases
from ctrlkit.model.conditioning import instruction, with_instructions

NAME = "word_count"
TOLERANCE = 0.05


def until_accepted(
    model: ControlledModel, cases: list[Case], ask: Callable[[Case], Request], arguments: argparse.Namespace
) -> list[dict]:
    """Every try that was made."""
    waiting, tries = dict(enumerate(cases)), []
    for attempt in range(arguments.tries):
        requests = [
            replace(ask(case), temperature=arguments.temperature, seed=attempt * len(cases) + row)
            for row, case in waiting.items()
        ]
        for row, result in zip(list(waiting), results_of(model, requests), strict=True):
            target = cases[row].controls[NAME]
            near = abs(result.achieved[NAME] - target) <= TOLERANCE * target
            accepted = near and result.finish_reason == "stop"
            tries.append({"row": row, "target": target, "accepted": accepted} | result.to_dict())
            if accepted:
                del waiting[row]
    return tries


def cells(tries: list[dict], prompts: int) -> dict[str, str]:
    accepted = sum(each["accepted"] for each in tries)

    def for_each_accepted(key: str) -> str:
        return f"{sum(each[key] for each in tries) / accepted:.0f}" if accepted else "none accepted"

    return {
        "Accepted": f"{accepted} of {prompts}",
        "Tries": str(len(tries)),
        "Tokens sampled / accepted answer": for_each_accepted("tokens_generated"),
        "Prompt tokens / accepted answer": for_each_accepted("prompt_tokens"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a word_count guide")
    parser.add_argument("file")
    parser.add_argument("--limit", type=int, default=40, help="prompts")
    parser.add_argument("--tries", type=int, default=8)
    parser.add_argument("--only", choices=("dial", "retrying"))
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--dtype")
    parser.add_argument("--gguf", help="run this file of the model on llama.cpp")
    parser.add_argument("--output", type=Path, default=Path("runs/retrying"))
    arguments = parser.parse_args()
    print(hardware())

    options = {"engine": "llama.cpp", "gguf": arguments.gguf} if arguments.gguf else {}
    model = ControlledModel.from_pretrained(arguments.checkpoint, dtype=arguments.dtype, **options)
    dial = model.dials[NAME]
    cases = own_cases(evaluation_rows(arguments.file)[: arguments.limit], [dial], {}, 0)

    def in_words(case: Case) -> Request:
        target = case.controls[NAME]
        prompt = with_instructions(case.row.messages, [instruction(dial, target)])
        # A try that is plainly too long is stopped, which favours retrying.
        return Request(prompt, max_tokens=round(1.75 * target) + 8)

    sides = {"dial": lambda case: Request(case.row.messages, case.controls), "retrying": in_words}
    table = {}
    for name in [arguments.only] if arguments.only else sides:
        tries = until_accepted(model, cases, sides[name], arguments)
        table[name] = cells(tries, len(cases))
        save_samples(arguments.output, name, tries)
    print_table(f"{model.manifest.base_model} on {model.runs_on}", table)


if __name__ == "__main__":
    main()
