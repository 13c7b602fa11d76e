"""Cases become results, with the targets given as controls or written into the prompt."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ctrlkit.attributes.gauge import is_number
from ctrlkit.controlled import ControlledModel
from ctrlkit.core.dial import Dial, Goal
from ctrlkit.core.messages import as_messages, as_prompt, user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.data.answers import answer_each, failure
from ctrlkit.errors import CtrlkitError
from ctrlkit.evaluation.cases import Case
from ctrlkit.model.conditioning import instruction, with_instructions
from ctrlkit.store.lines import Journal

logger = logging.getLogger(__name__)


def answer_cases(
    model: ControlledModel,
    cases: Sequence[Case],
    template: Request,
    wording: int | None = None,
    journal: Journal | None = None,
) -> tuple[list[Result], list[list[Goal]]]:
    """Each case's result and goals. A case that can't be answered gets an empty result that says why.

    With `wording`, from 1, the targets reach the model only as that sentence of each attribute's.
    """
    requests = [
        replace(template, prompt=as_prompt(case.row.messages), controls=case.controls, seed=seed)
        for seed, case in enumerate(cases, template.seed or 0)
    ]
    goals = [_goals(model, case, template.clamp) for case in cases]
    sent = [_in_words(*pair, wording) for pair in zip(requests, goals, strict=True)] if wording else requests
    outcomes = answer_each(model, sent, journal or Journal(None))
    results = []
    for outcome, request, targets in zip(outcomes, requests, goals, strict=True):
        if isinstance(outcome, Result):
            results.append(_against_goals(model, outcome, request, targets) if wording else outcome)
        else:
            results.append(failure(model.dials, request, targets, outcome))
    if failed := [(case, result) for case, result in zip(cases, results, strict=True) if result.error]:
        first = f"Row {failed[0][0].row.number}: {failed[0][1].error}"
        if len(failed) == len(results):
            raise CtrlkitError(f"No row could be answered. {first}")
        logger.warning("%d of %d rows failed, and count as misses. %s", len(failed), len(results), first)
    return results, goals


def wordings(dial: Dial) -> int:
    return len(dial.gauge.instructions) if dial.gauge else 1


def _in_words(request: Request, goals: Sequence[Goal], wording: int) -> Request:
    sentences = []
    for goal in goals:
        # A sentence has no trained range, so a value is never moved into one.
        value = goal.lower if goal.lower == goal.upper else goal.middle
        sentences.append(instruction(goal.dial, value, (wording - 1) % wordings(goal.dial)))
    return replace(request, prompt=with_instructions(as_messages(request.prompt), sentences), controls={})


def _against_goals(model: ControlledModel, result: Result, request: Request, goals: Sequence[Goal]) -> Result:
    """Measured again, since an attribute that sees the prompt mustn't see the added sentence."""
    prompt = user_text(as_messages(request.prompt))
    achieved = {n: d.gauge.measure(result.text, prompt) if d.gauge else None for n, d in model.dials.items()}
    # The text may encode to fewer tokens than it was generated in.
    achieved |= {n: result.achieved.get(n) for n, d in model.dials.items() if d.gauge and d.gauge.uses_tokens}
    missed = [g.dial.name for g in goals if g.dial.gauge and not g.met(achieved[g.dial.name])]
    controls = {goal.dial.name: goal.asked for goal in goals}
    return replace(result, prompt=request.prompt, controls=controls, achieved=achieved, missed=missed)


def _goals(model: ControlledModel, case: Case, clamp: bool) -> list[Goal]:
    try:
        return model.manifest.goals(case.controls, clamp)
    except CtrlkitError as error:
        if not all(name in model.dials and is_number(target) for name, target in case.controls.items()):
            raise CtrlkitError(f"Row {case.row.number}: {error}") from error
        return [Goal(model.dials[name], target, target) for name, target in case.controls.items()]
