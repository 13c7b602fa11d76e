"""Many requests answered in order, with each answer saved as it comes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ctrlkit.core.dial import Goal
from ctrlkit.core.request import Request, Result
from ctrlkit.core.terminal import progress
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.lines import Journal

if TYPE_CHECKING:
    from ctrlkit.controlled import ControlledModel


def answer_each(
    model: ControlledModel, requests: Sequence[Request], journal: Journal
) -> Iterator[Result | CtrlkitError]:
    """As `generate_each`, but the model is asked only for what the journal lacks."""
    done = len(journal.records)
    for record in journal.records:
        yield CtrlkitError(record) if isinstance(record, str) else Result(**record)
    if done < len(requests):
        outcomes = model.generate_each(requests[done:])
        for outcome in progress(outcomes, "Answering", len(requests), "answer", initial=done):
            journal.add(outcome.to_dict() if isinstance(outcome, Result) else str(outcome))
            yield outcome


def failure(dials: Iterable[str], request: Request, goals: Sequence[Goal], error: CtrlkitError) -> Result:
    return Result(
        prompt=request.prompt,
        controls={goal.dial.name: goal.asked for goal in goals},
        text="",
        achieved=dict.fromkeys(dials),
        missed=[goal.dial.name for goal in goals],
        decoding=request.decoding,
        finish_reason="error",
        tokens_generated=0,
        tokens_kept=0,
        prompt_tokens=0,
        error=str(error),
    )
