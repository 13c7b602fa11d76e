"""From a checkpoint to the local engine, on the fastest path that its model allows."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ctrlkit.engines.local.kernels import pack_linears
from ctrlkit.engines.local.lean import LeanNetwork
from ctrlkit.engines.local.long_rope import LongRopeRunner, long_rope_limit
from ctrlkit.engines.local.loop import LocalEngine
from ctrlkit.engines.local.miniature import suits_lean
from ctrlkit.engines.local.runners import BatchRunner, PlainRunner
from ctrlkit.model import attention, loading, weights
from ctrlkit.model.conditioning import Conditioner
from ctrlkit.model.device_map import input_device
from ctrlkit.model.network import Network
from ctrlkit.store.manifest import Manifest


def open_local_engine(
    manifest: Manifest,
    folder: Path | None,
    conditioner: Conditioner,
    device: loading.Placement,
    dtype: torch.dtype,
    batch_size: int,
    fast: bool,
) -> LocalEngine:
    on_cpu = device is None or device == torch.device("cpu")
    if folder:
        lm = weights.load_tuned_lm(folder, manifest, dtype, device)
    elif (
        fast
        and on_cpu
        and dtype == torch.float32
        and suits_lean(loading.load_config(manifest.base_model, manifest.base_revision))
    ):
        lean = LeanNetwork(loading.load_base_unwidened(manifest, dtype), None, dtype)
        return LocalEngine(BatchRunner(lean), conditioner, batch_size, lambda: lean.embeddings)
    else:
        lm = loading.load_base(manifest, dtype, device)
    controls = weights.load_controls(folder, manifest).to(input_device(lm)) if folder else None
    if fast and on_cpu and suits_lean(lm.config):
        lean = LeanNetwork(lm, controls, lm.dtype)
        return LocalEngine(BatchRunner(lean), conditioner, batch_size, lambda: lean.embeddings)
    batched = fast and attention.supports_layouts(lm)
    if batched:
        lm.set_attn_implementation(attention.NAME)
        pack_linears(lm)
    network = Network(lm, controls).eval().requires_grad_(False)
    new_runner = partial(BatchRunner if batched else PlainRunner, network)
    limit = long_rope_limit(lm)
    runner = LongRopeRunner(new_runner, limit) if limit else new_runner()
    return LocalEngine(runner, conditioner, batch_size, partial(_embeddings, lm.get_input_embeddings()))


@torch.no_grad()
def _embeddings(layer: Any) -> torch.Tensor:
    """Through the layer, since an offloaded one has no weights until it is called."""
    ids = torch.arange(layer.num_embeddings, device="cpu" if layer.weight.is_meta else layer.weight.device)
    return torch.cat([layer(part).cpu() for part in ids.split(4096)])
