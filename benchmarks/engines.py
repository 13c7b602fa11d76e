"""How often each engine gives the local engine's greedy text, in float32, in each mode that it has.

python benchmarks/engines.py runs/word_count verbosityctrl-val.jsonl --engines transformers llama.cpp

`vllm` is `--engine vllm`. `vllm-plugin` is vLLM with the processor that `vllm serve` takes, and `stock-vllm`
has nothing of ctrlkit's. If that one comes first, the answers with no dial are also compared with its own.
"""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import evaluation_rows, hardware, print_table, save_samples
from peers import results_of, stock_answers

import ctrlkit
from ctrlkit import ControlledModel, Request
from ctrlkit.evaluation.cases import own_cases
from ctrlkit.export import export_model
from ctrlkit.libraries import Library
from ctrlkit.model import loading

vllm = Library("vllm")

NAME = "word_count"
ENGINES = "transformers", "llama.cpp", "vllm", "vllm-plugin", "stock-vllm"
TEMPLATES = {
    "search": Request(""),
    # A logits processor can't add to the prompt.
    "single-pass": Request("", decoding="single-pass", state_target=False),
    "plain": Request("", decoding="plain"),
    "no dial": Request(""),
}
FLOAT32_CACHE = {"type_k": "f32", "type_v": "f32", "flash_attn": False}


def own_texts(model: ControlledModel, requests: list[Request]) -> list[str]:
    return [result.text for result in results_of(model, requests)]


def stock_texts(lm, checkpoint: str, batch_size: int, requests: list[Request]) -> list[str] | None:
    first, texts = requests[0], []
    if first.controls and first.decoding != "single-pass":
        return None
    for start in range(0, len(requests), batch_size):
        part = requests[start : start + batch_size]
        processors = [ctrlkit.logits_processor(checkpoint, [each.controls for each in part])]
        texts += stock_answers(
            lm,
            [each.prompt for each in part],
            max_new_tokens=first.max_tokens,
            logits_processor=processors if first.controls else [],
        )
    return texts


def vllm_texts(llm, plugin: bool, requests: list[Request]) -> list[str] | None:
    """Under the plugin, every fourth request with no dial is followed into the batch by one that has one."""
    first, asked = requests[0], []
    if first.controls and not (plugin and first.decoding == "single-pass"):
        return None
    for index, request in enumerate(requests):
        asked.append((request, True))
        if plugin and not first.controls and index % 4 == 0:
            asked.append((replace(request, controls={NAME: 10}), False))
    settings = [
        vllm.SamplingParams(temperature=0, max_tokens=each.max_tokens, extra_args=dict(each.controls))
        for each, _ in asked
    ]
    replies = llm.chat([each.prompt for each, _ in asked], settings)
    return [reply.outputs[0].text.strip() for reply, (_, kept) in zip(replies, asked, strict=True) if kept]


def open_engine(name: str, arguments: argparse.Namespace, local: ControlledModel, scratch: str):
    """A function from requests to their texts, or to None in a mode that the engine lacks."""
    checkpoint, size = arguments.checkpoint, arguments.batch_size
    if name == "transformers":
        lm = loading.load_base(local.manifest, local.dtype, local.device)
        lm.generation_config.eos_token_id = sorted(local.vocabulary.stops)
        return partial(stock_texts, lm, checkpoint, size)
    if name in ("vllm-plugin", "stock-vllm"):
        os.environ["CTRLKIT_DIALS"], plugin = checkpoint, name == "vllm-plugin"
        llm = vllm.LLM(
            local.manifest.base_model,
            revision=local.manifest.base_revision,
            dtype="float32",
            max_num_seqs=size,
            logits_processors=["ctrlkit.vllm:Dials"] * plugin,
            **arguments.vllm_options,
        )
        return partial(vllm_texts, llm, plugin)
    options = {"dtype": "float32", "engine_options": arguments.vllm_options}
    if name == "llama.cpp":
        file = export_model(checkpoint, Path(scratch, "model.gguf"), to="gguf")
        options = {"gguf": file, "engine_options": FLOAT32_CACHE}
    return partial(
        own_texts, ControlledModel.from_pretrained(checkpoint, engine=name, batch_size=size, **options)
    )


def agreement(expected: list[str], found: list[str]) -> str:
    return f"{sum(a == b for a, b in zip(expected, found, strict=True))} of {len(found)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a word_count guide")
    parser.add_argument("file", help="each prompt is asked for the length of its own answer")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, required=True)
    parser.add_argument("--modes", nargs="+", choices=TEMPLATES, default=TEMPLATES)
    parser.add_argument("--limit", type=int, default=40, help="prompts")
    parser.add_argument("--longest", type=int, default=200, help="a higher target is lowered to this")
    parser.add_argument(
        "--free-tokens", type=int, default=64, help="the limit with no dial, and in plain mode"
    )
    parser.add_argument("--tokens", type=int, default=400, help="the limit in the other modes")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--vllm-options", type=json.loads, default={}, help="as a JSON object")
    parser.add_argument("--output", type=Path, default=Path("runs/engines"))
    arguments = parser.parse_args()
    print(hardware())

    local = ControlledModel.from_pretrained(arguments.checkpoint, dtype="float32")
    cases = own_cases(evaluation_rows(arguments.file)[: arguments.limit], [local.dials[NAME]], {}, 0)
    requests = {
        mode: [
            replace(
                TEMPLATES[mode],
                prompt=case.row.messages,
                controls={} if mode == "no dial" else {NAME: min(case.controls[NAME], arguments.longest)},
                max_tokens=arguments.free_tokens if mode in ("plain", "no dial") else arguments.tokens,
            )
            for case in cases
        ]
        for mode in arguments.modes
    }
    expected, table = {mode: own_texts(local, each) for mode, each in requests.items()}, {}
    stock = None
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.engines:
            answer, table[name] = open_engine(name, arguments, local, scratch), {}
            for mode, each in requests.items():
                if (texts := answer(each)) is None:
                    continue
                table[name][mode] = agreement(expected[mode], texts)
                if mode == "no dial" and name == "stock-vllm":
                    stock = texts
                elif mode == "no dial" and stock:
                    table[name]["no dial, as stock vLLM"] = agreement(stock, texts)
                pairs = zip(expected[mode], texts, strict=True)
                save_samples(arguments.output, f"{name} {mode}", [{"local": a, name: b} for a, b in pairs])
            del answer
            print_table(f"{local.manifest.base_model}: the same text as the local engine's", table)


if __name__ == "__main__":
    main()
