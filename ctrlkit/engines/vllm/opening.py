"""From a checkpoint to a running vLLM."""

import os
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

from ctrlkit.decoding.engine import Engine
from ctrlkit.decoding.steering import Steerer
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.engines.vllm.checks import NO_DRAFTS, check_model
from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.libraries import Library
from ctrlkit.model.conditioning import Conditioner
from ctrlkit.store.manifest import Manifest

# vLLM reads `_ENVIRONMENT` as it is imported.
vllm = Library("vllm")
pydantic = Library("pydantic")
engine = Library("ctrlkit.engines.vllm.engine")
parcels = Library("ctrlkit.engines.vllm.parcels")

_ENVIRONMENT = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
}
"""Defaults. By its own, vLLM would log among the answers and report its use to its makers."""
_ONE_MACHINE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
"""Its processes talk without authentication, so they are kept off the network where they can be."""
_NEEDED = {
    "logits_processors": ["ctrlkit.engines.vllm.worker:Branches"],
    "worker_extension_cls": "ctrlkit.engines.vllm.worker.Extension",
    "scheduling_policy": "priority",
    "logprobs_mode": "raw_logprobs",
    "max_logprobs": 256,
    # A rank that sampled only some of a branch's steps would lose its place.
    "enable_batch_sharded_sampling": False,
}
_FITS_MEMORY = -1


def open_vllm_engine(
    manifest: Manifest,
    conditioner: Conditioner,
    vocabulary: Vocabulary,
    steerers: Sequence[Steerer],
    dtype: str | None,
    batch_size: int,
    options: Mapping[str, Any],
) -> Engine:
    """`options` are the arguments of `vllm.LLM`."""
    options = {name.replace("-", "_"): value for name, value in options.items()}
    spread = options.get("distributed_executor_backend") not in (None, "mp", "uni") or "nnodes" in options
    for name, value in (_ENVIRONMENT | ({} if spread else _ONE_MACHINE)).items():
        os.environ.setdefault(name, value)
    _check(options)
    settings: dict[str, Any] = {
        "dtype": dtype or "auto",
        "max_num_seqs": batch_size,
        "max_model_len": _FITS_MEMORY,
    }
    if "model" not in options:
        settings |= {"model": manifest.base_model, "revision": manifest.base_revision}
    settings |= options | _NEEDED
    model, revision = str(settings["model"]), settings.get("revision")
    if is_here := Path(model).is_dir():
        check_model(manifest, model, revision)

    dials = [*manifest.dials, *conditioner.dials]
    shared = [
        vocabulary,
        vocabulary.encoder,
        conditioner,
        *steerers,
        *dials,
        *(d.gauge for d in dials if d.gauge),
    ]
    parcel = parcels.Parcels().pack(shared)
    with explaining(f"vLLM can't start {model}", "Check its log, and each --engine-option."):
        try:
            llm = vllm.LLM(**settings).llm_engine
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(" ".join([*map(str, fault["loc"]), fault["msg"]])) from error
    if not is_here:
        check_model(manifest, model, revision)
    for problem in filter(None, llm.collective_rpc("ctrlkit_share", args=(parcel,))):
        raise CtrlkitError(
            f"A worker of vLLM can't open the dials ({problem}). "
            "Install the same ctrlkit and plugins on every machine."
        )
    return engine.VllmEngine(llm, parcels.Parcels(shared), batch_size)


def _check(options: Mapping[str, Any]) -> None:
    known = {*signature(vllm.LLM).parameters, *signature(vllm.EngineArgs).parameters}
    for name, value in options.items():
        if name not in known:
            raise CtrlkitError(f"vLLM has no option '{name}'. Use an argument of vllm.LLM.")
        if name in _NEEDED and value != _NEEDED[name]:
            raise CtrlkitError(f"ctrlkit's search needs vLLM's {name} to be {_NEEDED[name]}. Leave it out.")
        if name.startswith("spec") and value:
            raise CtrlkitError(NO_DRAFTS)
