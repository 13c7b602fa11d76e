"""Whether the lean network suits a model, found by trying both on a miniature with the same settings."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ctrlkit.engines.local.lean import LeanNetwork
from ctrlkit.model.attention import Packed
from ctrlkit.model.loading import NO_KERNELS, quantisation

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")
_HEAD_WIDTH, _TOKENS = 8, 12


def suits_lean(config: Any) -> bool:
    return (
        config.model_type in _FAMILIES
        and not quantisation(config)
        and not getattr(config, "num_local_experts", 0)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and getattr(config, "position_embedding_type", "rope") == "rope"
        and config.rope_parameters["rope_type"] in _FIXED_ROTATIONS
        and _computes_alike(_miniature(config))
    )


def _miniature(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.hidden_size, config.head_dim = config.num_attention_heads * _HEAD_WIDTH, _HEAD_WIDTH
    config.intermediate_size = config.shared_intermediate_size = config.vocab_size = _TOKENS
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    if getattr(config, "sliding_window", None):
        config.sliding_window = _TOKENS // 2
    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **NO_KERNELS)
    decoder, generator = lm.to_empty(device="cpu").get_decoder(), torch.Generator().manual_seed(0)
    decoder.rotary_emb = type(decoder.rotary_emb)(config)
    for weight in lm.requires_grad_(False).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1, generator=generator)
    return lm.eval()


def _computes_alike(lm: Any) -> bool:
    ids = torch.arange(_TOKENS)[None]
    expected = lm(input_ids=ids, use_cache=False).logits
    found = LeanNetwork(lm, None, torch.float32).logits(ids, torch.empty(0), ids, Packed([_TOKENS]))
    return bool((found - expected).std() <= 1e-3 * expected.std())
