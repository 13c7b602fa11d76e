"""A model of a published shape, for a machine that can't download one.

python benchmarks/stand_in.py granite-4.0-350m ibm-granite/granite-4.0-350m models/granite

Random weights would write no sentences, and a dial's cost depends on the text. So the first two layers learn
the starter set. The rest keep random weights, which cost what real ones do but are too faint to spoil it.
"""

import argparse
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ctrlkit.data.starter_set import starter_rows
from ctrlkit.model import loading

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
GRANITE = {"shared_intermediate_size": 2048, "num_local_experts": 0, "position_embedding_type": "rope"}
SHAPES = {
    "granite-4.0-350m": ("granitemoehybrid", (1024, 2048, 28, 16, 4), 100_352, True, GRANITE),
    "SmolLM2-1.7B": ("llama", (2048, 8192, 24, 32, 32), 49_152, True, {}),
    "Llama-3-8B": ("llama", (4096, 14_336, 32, 32, 8), 128_256, False, {}),
}
WRITERS = ("o_proj", "down_proj", "output_linear")


def build(shape: str, tokenizer, layers: int | None = None):
    kind, sizes, vocabulary, tied, others = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | others
    settings["num_hidden_layers"] = layers = layers or settings["num_hidden_layers"]
    if kind == "granitemoehybrid":
        settings["layer_types"] = ["attention"] * layers
    ends = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(
        kind, vocab_size=vocabulary, tie_word_embeddings=tied, max_position_embeddings=8192, **settings | ends
    )
    with torch.device(loading.choose_device()):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if layers == 2 else torch.bfloat16
        )


def teach(lm, tokenizer, steps: int, batch: int) -> None:
    rows = starter_rows()
    # Long answers, so that rows with no dial don't end early and leave their batch half empty.
    answers = ["\n\n".join(each.answer for each in [row, *random.sample(rows, 3)]) for row in rows]
    chats = [
        [*row.messages, {"role": "assistant", "content": answer}]
        for row, answer in zip(rows, answers, strict=True)
    ]
    optimizer = torch.optim.AdamW(lm.parameters(), fused=True)
    for step in range(steps):
        rate = min(10 * (step + 1) / steps, 1 - step / steps) * 1.5 / lm.config.hidden_size
        optimizer.param_groups[0]["lr"] = rate
        inputs = tokenizer.apply_chat_template(
            random.sample(chats, batch), padding=True, truncation=True, max_length=224, return_tensors="pt"
        ).to(lm.device)
        with torch.autocast(lm.device.type, torch.bfloat16):
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
            loss = lm(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"The loss ended at {loss.item():.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer", help="Any with a chat template and no more tokens than the shape.")
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=24)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = loading.load_tokenizer(arguments.tokenizer)
    tokenizer.padding_side = "right"
    shallow = build(arguments.shape, tokenizer, layers=2)
    teach(shallow, tokenizer, arguments.steps, arguments.batch)
    lm = build(arguments.shape, tokenizer).requires_grad_(False)
    for name, weight in lm.named_parameters():
        if name.split(".")[-2] in WRITERS:
            weight *= 1e-3
    lm.load_state_dict(shallow.state_dict(), strict=False)
    lm.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
