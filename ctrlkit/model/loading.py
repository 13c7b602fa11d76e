"""Opens a transformers model on the right device, in the right precision."""

import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from ctrlkit.core.chat import template_variables
from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.store.fingerprint import weights_fingerprint
from ctrlkit.store.manifest import UNTUNED, Manifest

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CPU_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_device(device: str | None = None) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        chosen = torch.device(device or best)
    except RuntimeError as error:
        raise CtrlkitError(f"'{device}' is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if chosen.type not in ("cpu", best.type):
        raise CtrlkitError(f"This machine has no {chosen.type} device that torch can use. Try {best.type}.")
    return chosen


def choose_dtype(dtype: str | None, device: torch.device, exact_on_cpu: bool = False) -> torch.dtype:
    """bfloat16 where the hardware computes in it, and float32 elsewhere."""
    if dtype is not None:
        if dtype not in DTYPES:
            raise CtrlkitError(f"'{dtype}' is not a precision. Use one of {', '.join(DTYPES)}.")
        return DTYPES[dtype]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and not exact_on_cpu and CPU_HAS_BFLOAT16
    return torch.bfloat16 if native else torch.float32


def opening(name: str) -> AbstractContextManager[None]:
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    remedy = "Give a Hub id that you can reach, or a folder with a causal language model in safetensors."
    return explaining(f"Can't open the model '{name}'", remedy, OSError, ValueError, SafetensorError)


def load_config(name: str, revision: str | None = None) -> Any:
    with opening(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with opening(name):
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_lm(name: str, revision: str | None, dtype: torch.dtype) -> Any:
    # A configuration could otherwise name a kernel on the Hub, which is code too.
    no_code = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}
    with opening(name):
        return AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=dtype, use_safetensors=True, **no_code
        )


def load_base(manifest: Manifest, dtype: torch.dtype) -> Any:
    """The very model that the manifest was made from."""
    name = manifest.base_model
    if manifest.base_fingerprint and _identify(name)[1] != manifest.base_fingerprint:
        raise CtrlkitError(f"{name}'s weights have changed since training. Put them back, or train again.")
    return load_lm(name, manifest.base_revision, dtype)


def _identify(name: str) -> tuple[str | None, str | None]:
    """A Hub model's commit, which names its snapshot in the cache, or a local one's fingerprint."""
    with opening(name):
        config = Path(cached_file(name, "config.json") or name)
        return (None, weights_fingerprint(Path(name))) if Path(name).is_dir() else (config.parent.name, None)


def base_manifest(name: str) -> Manifest:
    """A model before any training, pinned to the weights that are there now."""
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    revision, fingerprint = _identify(name)
    config = load_config(name, revision)
    text = config.get_text_config()
    sources = [config, text]
    with suppress(OSError):
        sources.append(GenerationConfig.from_pretrained(name, revision=revision))
    found = [getattr(source, "eos_token_id", None) for source in sources]
    return Manifest(
        base_model=name,
        base_revision=revision,
        method=UNTUNED,
        adapter=False,
        dials=(),
        template_variables=template_variables(),
        eos_ids=sorted(
            {i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids])}
        ),
        context_length=getattr(text, "max_position_embeddings", None) or 8192,
        longest_answer=0,
        training={},
        base_fingerprint=fingerprint,
    )
