"""A model that is spread over several GPUs, the CPU and the disk."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from ctrlkit.errors import CtrlkitError, explaining

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

DeviceMap = str | Mapping[str, int | str]
"""As in transformers: a strategy such as `auto`, or a device for each module, which may be given as JSON."""


def read_device_map(device_map: DeviceMap | None) -> DeviceMap | None:
    """Checked, and parsed if it is JSON."""
    if device_map is None or device_map in _STRATEGIES:
        return device_map
    remedy = f"Give {', '.join(_STRATEGIES)}, or JSON with a GPU's number, cpu or disk for each module."
    with explaining(f"Can't read the device map {device_map!r}", remedy):
        places = dict(json.loads(device_map) if isinstance(device_map, str) else device_map)
    gpus = range(torch.accelerator.device_count())
    for place in places.values():
        if place not in ("cpu", "disk", *gpus, *(f"cuda:{index}" for index in gpus)):
            raise CtrlkitError(f"The device map names {place!r}, which this machine doesn't have. {remedy}")
    return places


def is_spread(lm: Any) -> bool:
    """Whether accelerate moves the model's weights or activations between devices as it runs."""
    places = set(getattr(lm, "hf_device_map", {}).values())
    return len(places) > 1 or "disk" in places


def input_device(lm: Any) -> torch.device:
    """Where the model's inputs go, and its logits arrive. `lm.device` is `meta` if it starts offloaded."""
    return torch.device("cpu") if lm.device.type == "meta" else lm.device
