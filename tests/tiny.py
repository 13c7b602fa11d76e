"""Tiny models and a toy language, built on the spot."""

import random
import statistics
import sys
from contextlib import suppress

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import ctrlkit

with pytest.MonkeyPatch.context() as patch, suppress(ImportError):
    # On some CPUs its import would fetch a kernel from the Hub, and PEFT imports it for any adapter.
    patch.setitem(sys.modules, "kernels", None)
    import bitsandbytes  # noqa: F401

NOUNS = ["cat", "dog", "bird", "fish", "tree", "rock", "moon", "star"]
OTHERS = ["red", "big", "old", "wet", "runs", "sees", "likes", "near", "the", "and"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SLIDING = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": SIZES,
    "qwen2": SIZES,
    "qwen3": SIZES | {"head_dim": 16},
    "gemma": SIZES | {"head_dim": 16},
    "gemma2": SIZES | SLIDING,
    "gemma3_text": SIZES | SLIDING,
    "mistral": SIZES | {"sliding_window": 8},
    "mixtral": SIZES | {"num_local_experts": 4},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
GRANITE = SIZES | MAMBA | {"shared_intermediate_size": 64, "position_embedding_type": "rope"}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
UNUSUAL = {
    "granitemoehybrid": GRANITE | {"layer_types": ["attention", "attention"], "num_local_experts": 0},
    "falcon_h1": SIZES | MAMBA | {"mamba_d_ssm": 128},
    "nemotron_h": SIZES
    | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "mlp"], "head_dim": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
    "llama4": SIZES
    | {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2, "attention_chunk_size": 8},
    "mistral3": SIZES | {"head_dim": 16},
    "gemma4_text": SIZES
    | SLIDING
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512},
    "qwen2_moe": SIZES
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "phi3": SIZES,
    "nemotron": SIZES,
    "diffllama": SIZES,
    "rwkv": {"hidden_size": 64, "num_hidden_layers": 2},
}
"""Tried only where a test names them."""
MULTIMODAL = {
    "llama4": VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    "mistral3": VISION | {"head_dim": 8},
}


def sentence(rng, words):
    """Only a noun ends a sentence, and nothing else is a noun, so an ending has to be planned."""
    return " ".join([*rng.choices(OTHERS, k=words - 1), rng.choice(NOUNS)]) + "."


def answer(rng, words):
    sentences = []
    while words:
        length = words if words <= 6 else rng.randint(3, min(6, words - 3))
        sentences.append(sentence(rng, length))
        words -= length
    return " ".join(sentences)


def toy_rows(count=400, longest=20, seed=0):
    rng = random.Random(seed)
    return [
        {"instruction": f"the {rng.choice(NOUNS)}?", "answer": answer(rng, 1 + i % longest)}
        for i in range(count)
    ]


def red_rows():
    """Each answer has its own share of the word "red"."""
    rng, rows = random.Random(0), toy_rows(1000)
    for row in rows:
        rate = rng.random()
        row["answer"] = " ".join(
            w if "." in w or rng.random() > rate else "red" for w in row["answer"].split()
        )
    return rows


def make_tokenizer(template=CHATML):
    """The end of a turn is not the configured EOS, and plain encoding adds a BOS, as in Llama 3."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<bos>", "<eos>", "<|start|>", "<|end|>"]
    words = [*NOUNS, *OTHERS, "user", "assistant"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([f"{word} {word}" for word in words], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<|end|>",
        chat_template=template,
    )


def make_base(folder, architecture="llama", template=CHATML, dtype=torch.float32, **changes):
    tokenizer = make_tokenizer(template)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    sizes, kind = (
        (ARCHITECTURES | UNUSUAL)[architecture] | tokens | changes,
        transformers.AutoModelForCausalLM,
    )
    if architecture in MULTIMODAL:
        sizes = {"text_config": sizes, "vision_config": dict(MULTIMODAL[architecture])}
        kind = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    lm = kind.from_config(transformers.AutoConfig.for_model(architecture, **sizes))
    (lm if dtype == torch.float32 else lm.to(dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def pretrain(base, steps=150):
    """Teaches a base model the toy language, with no dials, so that an adapter has something to build on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    lm = transformers.AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(lm.parameters(), 5e-3, fused=True)
    for step in range(steps):
        chats = [
            [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["answer"]}]
            for row in toy_rows(20, seed=step)[step % 2 :: 2]
        ]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        lm(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    lm.save_pretrained(base)
    return base


def train_toy(base, output, attributes=("word_count",), **options):
    """From scratch, unless told otherwise."""
    defaults = {
        "data": toy_rows(),
        "bounds": {"word_count": (1, 20)} if "word_count" in attributes else {},
        "method": "feedback",
        "full": True,
        "max_steps": 250,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "dtype": "float32",
        "device": "cpu",
        "save_steps": 10_000,
    }
    return ctrlkit.train(list(attributes), model=base, output=output, **defaults | options)


def train_guide(model, output, attributes=("word_count",), **options):
    defaults = {"data": toy_rows(), "answers": 160, "dtype": "float32", "device": "cpu"}
    return ctrlkit.train(list(attributes), model=model, output=output, **defaults | options)


def open_toy(folder, **options):
    return ctrlkit.ControlledModel.from_pretrained(folder, **{"device": "cpu"} | options)


def mean_error(model):
    """In words, over targets of 2 to 20, with no help from decoding."""
    controls = [{"word_count": target} for target in range(2, 21)]
    results = model.generate_batch(["the cat?"] * len(controls), controls, decoding="plain")
    return statistics.mean(abs(r.achieved["word_count"] - r.controls["word_count"]) for r in results)


class Counter(ctrlkit.BaseAttribute):
    """Uses of one word, through any linear map. It declares nothing beyond the protocol."""

    def __init__(self, word, most, scale=1, shift=0):
        self.name, self.word, self.scale, self.shift = f"{word}_count", word, scale, shift
        self.bounds = tuple(sorted((shift, shift + scale * most)))

    def measure(self, text):
        return self.shift + self.scale * text.count(self.word)


class RedShare(ctrlkit.BaseAttribute):
    """Goes up and down as text grows, and divides by zero on an empty text."""

    name = "red_share"
    bounds = (0, 1)

    def measure(self, text):
        return text.count("red") / len(text.split())
