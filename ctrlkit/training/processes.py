"""The processes that a launcher such as torchrun starts. Without one, there is one process and no torch."""

import atexit
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any

from ctrlkit.errors import CtrlkitError
from ctrlkit.libraries import Library

torch, distributed = Library("torch"), Library("torch.distributed")
transformers_logging = Library("transformers.utils.logging")


_PATIENCE = timedelta(hours=1)
"""The others wait while the first process writes a whole model."""


def launched() -> bool:
    return int(os.environ.get("LOCAL_RANK", -1)) >= 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if launched() else 1


def rank() -> int:
    """Over all machines. The process of rank 0 is the first."""
    return int(os.environ.get("RANK", 0)) if launched() else 0


@contextmanager
def joined(device: Any) -> Iterator[None]:
    """Connects the processes, and keeps all but the first quiet."""
    if not launched():
        yield
        return
    _connect(device)
    # A process that fails has to exit at once. Leaving would wait for the others, which wait for it.
    atexit.unregister(leave)
    logger = logging.getLogger("ctrlkit")
    level = logger.level
    logger.setLevel(logging.ERROR if rank() else level)
    try:
        # DeepSpeed reports on stdout, which is for results, and draws a warning from torch at every layer.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "" if rank() else r"`torch\.distributed\.\w+` is deprecated")
            yield
        # gloo's threads free a collective's tensors after it returns, and abort if Python is exiting by
        # then. A barrier holds no tensor of Python's, so it is the last that they handle.
        distributed.barrier()
        atexit.register(leave)
    finally:
        logger.setLevel(level)


def on_first[T](work: Callable[[], T]) -> T:
    """Once every process is here, the first does `work`. All get its result, or its error."""
    if not launched():
        return work()
    distributed.barrier()
    outcome: list[Any] = [None, None]
    if not rank():
        try:
            outcome[0] = work()
        except (CtrlkitError, OSError) as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def leave() -> None:
    """Every process calls this, after which each can go on alone."""
    if launched() and distributed.is_initialized():
        distributed.destroy_process_group()


def _connect(device: Any) -> None:
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise CtrlkitError(
                f"accelerate is set to use {plugin}, but ctrlkit sets up its own sharding. Launch with "
                "`accelerate launch --multi_gpu` or torchrun, and give ctrlkit --zero-stage 3."
            )
    place = int(os.environ["LOCAL_RANK"])
    if device.type not in ("cpu", "cuda") or device.index is not None:
        raise CtrlkitError(
            f"Several processes can't train on '{device}'. Use --device cuda or --device cpu, and pick GPUs "
            "with CUDA_VISIBLE_DEVICES."
        )
    if device.type == "cuda":
        if place >= torch.cuda.device_count():
            raise CtrlkitError(
                f"This machine has more processes than its {torch.cuda.device_count()} GPUs. Start one a GPU."
            )
        torch.cuda.set_device(place)
    if rank():
        transformers_logging.disable_progress_bar()
    if not distributed.is_initialized():
        gpu = torch.device("cuda", place) if device.type == "cuda" else None
        distributed.init_process_group("nccl" if gpu else "gloo", timeout=_PATIENCE, device_id=gpu)
