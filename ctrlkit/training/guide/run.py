"""One run of `--method guide`, from prompts to a saved checkpoint. The model only runs forward."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.dial import Dial, range_text
from ctrlkit.core.messages import as_messages, user_text
from ctrlkit.core.terminal import progress
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.starter_set import held_out_rows
from ctrlkit.engines.local.loop import LocalEngine
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.allocator import reuse_memory
from ctrlkit.model.guide import Guide
from ctrlkit.store.card import model_card
from ctrlkit.store.manifest import GUIDE, Manifest, describe, guide_file, write_manifest
from ctrlkit.store.output import digest
from ctrlkit.training import processes
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.guide import calibrating, frozen
from ctrlkit.training.guide.dials import guide_dial
from ctrlkit.training.guide.fitting import Inputs, fit_forecast
from ctrlkit.training.guide.labels import Answer, CountLabels, LevelLabels
from ctrlkit.training.guide.lessons import ANSWER_TOKENS, choose_probes, plan_lessons, usable_rows
from ctrlkit.training.guide.recording import Lesson, Recorder, Recording
from ctrlkit.training.plan import TrainingPlan

logger = logging.getLogger(__name__)

_SHARD = 32
"""Answers that are saved together, and that one process takes."""
_HELD_OUT = 0.08
_FEWEST_UNITS = 5
_RECORDED = ("model", "method", "attribute_settings", "bounds", "answers", "max_rows", "max_length", "seed")


def train_guides(plan: TrainingPlan) -> None:
    settings, folder = plan.settings, plan.folder
    model, base = frozen.open_model(settings)
    encoder, max_length = model.conditioner.encoder, min(settings.max_length, base.context_length)
    dials = tuple(guide_dial(gauge, plan.rows, settings.bounds, encoder) for gauge in plan.gauges)
    rows = usable_rows(plan.rows, encoder, settings.answers, max_length, settings.seed)
    chosen = {name: getattr(settings, name) for name in _RECORDED}
    identity = chosen | {
        "data": digest([row.messages, answer_text(row)] for row in rows),
        "dials": [dial.name for dial in dials],
        "attributes": [describe(dial) for dial in dials],
        "model revision": base.tuned_digest or base.base_revision or base.base_fingerprint,
    }
    with ExitStack() as stack:
        if processes.on_first(lambda: stack.enter_context(folder.claimed(identity))):
            logger.info("The run in %s has already finished.", folder.path)
            return
        folder.confirm(identity)
        where = f"on {model.device} in {str(model.dtype).removeprefix('torch.')}"
        logger.info(f"Training guides for {settings.model}, {where}, from {len(rows):,} prompts.")
        if settings.data is not None:
            logger.info(
                "The model's weights stay untouched. To teach it your answers, use --method feedback."
            )
        if model.device.type == "cpu":
            reuse_memory()
        assert isinstance(model.engine, LocalEngine)
        table = model.engine.embeddings()
        lessons, probes = plan_lessons(rows, model, settings), choose_probes(encoder, len(table))
        _record(Recorder(model, probes), lessons, folder)

        def finish() -> None:
            prompts, recordings = _read(lessons, folder)
            guides = _fit(model, dials, prompts, recordings, probes, table, settings.seed)
            training = {
                "settings": chosen,
                "data": plan.data_name,
                "data_digest": identity["data"],
                "rows": len(rows),
                "tokens": sum(len(each["tokens"]) for each in recordings),
                "dtype": str(model.dtype).removeprefix("torch."),
                "batch_size": model.batch_size,
                "calibration": {name: asdict(guide.calibration) for name, guide in guides.items()},
            }
            fits = frozen.fingerprint(base, encoder)
            _publish(folder, replace(base, method=GUIDE, dials=dials, training=training, fits=fits), guides)

        processes.on_first(finish)


def _shard(folder: RunFolder, start: int) -> Path:
    return folder.work / f"answers-{start}.safetensors"


def _record(recorder: Recorder, lessons: Sequence[Lesson], folder: RunFolder) -> None:
    """Each process takes its share of the shards that are still missing."""
    starts = range(0, len(lessons), _SHARD)
    missing = processes.on_first(lambda: [start for start in starts if not _shard(folder, start).exists()])
    own = {start: lessons[start : start + _SHARD] for start in missing[processes.rank() :: processes.count()]}
    queue = [lesson for each in own.values() for lesson in each]
    done = 0 if processes.launched() else len(lessons) - len(queue)
    recordings = recorder.record(queue)
    with progress(None, "Running the model", done + len(queue), "answer", initial=done) as bar:
        for start, each in own.items():
            tensors: Recording = {}
            for index in range(start, start + len(each)):
                tensors |= {f"{index}.{name}": tensor for name, tensor in next(recordings).items()}
                bar.update()
            with folder.writing(_shard(folder, start)) as aside:
                save_file(tensors, aside)
    next(recordings, None)


def _read(lessons: Sequence[Lesson], folder: RunFolder) -> tuple[list[str], list[Recording]]:
    found: dict[int, Recording] = {}
    for start in range(0, len(lessons), _SHARD):
        for key, tensor in load_file(_shard(folder, start)).items():
            index, name = key.split(".")
            found.setdefault(int(index), {})[name] = tensor
    if len(found) < 2:
        raise CtrlkitError(
            "The model's answers are all but empty. Use a chat model, or give it other --data."
        )
    order = sorted(found)
    return [user_text(as_messages(lessons[i].request.prompt)) for i in order], [found[i] for i in order]


def _fit(
    model: ControlledModel,
    dials: Sequence[Dial],
    prompts: Sequence[str],
    recordings: Sequence[Recording],
    probes: torch.Tensor,
    table: torch.Tensor,
    seed: int,
) -> dict[str, Guide]:
    encoder = model.conditioner.encoder
    answers = [Answer.of(*pair, encoder) for pair in zip(prompts, recordings, strict=True)]
    split = len(answers) - max(1, round(_HELD_OUT * len(answers)))
    columns = (
        torch.cat([each[name] for each in recordings[:split]]) for name in ("states", "tokens", "regrets")
    )
    inputs, held_out = Inputs(probes, *columns, table=table), (recordings[split:], answers[split:])
    shared, guides, ends = calibrating.thresholds(recordings, answers), {}, []
    for dial in progress(dials, "Fitting", len(dials), "dial"):
        labels: Any = (CountLabels if dial.direction else LevelLabels)(dial, answers[:split], encoder)
        guide = Guide(
            fit_forecast(inputs, labels, seed), replace(shared, unit=labels.unit, typical=labels.typical)
        )
        found = calibrating.strength(dial, guide, model.vocabulary, *held_out)
        guides[dial.name] = replace(guide, calibration=replace(guide.calibration, strength=found))
        ends.append((dial, *_low_and_high(dial, labels.typical, labels.unit)))
    trials = [row.messages for row in held_out_rows()[-calibrating.TRIALS :]]
    # A fine-tuned model already has its own way of being told.
    verdicts = (
        [calibrating.Heeding()] * len(dials) if model.folder else calibrating.heeded(model, trials, ends)
    )
    for dial, heeding in zip(dials, verdicts, strict=True):
        heard = replace(guides[dial.name].calibration, **heeding._asdict())
        heard = replace(heard, most_stated=calibrating.most_stated(model, trials, dial, heard))
        guides[dial.name] = replace(guides[dial.name], calibration=heard)
        told = " The model heeds it in words too." * heeding.stated
        logger.info("  %s can be set from %s.%s", dial.name, range_text(*dial.limits), told)
    return guides


def _low_and_high(dial: Dial, typical: float, unit: float) -> tuple[float, float]:
    """Two values that a short answer can show."""
    values = [typical - unit, typical + unit]
    if dial.direction:
        least = dial.trained[dial.direction < 0]
        # What the model seldom adds by itself, such as a list's item, takes few tokens once asked for.
        room = max(ANSWER_TOKENS / typical, _FEWEST_UNITS) * unit
        values = [least + dial.direction * share * room for share in (0.15, 0.8)]
    low, high = (dial.snap(float(f"{each:.2g}")) for each in np.clip(values, *dial.trained))
    return low, high


def _publish(folder: RunFolder, manifest: Manifest, guides: dict[str, Guide]) -> None:
    assert manifest.fits is not None
    with folder.publishing() as ready:
        for name, guide in guides.items():
            guide.save(ready / guide_file(name), manifest.fits)
        (ready / "README.md").write_text(model_card(manifest), encoding="utf-8")
        write_manifest(manifest, ready)
