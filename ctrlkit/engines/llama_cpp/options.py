"""The settings of llama.cpp that a user may change, under llama.cpp's own names."""

from collections.abc import Mapping
from typing import Any

import llama_cpp
import torch

from ctrlkit.errors import CtrlkitError

_CACHE_TYPES = {name.lower(): getattr(llama_cpp, f"GGML_TYPE_{name}") for name in ("F32", "F16", "Q8_0")}
_SWITCH = {True: 1, False: 0}
_OPTIONS: dict[str, range | Mapping[Any, int]] = {
    "n_gpu_layers": range(-1, 1000),
    "main_gpu": range(llama_cpp.llama_max_devices()),
    "split_mode": {"none": llama_cpp.LLAMA_SPLIT_MODE_NONE, "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER},
    "n_threads": range(1, 513),
    "n_threads_batch": range(1, 513),
    "n_ctx": range(256, 65_537),
    "n_ubatch": range(32, 2049),
    "flash_attn": _SWITCH,
    "offload_kqv": _SWITCH,
    "type_k": _CACHE_TYPES,
    "type_v": _CACHE_TYPES,
}
_FIRST_CELLS = 2048


def parameters(options: Mapping[str, Any]) -> tuple[Any, Any]:
    """llama.cpp's parameters for a model, and for a context."""
    model, context = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
    threads = options.get("n_threads", torch.get_num_threads())
    defaults = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": _FIRST_CELLS}
    for name, value in {**defaults, **options}.items():
        field, number = "flash_attn_type" if name == "flash_attn" else name, _number(name, value)
        setattr(model if hasattr(model, field) else context, field, number)
    # In one cache, with every position kept, a branch shares its parent's cells from any point.
    context.kv_unified = context.swa_full = True
    return model, context


def _number(name: str, value: Any) -> int:
    if name not in _OPTIONS:
        raise CtrlkitError(f"llama.cpp takes no option '{name}' here. Use {', '.join(_OPTIONS)}.")
    allowed = _OPTIONS[name]
    if isinstance(value, int | str) and value in allowed:
        return int(value) if isinstance(allowed, range) else allowed[value]
    if isinstance(allowed, range):
        expected = f"a whole number from {allowed[0]} to {allowed[-1]:,}"
    else:
        expected = " or ".join(str(each).lower() for each in allowed)
    raise CtrlkitError(f"The engine option {name} is {value!r}, but must be {expected}.")
