"""One fine-tuning run, from rows to a saved checkpoint."""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import set_seed
from transformers.integrations import get_available_reporting_integrations

from ctrlkit.core.chat import ChatEncoder
from ctrlkit.data.balancing import balancing_weights, draw_rows
from ctrlkit.data.corpus import Corpus, build_corpus
from ctrlkit.errors import CtrlkitError
from ctrlkit.model import loading
from ctrlkit.model.allocator import reuse_memory
from ctrlkit.model.conditioning import Conditioner
from ctrlkit.store.card import model_card
from ctrlkit.store.manifest import Manifest, describe, write_manifest
from ctrlkit.store.output import digest
from ctrlkit.training import processes, zero
from ctrlkit.training.examples import Examples
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.learner import Learner, check_trainable
from ctrlkit.training.plan import TrainingPlan
from ctrlkit.training.settings import TrainingSettings
from ctrlkit.training.trainer import ControlTrainer

logger = logging.getLogger(__name__)

ENOUGH_EXAMPLES = 1600
EXAMPLES_A_DIAL = 320
MOST_DEFAULT_EPOCHS = 4
STARTER_STYLE = 0.25
# These may differ between a run and its resumption. The data and attributes are compared by content.
_INCIDENTAL = {
    *("attributes", "data", "output", "resume", "overwrite", "device", "dtype", "gradient_checkpointing"),
    *("save_steps", "report_to", "eval_prompts", "reference", "flash_attention", "device_map", "zero_stage"),
    "answers",
}


def fit(plan: TrainingPlan) -> None:
    settings, gauges, rows, folder = plan.settings, plan.gauges, plan.rows, plan.folder
    device = loading.choose_device(settings.device)
    dtype = loading.choose_dtype(settings.dtype, device, backward=True)
    if dtype == torch.float16:
        raise CtrlkitError("Training in float16 overflows. Use bfloat16 or float32.")
    for name in set(settings.report_to) - set(get_available_reporting_integrations()):
        raise CtrlkitError(
            f"The logger '{name}' isn't installed, or isn't one of Trainer's. Try tensorboard or wandb."
        )
    if settings.zero_stage and not processes.launched():
        logger.info("One process has nothing to shard, so zero_stage is ignored. Use torchrun for that.")
        settings = replace(settings, zero_stage=0)
    if settings.zero_stage:
        zero.check(device)
    base = loading.base_manifest(settings.model)
    source = base.base_model, base.base_revision
    check_trainable(loading.load_config(*source), settings)
    tokenizer = loading.load_tokenizer(*source)
    data_style = settings.data_style
    if data_style is None:
        # People give their own data for its style too. Nobody wants the starter set's over a chat model's.
        data_style = STARTER_STYLE if settings.data is None and tokenizer.chat_template else 1.0
    max_length = min(settings.max_length, base.context_length)
    encoder = ChatEncoder(tokenizer, base.template_variables, base.eos_ids)
    corpus = build_corpus(rows, gauges, settings.label_columns, settings.bounds, encoder, max_length)
    logger.info(corpus.summary())

    with ExitStack() as stack:
        chosen = {name: value for name, value in vars(settings).items() if name not in _INCIDENTAL}
        launch = {"processes": processes.count(), "zero_stage": settings.zero_stage}
        spread = launch if processes.launched() else {}
        identity = chosen | {
            "data": digest(
                [row.messages, row.answer, [row.values[name] for name in settings.label_columns]]
                for row in corpus.rows
            ),
            "dials": [dial.name for dial in corpus.dials],
            "attributes": [describe(dial) for dial in corpus.dials],
            "model revision": base.base_revision or base.base_fingerprint,
            "_template_variables": base.template_variables,
            "launch (processes or zero_stage)": spread or None,
        }
        if processes.on_first(lambda: stack.enter_context(folder.claimed(identity))):
            logger.info("The run in %s has already finished.", folder.path)
            return
        variables = folder.confirm(identity)["_template_variables"]
        encoder = ChatEncoder(tokenizer, variables, base.eos_ids)
        examples, steps = plan_examples(corpus, Conditioner(settings.method, corpus.dials, encoder), settings)

        if device.type == "cpu":
            reuse_memory()
        set_seed(settings.seed)
        # Small updates vanish in bfloat16, so weights that train stay in fp32. ZeRO keeps its own copy.
        in_fp32 = settings.full and not settings.zero_stage
        lm = loading.load_lm(*source, torch.float32 if in_fp32 else dtype, device)
        learner = Learner(lm, settings, corpus, examples[0].ids)
        mixed = bool(settings.full or settings.zero_stage) and dtype == torch.bfloat16
        if settings.zero_stage:
            stack.enter_context(zero.enabled(device))
        kind = zero.ZeroTrainer if settings.zero_stage else ControlTrainer
        trainer = kind(learner, examples, settings, folder, steps, mixed)
        logger.info(f"Fine-tuning {settings.model} with {settings.method}, on {device} in {_name(dtype)}.")
        if spread:
            under = f"ZeRO-{settings.zero_stage}" if settings.zero_stage else "DDP"
            rows_a_step = len(examples) // steps
            logger.info(f"Processes: {processes.count()}, under {under}. Rows a step: {rows_a_step}.")
        latest = processes.on_first(folder.latest_checkpoint)
        trainer.train(resume_from_checkpoint=str(latest) if latest else None)

        manifest = replace(
            base,
            method=settings.method,
            adapter=not settings.full,
            dials=corpus.dials,
            template_variables=variables,
            longest_answer=corpus.longest_answer,
            training={
                "settings": chosen,
                "data": plan.data_name,
                "data_digest": identity["data"],
                "rows": len(corpus.rows),
                "dropped": corpus.dropped,
                "steps": steps,
                **spread,
                "dtype": _name(dtype),
                "data_style": data_style,
                "losses": [[log["step"], log["loss"]] for log in trainer.state.log_history if "loss" in log],
            },
        )
        processes.on_first(lambda: _publish(folder, learner, tokenizer, manifest))


