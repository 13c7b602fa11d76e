"""From a checkpoint to the local engine, on the fastest path that its model allows."""

from functools import partial
from pathlib import Path

import torch

from ctrlkit.engines.local.kernels import pack_linears
from ctrlkit.engines.local.long_rope import LongRopeRunner, long_rope_limit
from ctrlkit.engines.local.loop import LocalEngine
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
    if folder:
        lm = weights.load_tuned_lm(folder, manifest, dtype, device)
    else:
        lm = loading.load_base(manifest, dtype, device)
    controls = weights.load_controls(folder, manifest).to(input_device(lm)) if folder else None
    batched = fast and attention.supports_layouts(lm)
    if batched:
        lm.set_attn_implementation(attention.NAME)
        pack_linears(lm)
    network = Network(lm, controls).eval().requires_grad_(False)
    new_runner = partial(BatchRunner if batched else PlainRunner, network)
    limit = long_rope_limit(lm)
    return LocalEngine(LongRopeRunner(new_runner, limit) if limit else new_runner(), conditioner, batch_size)
