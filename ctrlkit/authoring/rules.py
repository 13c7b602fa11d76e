"""The contract, one rule a function. A rule raises CtrlkitError if it is broken, and may return a remark."""

import inspect
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.authoring.report import Status
from ctrlkit.authoring.samples import EMPTY, LONG, ORDINARY, OTHER_PROMPT, PROMPT, UNICODE, word_prefixes
from ctrlkit.core.dial import range_text
from ctrlkit.errors import CtrlkitError, first_line

Remark = tuple[Status, str] | None
Rule = Callable[[Gauge], Remark]
Values = Sequence[float | None]

NOISE = 1e-4
"""The share of the range by which two values may differ: padding a batch changes a network's last digits."""
QUICK_MS, SLOW_MS, UNUSABLE_MS = 1, 10, 100


def values(gauge: Gauge, texts: Iterable[str] = ORDINARY, prompt: str = PROMPT) -> Values:
    return [gauge.measure(text, prompt) for text in texts]


def _agree(
    gauge: Gauge, texts: Sequence[str], expected: Values, found: Values, how: str, remedy: str
) -> None:
    lower, upper = gauge.bounds
    for text, first, second in zip(texts, expected, found, strict=True):
        if first == second:
            continue
        if first is None or second is None or abs(first - second) > NOISE * (upper - lower):
            shown = text if len(text) <= 40 else f"...{text[-37:]}"
            raise CtrlkitError(f"`measure` gave {first} for {shown!r}, but {second} {how}. {remedy}")


def finite_values(gauge: Gauge) -> Remark:
    found = [value for value in values(gauge, (*ORDINARY, LONG)) if value is not None]
    if not found:
        raise CtrlkitError("`measure` gave None for every sample, even of 200 words. Return a number.")
    lower, upper = gauge.bounds
    span = f"The samples measure {range_text(min(found), max(found))}."
    if not any(lower <= value <= upper for value in found):
        return "advice", f"{span} None is within the bounds, and training drops such rows."
    if min(found) == max(found):
        return "advice", f"{span} Training needs answers whose values differ."
    return "ok", span


def empty_text(gauge: Gauge) -> None:
    values(gauge, EMPTY)


def unicode_text(gauge: Gauge) -> None:
    values(gauge, UNICODE)


def determinism(gauge: Gauge) -> None:
    first, second = values(gauge), values(gauge, reversed(ORDINARY))[::-1]
    _agree(gauge, ORDINARY, first, second, "the next time", "Seed any randomness, and keep no state.")


_MEASURE_AFRESH = """
import json, sys
from ctrlkit.authoring.rules import values
from ctrlkit.attributes.registry import get_gauges
name, settings = sys.argv[1], json.loads(sys.argv[2])
print("\\n" + json.dumps(values(get_gauges([name], {name: settings})[0])))
"""