def _publish(folder: RunFolder, learner: Learner, tokenizer: Any, manifest: Manifest) -> None:
    with folder.publishing() as ready:
        learner.save(ready, manifest.training["data_style"])
        if manifest.training.get("zero_stage"):
            zero.check_saved(ready)
        tokenizer.save_pretrained(ready)
        (ready / "README.md").write_text(model_card(manifest), encoding="utf-8")
        write_manifest(manifest, ready)


def plan_examples(
    corpus: Corpus, conditioner: Conditioner, settings: TrainingSettings
) -> tuple[Examples, int]:
    """Every example of the run, balanced over the dials' ranges, and the number of optimiser steps."""
    count = len(corpus.rows)
    epochs = settings.epochs or _default_epochs(count, len(corpus.dials), settings.data is None)
    per_step = settings.batch_size * settings.gradient_accumulation * processes.count()
    steps = settings.max_steps or math.ceil(round(epochs * count, 6) / per_step)
    positions = [[dial.position(row.values[dial.name]) for dial in corpus.dials] for row in corpus.rows]
    order = draw_rows(balancing_weights(np.array(positions)), steps * per_step, settings.seed)
    dropout = settings.control_dropout
    if dropout is None:
        # The paper never drops its one control. Feedback needs a few free rows, to judge endings with.
        dropout = 0.2 if len(corpus.dials) > 1 else 0.05 if settings.method == "feedback" else 0.0
    endings = settings.early_endings, settings.late_endings
    counting = settings.shortened_answers, settings.counting_weight > 0
    return Examples(corpus.rows, order, conditioner, dropout, *endings, settings.seed, *counting), steps


def _default_epochs(rows: int, dials: int, starter: bool) -> float:
    """A user's own rows are all worth a turn. The starter set only has to teach the dials."""
    if starter:
        return EXAMPLES_A_DIAL * (dials + 2) / rows
    return min(max(ENOUGH_EXAMPLES / rows, 1), MOST_DEFAULT_EPOCHS)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
