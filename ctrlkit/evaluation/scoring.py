"""Answers become per-sample records and a summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctrlkit.core.dial import Dial, Goal
from ctrlkit.core.request import Result
from ctrlkit.evaluation.metrics import Estimate, control_metrics, goal_of, is_looping, mean, ratio
from ctrlkit.evaluation.reference import Reference
from ctrlkit.evaluation.ruler import ruler_metrics

LONGEST_PHRASE = 10
"""In words. An answer that is rightly this short is often a bare phrase, so its ending isn't scored."""


def ending_verdicts(texts: Sequence[str], on_target: Sequence[bool], reference: Reference) -> list[str]:
    verdicts = reference.endings(texts)
    return [
        "short" if met and len(text.split()) <= LONGEST_PHRASE else verdict
        for text, met, verdict in zip(texts, on_target, verdicts, strict=True)
    ]


def ending_metrics(verdicts: Sequence[str]) -> dict[str, Estimate]:
    return {
        "complete_endings": mean(each == "complete" for each in verdicts if each not in ("short", "list")),
        "list_endings": mean(each == "list" for each in verdicts if each != "short"),
    }


def score(
    results: Sequence[Result],
    goals: Sequence[Sequence[Goal]],
    reference: Reference | None,
    ruler_set: str | None = None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The summary's figures, and a record for each sample. `goals` holds each result's targets."""
    samples = [result.to_dict() | {"looping": is_looping(result.text)} for result in results]
    if reference is not None:
        verdicts = ending_verdicts([r.text for r in results], [not r.missed for r in results], reference)
        for sample, verdict in zip(samples, verdicts, strict=True):
            sample["ending"] = verdict
    pairs = zip(samples, goals, strict=True)
    asked = [sample | {"controls": {g.dial.name: g.asked for g in targets}} for sample, targets in pairs]
    dials = {goal.dial.name: goal.dial for targets in goals for goal in targets}
    return summarise(asked, dials, ruler_set), samples


def summarise(
    samples: Sequence[Mapping[str, Any]], dials: Mapping[str, Dial], ruler_set: str | None
) -> dict[str, Any]:
    endings = [sample["ending"] for sample in samples if "ending" in sample]
    text = (ending_metrics(endings) if endings else {}) | {
        "looping": mean(sample["looping"] for sample in samples),
        "cut_short": mean(sample["finish_reason"] == "length" for sample in samples),
        "tokens_sampled_per_kept": ratio([(s["tokens_generated"], s["tokens_kept"]) for s in samples]),
    }
    attributes = {}
    for name in dict.fromkeys(name for sample in samples for name in sample["controls"] if dials[name].gauge):
        asked = [(s["controls"][name], s["achieved"][name]) for s in samples if name in s["controls"]]
        attributes[name] = control_metrics([(goal_of(dials[name], target), value) for target, value in asked])
    if ruler_set and ruler_set in attributes:
        attributes[ruler_set] |= ruler_metrics(samples, dials[ruler_set])
    failed = sum("error" in sample for sample in samples)
    return {"samples": len(samples), "failed": failed, "attributes": attributes, "text": text}
