"""From a checkpoint to the local engine, on the fastest path that its model allows."""

from pathlib import Path

import torch

from ctrlkit.engines.local.kernels import pack_linears
from ctrlkit.engines.local.loop import LocalEngine
from ctrlkit.engines.local.runners import BatchRunner, PlainRunner
from ctrlkit.model import attention, loading, weights
from ctrlkit.model.conditioning import Conditioner
from ctrlkit.model.network import Network
from ctrlkit.store.manifest import Manifest


def open_local_engine(
    manifest: Manifest,
    folder: Path | None,
    conditioner: Conditioner,
    device: torch.device,
    dtype: torch.dtype,
    batch_size: int,
    fast: bool,
) -> LocalEngine:
    controls = None
    if folder:
        controls = weights.load_controls(folder, manifest).to(device)
        lm = weights.load_tuned_lm(folder, manifest, dtype)
    else:
        lm = loading.load_base(manifest, dtype)
    lm.to(device)
    batched = fast and attention.supports_layouts(lm)
    if batched:
        lm.set_attn_implementation(attention.NAME)
        pack_linears(lm)
    network = Network(lm, controls).eval().requires_grad_(False)
    return LocalEngine(BatchRunner(network) if batched else PlainRunner(network), conditioner, batch_size)
