"""A byte-level BPE tokenizer, as GGUF metadata."""

import json
from typing import Any

import gguf

from ctrlkit.errors import CtrlkitError
from ctrlkit.export.stock import PlainModel

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# A GGUF file can't hold the rules that split text into words, only llama.cpp's name for them.
# The keys are those rules, and whether a word found in the vocabulary skips the merges.
_SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS.replace("NUMBER", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("NUMBER", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_WORDS.replace("NUMBER", r"\p{N}{1,3}"), "bytes"), False): "dbrx",
}


def add_tokenizer(writer: gguf.GGUFWriter, stock: PlainModel, size: int) -> None:
    tokenizer, encoder = stock.tokenizer, stock.encoder
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(spec, stock.other_way))
    known = {i: (text, gguf.TokenType.NORMAL) for text, i in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        known[token["id"]] = token["content"], kind
    entries = [known.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)]
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([int(kind) for _, kind in entries])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])

    eos = encoder.terminator if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    writer.add_eos_token_id(eos)
    writer.add_eot_token_id(encoder.terminator)
    for other in [i for i in encoder.stop_ids if i not in (eos, encoder.terminator)][:1]:
        writer.add_eom_token_id(other)
    writer.add_bos_token_id(eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    # The template writes any BOS itself.
    writer.add_add_bos_token(False)
    writer.add_array("tokenizer.ggml.suppress_tokens", stock.control_ids)
    writer.add_chat_template(tokenizer.chat_template)


def _splitter(spec: dict[str, Any], other_way: str) -> str:
    first = spec["pre_tokenizer"] or {}
    rules = tuple(map(_rule, first.get("pretokenizers", [first])))
    name = _SPLITTERS.get((rules, bool(spec["model"].get("ignore_merges"))))
    normalizer = spec["normalizer"] or {"type": "NFC"}
    if name is None or spec["model"]["type"] != "BPE" or normalizer["type"] != "NFC":
        raise CtrlkitError(
            "GGUF export supports the byte-level BPE tokenizers of GPT-2, SmolLM, Qwen, Granite and Llama 3, "
            f"and llama.cpp would split text differently from this model's. {other_way}"
        )
    return name


def _rule(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return pattern
        case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}}:
            # This drops what the pattern doesn't match, and the known patterns match everything.
            return pattern
    return "unknown"
