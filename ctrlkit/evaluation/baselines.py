"""The paper's prompt baselines: the base model, asked in each of an attribute's wordings."""

import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ctrlkit.attributes.gauge import check_new_bounds
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.controlled import ControlledModel
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial
from ctrlkit.data.corpus import build_corpus
from ctrlkit.data.reading import Source
from ctrlkit.data.starter_set import starter_rows
from ctrlkit.errors import CtrlkitError, check_count
from ctrlkit.evaluation.answering import wordings
from ctrlkit.evaluation.metrics import goal_of
from ctrlkit.evaluation.report import Report
from ctrlkit.evaluation.run import Evaluated, opened, run_evaluations
from ctrlkit.evaluation.scoring import summarise
from ctrlkit.model import loading
from ctrlkit.store.manifest import UNTUNED

_STARTER_STRIDE = 6
Pick = Callable[[Sequence[Any]], Any]


def base_with_dials(
    name: str,
    attributes: Sequence[str | Attribute],
    *,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    attribute_settings: Mapping[str, Mapping[str, Any]] | None = None,
    **model_options: Any,
) -> ControlledModel:
    """A base model with a dial over each attribute's whole bounds, and no training."""
    gauges, bounds = get_gauges(attributes, attribute_settings), bounds or {}
    check_new_bounds(bounds, [gauge.name for gauge in gauges])
    base = loading.base_manifest(name)
    tokenizer = loading.load_tokenizer(base.base_model, base.base_revision)
    encoder = ChatEncoder(tokenizer, base.template_variables, base.eos_ids)
    rows, dials, longest = starter_rows()[::_STARTER_STRIDE], [], 0
    for gauge in gauges:
        # Whether it is a count decides its tolerance, so that is found the way training finds it.
        try:
            corpus = build_corpus(rows, [gauge], (), {}, encoder, sys.maxsize)
        except CtrlkitError as error:
            raise CtrlkitError(
                f"The starter set's answers don't show whether {gauge.name} is a count ({error}) "
                "Give a checkpoint that has this dial in place of the model and --attribute."
            ) from error
        lower, upper = bounds.get(gauge.name, gauge.bounds)
        dials.append(replace(corpus.dials[0], bounds=(lower, upper), trained=(lower, upper)))
        longest = max(longest, corpus.longest_answer)
    return ControlledModel(replace(base, dials=tuple(dials), longest_answer=longest), **model_options)


def evaluate_baselines(
    model: Evaluated, data: Source | None = None, *, wording: int | None = None, **options: Any
) -> dict[str, Report]:
    """`prompt-1`, `prompt-2` and so on, then `random` and `best`, each in its own folder under `output`.

    `model` is a checkpoint, whose base model answers, or comes from `base_with_dials`. `wording` runs that
    prompt alone. `options` are those of `evaluate`.
    """
    model = opened(model)
    if not any(dial.gauge for dial in model.dials.values()):
        raise CtrlkitError("No dial here can be measured, so a baseline can't be scored. Use an attribute.")
    count = max(map(wordings, model.dials.values()))
    check_count("run prompt {} of these attributes", wording, 1, count)
    numbers = {f"prompt-{number}": number for number in ([wording] if wording else range(1, count + 1))}
    picks: dict[str, Pick] = {
        "random": random.Random(f"baseline/{options.get('seed', 0)}").choice,
        "best": partial(min, key=partial(_distance, model.dials)),
    }
    derived = {name: partial(_picked, name, picks[name], model.dials) for name in picks if len(numbers) > 1}
    base = model if model.manifest.method == UNTUNED else model.untuned()
    options.setdefault("interference_prompts", 0)
    return run_evaluations(base, data, numbers, derived, **options)


def _picked(name: str, pick: Pick, dials: Mapping[str, Dial], asked: list[Report]) -> Report:
    shared = {key: value for key, value in asked[0].summary.items() if key != "interference"}
    shared["seconds"] = round(sum(report.summary["seconds"] for report in asked), 1)
    samples = [pick(each) for each in zip(*(report.samples for report in asked), strict=True)]
    return Report(shared | summarise(samples, dials, shared["ruler_set"]) | {"baseline": name}, samples)


def _distance(dials: Mapping[str, Dial], sample: Mapping[str, Any]) -> tuple[int, float]:
    """The targets missed, then the summed errors as shares of the bounds."""
    total = 0.0
    for name, asked in sample["controls"].items():
        dial, value = dials[name], sample["achieved"][name]
        if dial.gauge:
            total += math.inf if value is None else abs(goal_of(dial, asked).error(value)) / dial.span
    return len(sample["missed"]), total
