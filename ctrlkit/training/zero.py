"""Training under DeepSpeed's ZeRO, which shards the optimiser, the gradients and (at stage 3) the weights.

Each process loads the whole model before it is sharded, so a run starts exactly as one process's does.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from safetensors import safe_open
from transformers.integrations.deepspeed import deepspeed_load_checkpoint, unset_hf_deepspeed_config
from transformers.trainer import SCHEDULER_NAME

from ctrlkit.errors import CtrlkitError
from ctrlkit.libraries import Library
from ctrlkit.store.manifest import CONTROLS
from ctrlkit.training import processes
from ctrlkit.training.examples import Examples
from ctrlkit.training.learner import Learner
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.trainer import ControlTrainer

deepspeed = Library("deepspeed")


def check(device: torch.device) -> None:
    if not find_spec("deepspeed"):
        raise CtrlkitError(
            "zero_stage needs DeepSpeed. Install ctrlkit's `deepspeed` extra, or pass --zero-stage 0."
        )
    if device.type == "cpu" and torch.accelerator.is_available():
        raise CtrlkitError("DeepSpeed can't be kept off this machine's GPU. Pass --zero-stage 0.")


@contextmanager
def enabled(device: torch.device) -> Iterator[None]:
    """accelerate and transformers hold this for the whole process, and would shard the next model loaded."""
    if device.type == "cpu":
        # This spares compiling a shared-memory extension, which training doesn't need.
        deepspeed.ops.__compatible_ops__ = {}
    # Trainer does its own accumulating, so accelerate's count always differs from DeepSpeed's.
    logging.getLogger("accelerate.accelerator").addFilter(lambda r: "steps mismatch" not in r.getMessage())
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    try:
        AcceleratorState._reset_state(reset_partial_state=True)
        PartialState(backend=str(torch.distributed.get_backend()))
        yield
    finally:
        del os.environ["ACCELERATE_USE_DEEPSPEED"]
        AcceleratorState._reset_state(reset_partial_state=True)
        unset_hf_deepspeed_config()


def check_saved(folder: Path) -> None:
    """A sharded tensor looks empty, and would be saved so without complaint."""
    for path in set(folder.glob("*.safetensors")) - {folder / CONTROLS}:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if not math.prod(file.get_slice(name).get_shape()):
                    raise CtrlkitError(f"DeepSpeed left {name} empty. Train with --zero-stage 2 or 0.")


class ZeroTrainer(ControlTrainer):
    def __init__(
        self, learner: Learner, examples: Examples, settings: TrainingSettings, *others: Any
    ) -> None:
        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        copied = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config = {
            "zero_optimization": {"stage": settings.zero_stage, **dict.fromkeys(sizes, "auto")},
            "bf16": {"enabled": "auto"},
            "gradient_clipping": "auto",
            **dict.fromkeys(copied, "auto"),
        }
        state = {"use_configured_state": True}
        super().__init__(learner, examples, settings, *others, deepspeed=config, accelerator_config=state)

    def train(self, **options: Any) -> Any:
        """Leaves the first process holding every trained weight, whole and in fp32, on its CPU."""
        outcome = super().train(**options)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        whole = []
        # One at a time, so that no GPU needs room for a second copy of the model.
        for parameter in trained:
            gathered = deepspeed.utils.safe_get_full_fp32_param(parameter)
            if not processes.rank():
                whole.append(gathered.to("cpu", copy=True))
        self.deepspeed.destroy()
        if not processes.rank():
            for parameter, gathered in zip(trained, whole, strict=True):
                parameter.grad, parameter.data = None, gathered
            self.model.cpu()
        return outcome

    def _prepare_input(self, data: Any) -> Any:
        # Trainer would round the signal to bfloat16, which can't tell neighbouring targets apart.
        return data.to(self.args.device) if torch.is_tensor(data) else super()._prepare_input(data)

    def save_model(self, *_: Any, **__: Any) -> None:
        """DeepSpeed's own checkpoint holds the weights."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.deepspeed.save_checkpoint(output_dir, exclude_frozen_parameters=True)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if resume_from_checkpoint:
            # Not strict, since an adapter's checkpoint leaves out the base model.
            deepspeed_load_checkpoint(self.deepspeed, resume_from_checkpoint, load_module_strict=False)
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        return prepared
