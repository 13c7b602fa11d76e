"""A GGUF file that llama.cpp loads."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ctrlkit.errors import CtrlkitError
from ctrlkit.export.gguf_tokenizer import add_tokenizer
from ctrlkit.export.stock import PlainModel

_GRANITE = "granitemoehybrid"
"""Granite 4. With neither experts nor Mamba layers, it is a Llama with four more multipliers."""
ARCHITECTURES = {
    _GRANITE: gguf.MODEL_ARCH.GRANITE,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}


def write_gguf(stock: PlainModel, path: Path) -> None:
    config = stock.config
    _check_architecture(config, stock.other_way)
    if stock.manifest.method == "ruler" and "<think>" in stock.tokenizer.chat_template:
        raise CtrlkitError(
            "With a reasoning model, llama-server would show `ruler`'s control tokens in its answers. "
            "Use --to hf, or train with --method prompt or cie."
        )
    size = max([config.vocab_size, *(i + 1 for i in stock.control_ids)])
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])) as writer:
        writer.add_name(stock.name)
        writer.add_file_type(_FILE_TYPES[stock.dtype])
        _add_sizes(writer, config, size)
        add_tokenizer(writer, stock, size)
        for name, tensor in _tensors(stock.load_lm()):
            if tensor.ndim > 1 and tensor.dtype == torch.bfloat16:
                # numpy has no bfloat16, so it gets the bytes.
                raw = tensor.view(torch.uint8).numpy()
                writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, (tensor if tensor.ndim > 1 else tensor.float()).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _check_architecture(config: Any, other_way: str) -> None:
    kind = config.model_type
    if kind not in ARCHITECTURES:
        raise CtrlkitError(
            f"GGUF export supports the architectures {', '.join(ARCHITECTURES)}, and this model is {kind}. "
            f"{other_way}"
        )
    rope = config.rope_parameters["rope_type"]
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope} RoPE scaling": rope != "default" and not (kind == "llama" and rope in ("llama3", "linear")),
        "a sliding window": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        "added biases": getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False),
    }
    if kind == _GRANITE:
        unsupported |= {
            "experts": config.num_local_experts > 0,
            "Mamba layers": any("attention" not in each or "linear" in each for each in config.layer_types),
            "no RoPE": config.position_embedding_type != "rope",
        }
    for feature, present in unsupported.items():
        if present:
            raise CtrlkitError(f"GGUF export doesn't support a {kind} model with {feature}. {other_way}")


def _add_sizes(writer: gguf.GGUFWriter, config: Any, vocabulary: int) -> None:
    head, is_granite = _head_size(config), config.model_type == _GRANITE
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(
        config.shared_intermediate_size if is_granite else config.intermediate_size
    )
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if is_granite:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _llama_parameters(lm: Any) -> Iterator[tuple[str, Tensor]]:
    """Under Llama's names. Granite keeps a feed-forward layer's first two matrices as one."""
    for name, parameter in lm.named_parameters():
        tensor = parameter.detach()
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor


def _tensors(lm: Any) -> Iterator[tuple[str, Tensor]]:
    config = lm.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    # A tied head isn't listed, and llama.cpp then uses the embeddings in its place.
    for name, tensor in _llama_parameters(lm):
        if config.model_type in ("llama", _GRANITE) and name.endswith(("q_proj.weight", "k_proj.weight")):
            # For Llama, llama.cpp rotates neighbouring rows together, and transformers a head's two halves.
            halves = tensor.unflatten(0, (-1, 2, _head_size(config) // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), tensor
    if config.rope_parameters["rope_type"] != "default":
        unscaled = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        yield "rope_freqs.weight", unscaled / lm.model.rotary_emb.inv_freq
