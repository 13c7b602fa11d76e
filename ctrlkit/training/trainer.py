"""transformers' Trainer, with our loss, our optimiser groups and checkpoints that survive a kill.

Only this file and zero.py reach into Trainer and accelerate, so pyproject.toml caps their versions.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from ctrlkit.core.terminal import progress
from ctrlkit.errors import CtrlkitError
from ctrlkit.training import processes
from ctrlkit.training.batches import Collator
from ctrlkit.training.examples import Examples
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.learner import Learner
from ctrlkit.training.settings import TrainingSettings

_WEIGHTS = "trainable.safetensors"


class Arguments(TrainingArguments):
    """Trainer's own always take the first GPU."""

    _chosen: torch.device | None = None

    @property
    def device(self) -> torch.device:
        return self._chosen or super().device

    def use_gpu(self, device: torch.device) -> None:
        self._chosen = device
        # accelerate uses the current one.
        torch.cuda.set_device(device)


class ControlTrainer(Trainer):
    def __init__(
        self,
        learner: Learner,
        examples: Examples,
        settings: TrainingSettings,
        folder: RunFolder,
        steps: int,
        mixed: bool,
        **extra: Any,
    ) -> None:
        """`mixed` computes in bfloat16 over fp32 weights. `extra` holds further training arguments."""
        self.settings, self.folder = settings, folder
        device = learner.network.device
        if processes.launched():
            learner.retire_empty_controls()
        arguments = Arguments(
            output_dir=str(folder.path),
            max_steps=steps,
            per_device_train_batch_size=settings.batch_size,
            gradient_accumulation_steps=settings.gradient_accumulation,
            train_sampling_strategy="sequential",
            learning_rate=settings.learning_rate or (5e-5 if settings.full else 3e-4),
            lr_scheduler_type="cosine",
            warmup_steps=settings.warmup,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
            bf16=mixed,
            use_cpu=device.type == "cpu",
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            logging_steps=min(10, max(1, steps // 20)),
            logging_nan_inf_filter=False,
            save_steps=settings.save_steps,
            report_to=settings.report_to,
            disable_tqdm=True,
            seed=settings.seed,
            # Text never reaches the image or sound layers of a model that has them.
            ddp_find_unused_parameters=learner.config.get_text_config() is not learner.config,
            **extra,
        )
        # A precision in accelerate's own configuration would otherwise win over the run's.
        arguments.mixed_precision = "bf16" if mixed else "no"
        # One process drives one device. Trainer would otherwise wrap the model in DataParallel.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        if device.type == "cuda":
            arguments.use_gpu(device)
        super().__init__(learner, arguments, Collator(learner.attention), examples, callbacks=[Progress()])
        self.remove_callback(PrinterCallback)
        self.loss_is_scaled_for_ga = True

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        network = self.model.network
        weights = [each for each in network.lm.parameters() if each.requires_grad]
        slots = network.controls.slot_vectors
        feedback = [each for each in network.controls.parameters() if each is not slots]
        feedback += self.model.probe.parameters() if self.model.probe else []
        groups = [
            {"params": [each for each in weights if each.ndim > 1], "weight_decay": self.args.weight_decay},
            {"params": [each for each in weights if each.ndim <= 1]},
            {
                "params": [slots] if slots.requires_grad else [],
                "lr": self.settings.control_learning_rate or self.args.learning_rate,
            },
            {"params": feedback, "lr": self.settings.feedback_learning_rate},
        ]
        used = [group for group in groups if group["params"]]
        self.optimizer = torch.optim.AdamW(used, self.args.learning_rate, weight_decay=0.0, fused=True)
        return self.optimizer

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None, **_: Any
    ) -> Tensor:
        # Ranks average their gradients, and the divisor already covers every rank.
        return model(**inputs) * self.args.world_size / num_items_in_batch

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Tensor:
        """The weight of a whole optimiser step, so that its gradient doesn't depend on how it was split."""
        total = torch.tensor(sum(float(batch["weights"].sum()) for batch in batch_samples), device=device)
        return self.accelerator.reduce(total, "sum")

    def _maybe_log_save_evaluate(self, loss: Tensor, grad_norm: Any, *others: Any, **options: Any) -> None:
        """Runs after every step, before any checkpoint is saved. Processes agree, so all of them stop."""
        if not self.accelerator.reduce(loss + float(grad_norm or 0), "sum").isfinite():
            cause = f"The loss or its gradient is no longer finite, at step {self.state.global_step}."
            raise CtrlkitError(f"{cause} Lower --learning-rate and train with --overwrite.")
        super()._maybe_log_save_evaluate(loss, grad_norm, *others, **options)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.folder.scratch)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        name = f"checkpoint-{self.state.global_step}"
        processes.on_first(lambda: self.folder.stage(name))
        super()._save_checkpoint(model, trial)
        processes.on_first(lambda: self.folder.keep_checkpoint(name))

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        weights = {name: each.detach() for name, each in self.model.named_parameters() if each.requires_grad}
        save_file(weights, Path(output_dir, _WEIGHTS))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        saved = load_file(Path(resume_from_checkpoint, _WEIGHTS))
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                parameter.data.copy_(saved[name])


class Progress(TrainerCallback):
    """A bar with the loss and the time left, on stderr."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar = progress(None, "Training", state.max_steps, "step", initial=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()
