"""Opens a transformers model on the right device, in the right precision."""

import logging
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from ctrlkit.core.chat import template_variables
from ctrlkit.errors import CtrlkitError, first_line
from ctrlkit.model.device_map import DeviceMap, input_device, read_device_map
from ctrlkit.store.fingerprint import weights_fingerprint
from ctrlkit.store.manifest import UNTUNED, Manifest

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CPU_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}
"""A configuration could otherwise name a kernel on the Hub, which is code."""

Placement = DeviceMap | torch.device | None
"""One device for the whole model, a map, or None for the CPU."""


def choose_device(device: str | None = None) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        chosen = torch.device(device or best)
    except RuntimeError as error:
        raise CtrlkitError(f"'{device}' is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if chosen.type not in ("cpu", best.type):
        raise CtrlkitError(f"This machine has no {chosen.type} device that torch can use. Try {best.type}.")
    if chosen.type != "cpu" and (chosen.index or 0) >= (count := torch.accelerator.device_count()):
        raise CtrlkitError(f"This machine has no {chosen}. Its last is {chosen.type}:{count - 1}.")
    return chosen


def choose_dtype(
    dtype: str | None, device: torch.device, exact_on_cpu: bool = False, backward: bool = False
) -> torch.dtype:
    """bfloat16 where the hardware computes in it. Other GPUs take 16 bits too, but not for `backward`."""
    if dtype is not None:
        if dtype not in DTYPES:
            raise CtrlkitError(f"'{dtype}' is not a precision. Use one of {', '.join(DTYPES)}.")
        return DTYPES[dtype]
    if device.type == "cpu":
        return torch.bfloat16 if CPU_HAS_BFLOAT16 and not exact_on_cpu else torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        return torch.bfloat16
    if backward:
        return torch.float32
    return torch.bfloat16 if device.type == "mps" else torch.float16


@contextmanager
def opening(name: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    try:
        yield
    except ImportError as error:
        raise CtrlkitError(
            f"The model '{name}' needs a package that is missing ({first_line(error)}). Install it."
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        raise CtrlkitError(
            f"Can't open the model '{name}' ({first_line(error)}). Give a Hub id that you can reach, or a "
            "folder with a causal language model in safetensors."
        ) from error


def load_config(name: str, revision: str | None = None) -> Any:
    with opening(name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with opening(name):
        # Where mistral-common is installed, its tokenizer would be chosen, and that has no chat template.
        return AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False, mistral_format=False
        )


def quantisation(config: Any) -> str | None:
    """The name of the method, such as `bitsandbytes` or `awq`."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            method = dict(settings).get("quant_method", "bitsandbytes")
            return getattr(method, "value", method)
    return None


def load_lm(name: str, revision: str | None, dtype: torch.dtype, device_map: Placement = None) -> Any:
    """Already in place, so never call `.to` on it. Its inputs go to `input_device(lm)`."""
    # cuDNN's attention, the default on an H100, plans anew for every length, and ours change at each call.
    torch.backends.cuda.enable_cudnn_sdp(False)
    places = device_map if isinstance(device_map, torch.device) else read_device_map(device_map)
    is_text = type(load_config(name, revision)) in MODEL_FOR_CAUSAL_LM_MAPPING
    # Most weights that a map leaves on disk are read from the model's own files. Converted ones go here.
    offload = TemporaryDirectory(prefix="ctrlkit-")
    with opening(name):
        lm, report = (AutoModelForCausalLM if is_text else AutoModelForImageTextToText).from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            device_map=places,
            offload_folder=offload.name,
            use_safetensors=True,
            output_loading_info=True,
            trust_remote_code=False,
            **NO_KERNELS,
        )
    weakref.finalize(lm, offload.cleanup)
    if missing := sorted(report["missing_keys"]):
        raise CtrlkitError(
            f"The model '{name}' has no weights for {missing[0]}. Give a whole language model."
        )
    if dtype == torch.float16 and _overflows(lm):
        logger.warning("%s overflows in float16, so it runs in float32.", name)
        del lm
        return load_lm(name, revision, torch.float32, device_map)
    return lm


@torch.no_grad()
def _overflows(lm: Any) -> bool:
    """A model's largest activations are at its first token."""
    first = getattr(lm.config.get_text_config(), "bos_token_id", None) or 0
    ids = torch.tensor([[first, *range(10, 26)]], device=input_device(lm))
    return not lm(input_ids=ids, use_cache=False).logits.isfinite().all()


def load_base(manifest: Manifest, dtype: torch.dtype, device_map: Placement = None) -> Any:
    """The very model that the manifest was made from."""
    name = manifest.base_model
    if manifest.base_fingerprint and _identify(name)[1] != manifest.base_fingerprint:
        raise CtrlkitError(f"{name}'s weights have changed since training. Put them back, or train again.")
    return load_lm(name, manifest.base_revision, dtype, device_map)


def load_base_unwidened(manifest: Manifest, dtype: torch.dtype) -> Any:
    """On the CPU. Weights saved in bfloat16 stay so, and mapped, for a caller that widens them one by one."""
    name, revision = manifest.base_model, manifest.base_revision
    if dtype == torch.float32 and load_config(name, revision).dtype == torch.bfloat16:
        lm = load_base(manifest, torch.bfloat16)
        # The configuration can be wrong, and the files are sure to be here only now.
        folder = Path(cached_file(name, "config.json", revision=revision) or name).parent
        if {kind for path in folder.glob("*.safetensors") for kind in _saved_types(path)} == {"BF16"}:
            return lm
        del lm
    return load_base(manifest, dtype)


def _saved_types(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        return {file.get_slice(name).get_dtype() for name in list(file.keys())}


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
