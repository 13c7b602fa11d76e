"""Which engine runs the model, and the checks on that choice. No torch here, so a slip shows at once."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.store.manifest import GUIDE, UNTUNED, Manifest

LOCAL, VLLM, LLAMA_CPP = ENGINES = ("local", "vllm", "llama.cpp")
_NEEDS = {VLLM: ("vllm", "vllm"), LLAMA_CPP: ("llama_cpp", "llama-cpp")}
"""Each engine's module, and the extra that installs it."""
_PLACING = {
    VLLM: "Set CUDA_VISIBLE_DEVICES, or add --engine-option tensor_parallel_size=N.",
    LLAMA_CPP: "The file sets the precision, and --engine-option n_gpu_layers=N the place.",
}


def check_engine(
    manifest: Manifest,
    engine: str = LOCAL,
    gguf: str | os.PathLike[str] | None = None,
    engine_options: Mapping[str, Any] | None = None,
    **hardware: Any,
) -> None:
    """Takes the options of `ControlledModel`."""
    if engine not in ENGINES:
        raise CtrlkitError(f"There is no engine '{engine}'. Use one of {', '.join(ENGINES)}.")
    if not isinstance(engine_options, Mapping | None):
        raise CtrlkitError("Give engine_options as a mapping from each option's name to its value.")
    if gguf is not None and engine != LLAMA_CPP:
        raise CtrlkitError("Only llama.cpp reads a GGUF file. Add --engine llama.cpp, or leave out --gguf.")
    if engine == LOCAL:
        if engine_options:
            raise CtrlkitError("The local engine takes no --engine-option. Leave it out, or add --engine.")
        return
    for name in ("device", "device_map", *["dtype"] * (engine == LLAMA_CPP)):
        if hardware.get(name) is not None:
            raise CtrlkitError(f"--{name.replace('_', '-')} doesn't apply to {engine}. {_PLACING[engine]}")
    if manifest.tuned or manifest.method not in (GUIDE, UNTUNED):
        method = (manifest.tuned.manifest if manifest.tuned else manifest).method
        raise CtrlkitError(
            f"--engine {engine} runs guides on a model as it is, but this one was fine-tuned with "
            f"`{method}`. Leave out --engine, or train with --method guide on the base model."
        )
    if engine == LLAMA_CPP:
        _check_gguf(gguf, manifest.base_model)
    module, extra = _NEEDS[engine]
    if not find_spec(module):
        raise CtrlkitError(
            f"--engine {engine} needs the `{extra}` extra. In ctrlkit's folder: pip install '.[{extra}]'"
        )


def _check_gguf(gguf: str | os.PathLike[str] | None, base_model: str) -> None:
    remedy = f"Give --gguf a GGUF file of {base_model}."
    if gguf is None:
        raise CtrlkitError(f"llama.cpp reads its weights from a file. {remedy}")
    if not Path(gguf).is_file():
        raise CtrlkitError(f"There is no file {gguf}. {remedy}")
    with explaining(f"Can't read {gguf}", remedy, OSError), open(gguf, "rb") as file:
        if file.read(4) != b"GGUF":
            raise CtrlkitError(f"{gguf} isn't a GGUF file. {remedy}")