def new_process(gauge: Gauge) -> None:
    """A checkpoint refuses an attribute whose values depend on `hash()` or on a random start."""
    command = [sys.executable, "-P", "-c", _MEASURE_AFRESH, gauge.name, json.dumps(gauge.settings)]
    environment = os.environ | {"PYTHONHASHSEED": "random", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise CtrlkitError(f"Measuring failed in a new process ({cause}).")
    found = json.loads(done.stdout.splitlines()[-1])
    _agree(
        gauge, ORDINARY, values(gauge), found, "in a new process", "Seed any randomness, and avoid hash()."
    )


def clamp(gauge: Gauge) -> None:
    lower, upper = gauge.bounds
    for share in (-10, -0.1, 0, 0.25, 0.5, 0.75, 1, 1.1, 11):
        value = lower * (1 - share) + upper * share
        expected, found = min(max(value, lower), upper), gauge.clamp(value)
        # A count may round a target that lies between its bounds.
        rounded = 0 < share < 1 and upper - lower > 2 and found in (math.floor(value), math.ceil(value))
        if not (math.isclose(found, expected) or (rounded and lower <= found <= upper)):
            raise CtrlkitError(
                f"`clamp({value})` gave {found}, not {expected}. Make it follow the bounds, "
                f"{range_text(lower, upper)}, or inherit it from ctrlkit.BaseAttribute."
            )


def speed(gauge: Gauge) -> Remark:
    """Feedback measures a growing text after every token, or a slow attribute after every sentence."""
    incremental = hasattr(gauge.attribute, "measure_incremental")
    timings, state = [], None
    for prefix in word_prefixes(LONG)[:: 1 if incremental and not gauge.slow else 22]:
        start = perf_counter()
        _, state = gauge.measure_prefix(prefix, PROMPT, state)
        timings.append(1000 * (perf_counter() - start))
    typical = statistics.median(timings)
    cost = f"{typical:.2g} ms" if typical < 10 else f"{typical:.0f} ms"
    cost += f" a {'sentence' if gauge.slow else 'token'} as a text grows to 200 words."
    if gauge.slow or typical <= QUICK_MS:
        return "ok", cost
    if typical <= SLOW_MS and not incremental:
        return "advice", f"{cost} Add `measure_incremental`, so that only new text is read."
    remedy = "Set `slow = True` or add `measure_batch`, so that it is measured once a sentence."
    return "failed" if typical > UNUSABLE_MS else "advice", f"{cost} {remedy}"


def measure_batch(gauge: Gauge) -> None:
    texts = (*ORDINARY, *EMPTY, LONG, *UNICODE, ORDINARY[0])
    prompts = [(PROMPT, OTHER_PROMPT)[index % 2] for index in range(len(texts))]
    expected = list(map(gauge.measure, texts, prompts))
    found = gauge.measure_all(texts, prompts)
    _agree(gauge, texts, expected, found, "in a batch", "Give the same values, in the order of the texts.")


def measure_incremental(gauge: Gauge) -> None:
    def step(text: str, state: Any, how: str, remedy: str) -> Any:
        found, state = gauge.measure_prefix(text, PROMPT, state)
        _agree(gauge, [text], [_unfinished(gauge, text)], [found], how, remedy)
        return state

    for index, text in enumerate((*ORDINARY, *UNICODE)):
        state = None
        for end in range(0, len(text) + 1, 1 + index % 3):
            state = step(text[:end], state, "incrementally", "New text can start in the middle of a word.")
    # The search tries several continuations from one state.
    for text in ORDINARY:
        start = text[: len(text) // 2]
        state = step(start, None, "incrementally", "With no state, measure the whole text.")
        for ending in (text[len(start) :], " " + ORDINARY[1], ""):
            step(start + ending, state, "from a state used before", "Return a new state; never change one.")


def _unfinished(gauge: Gauge, text: str) -> float | None:
    try:
        return gauge.measure(text, PROMPT)
    except CtrlkitError:
        return None


def grows(gauge: Gauge) -> None:
    if gauge.grows not in (True, False, None):
        raise CtrlkitError(f"`grows` is {gauge.grows!r}. Set it to True or False.")
    if not gauge.grows:
        return
    measured = (_unfinished(gauge, text) for text in word_prefixes(LONG)[:: 10 if gauge.slow else 1])
    for before, after in pairwise(value for value in measured if value is not None):
        if after < before:
            raise CtrlkitError(
                f"The value fell from {range_text(before, after)} as text was added. Remove `grows`."
            )


def tolerance(gauge: Gauge) -> Remark:
    lower, upper = gauge.bounds
    widest = max(gauge.tolerance(target) or 0 for target in (lower, (lower + upper) / 2, upper))
    if widest >= (upper - lower) / 2:
        return (
            "advice",
            f"A tolerance of {widest} is half the range or more, so most answers count as hits.",
        )
    return None


def settings(gauge: Gauge) -> None:
    saved = json.loads(json.dumps(gauge.settings))
    rebuilt = gauge.rebuilt(saved)
    if rebuilt.settings != saved:
        raise CtrlkitError(
            f"`configure` was given {saved}, but then `settings` was {rebuilt.settings}. "
            "Keep each setting as it is given, in JSON's types."
        )
    _agree(
        gauge,
        ORDINARY,
        values(gauge),
        values(rebuilt),
        "after `configure`",
        "Put every option in `settings`.",
    )


def uses_prompt(gauge: Gauge) -> Remark:
    if not getattr(gauge.attribute, "uses_prompt", False):
        return "advice", "`measure` takes a prompt but is never given one. Set `uses_prompt = True`."
    if values(gauge) == values(gauge, prompt=OTHER_PROMPT):
        return "advice", "Another prompt changed no sample's value. Remove `uses_prompt` if it isn't needed."
    return None


def instructions(gauge: Gauge) -> None:
    try:
        silent = [each for each in gauge.instructions if each.format(value=1) == each.format(value=2)]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CtrlkitError(
            f"`instructions` can't be filled in ({first_line(error)}). "
            "Give sentences with only {value} in braces."
        ) from error
    if silent:
        raise CtrlkitError(f"The instruction {silent[0]!r} has no {{value}}. Add it.")


def rules_for(attribute: Any) -> list[Rule]:
    """The rules for every attribute, then those for the optional members that this one has."""
    declared: dict[Rule, bool] = {
        measure_batch: hasattr(attribute, "measure_batch"),
        measure_incremental: hasattr(attribute, "measure_incremental"),
        grows: hasattr(attribute, "grows"),
        tolerance: hasattr(attribute, "tolerance"),
        settings: bool(getattr(attribute, "settings", None)),
        uses_prompt: getattr(attribute, "uses_prompt", False) or _takes_prompt(attribute.measure),
        instructions: hasattr(attribute, "instructions"),
    }
    required: list[Rule] = [finite_values, empty_text, unicode_text, determinism, clamp, speed]
    return required + [rule for rule, present in declared.items() if present]


def _takes_prompt(measure: Callable[..., Any]) -> bool:
    return inspect.ismethod(measure) and "prompt" in inspect.signature(measure).parameters
