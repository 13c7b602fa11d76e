"""Sends the host's data to a device without waiting for it, and counts the waits."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def send(values: Any, device: torch.device) -> Tensor:
    """From a list, an array or a tensor. A plain copy to CUDA would first wait for all of the card's work."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def syncs(work: Callable[[], object]) -> int:
    """Does the work, and counts the times that it waits for a CUDA device."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    return sum("called a synchronizing" in str(each.message) for each in caught)
