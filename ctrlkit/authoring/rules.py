"""The contract, one rule a function. A rule raises CtrlkitError if it is broken, and may return a remark."""

import inspect
import json
import math
import os
import statistics
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.core.dial import range_text
from ctrlkit.errors import CtrlkitError, explaining

Status = Literal["ok", "advice", "failed"]
Remark = tuple[Status, str] | None
Rule = Callable[[Gauge], Remark]
Values = Sequence[float | None]
Texts = Sequence[str]

_SAMPLES = tomllib.loads(Path(__file__).with_name("samples.toml").read_text("utf-8"))
PROMPT, OTHER_PROMPT = _SAMPLES["prompts"]
ORDINARY, EMPTY, UNICODE = _SAMPLES["ordinary"], _SAMPLES["empty"], _SAMPLES["unicode"]
LONG = " ".join((" ".join(ORDINARY).split() * 2)[:200])
_GROWING = list(accumulate(LONG.split(), "{} {}".format))

NOISE = 1e-4
"""The share of the range by which two values may differ: padding a batch changes a network's last digits."""
QUICK_MS, SLOW_MS, UNUSABLE_MS = 1, 10, 100


def values(gauge: Gauge, texts: Iterable[str] = ORDINARY, prompt: str = PROMPT) -> Values:
    return [gauge.measure(text, prompt) for text in texts]


def _agree(gauge: Gauge, first: Values, then: Values, how: str, remedy: str, texts: Texts = ORDINARY) -> None:
    lower, upper = gauge.bounds
    for text, old, new in zip(texts, first, then, strict=True):
        if old != new and (old is None or new is None or abs(old - new) > NOISE * (upper - lower)):
            shown = text if len(text) <= 40 else f"...{text[-37:]}"
            raise CtrlkitError(f"`measure` gave {old} for {shown!r}, but {new} {how}. {remedy}")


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
    _agree(gauge, first, second, "the next time", "Seed any randomness, and keep no state.")


_MEASURE_AFRESH = """
import json, sys
from ctrlkit.authoring.rules import values
from ctrlkit.attributes.registry import get_gauges
name, settings = sys.argv[1], json.loads(sys.argv[2])
print("\\n" + json.dumps(values(get_gauges([name], {name: settings})[0].with_tokenizer(str.split))))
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
    _agree(gauge, values(gauge), found, "in a new process", "Seed any randomness, and avoid hash().")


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
    for prefix in _GROWING[:: 1 if incremental and not gauge.slow else 22]:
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
    expected = list(map(gauge.measure, texts, prompts, strict=True))
    found = gauge.measure_all(texts, prompts)
    _agree(gauge, expected, found, "in a batch", "Give the same values, in the order of the texts.", texts)


def measure_incremental(gauge: Gauge) -> None:
    def step(text: str, state: Any, how: str, remedy: str) -> Any:
        found, state = gauge.measure_prefix(text, PROMPT, state)
        _agree(gauge, [_unfinished(gauge, text)], [found], how, remedy, [text])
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
    measured = (_unfinished(gauge, text) for text in _GROWING[:: 10 if gauge.slow else 1])
    for old, new in pairwise(value for value in measured if value is not None):
        if new < old:
            raise CtrlkitError(f"The value fell from {range_text(old, new)} as text grew. Remove `grows`.")


def tolerance(gauge: Gauge) -> Remark:
    lower, upper = gauge.bounds
    widest = max(gauge.tolerance(target) or 0 for target in (lower, (lower + upper) / 2, upper))
    advice = f"A tolerance of {widest} is half the range or more, so most answers count as hits."
    return ("advice", advice) if widest >= (upper - lower) / 2 else None


def settings(gauge: Gauge) -> None:
    saved = json.loads(json.dumps(gauge.settings))
    rebuilt = gauge.rebuilt(saved)
    if rebuilt.settings != saved:
        raise CtrlkitError(
            f"`configure` was given {saved}, but then `settings` was {rebuilt.settings}. "
            "Keep each setting as it is given, in JSON's types."
        )
    _agree(gauge, values(gauge), values(rebuilt), "after `configure`", "Put every option in `settings`.")


def uses_prompt(gauge: Gauge) -> Remark:
    if not getattr(gauge.attribute, "uses_prompt", False):
        return "advice", "`measure` takes a prompt but is never given one. Set `uses_prompt = True`."
    if values(gauge) == values(gauge, prompt=OTHER_PROMPT):
        return "advice", "Another prompt changed no sample's value. Remove `uses_prompt` if it isn't needed."
    return None


def instructions(gauge: Gauge) -> None:
    with explaining("`instructions` can't be filled in", "Give sentences with only {value} in braces."):
        silent = [each for each in gauge.instructions if each.format(value=1) == each.format(value=2)]
    if silent:
        raise CtrlkitError(f"The instruction {silent[0]!r} has no {{value}}. Add it.")


def in_words(gauge: Gauge) -> None:
    if len(set(map(gauge.in_words, gauge.bounds))) < 2:
        raise CtrlkitError("`in_words` gives the same sentence at both bounds. Make it describe the value.")


def next_line(gauge: Gauge) -> None:
    text = ""
    for _ in range(3):
        longer = f"{text}{gauge.next_line(text)} Another one.\n"
        if gauge.measure(longer, PROMPT) == gauge.measure(text, PROMPT):
            raise CtrlkitError(f"The last line of {longer!r} adds nothing. Return how a counted line starts.")
        text = longer


def rules_for(attribute: Any) -> list[Rule]:
    """The rules for every attribute, then those for the optional members that this one has."""
    rules: list[Rule] = [finite_values, empty_text, unicode_text, determinism, clamp, speed]
    optional: list[Rule] = [measure_batch, measure_incremental, grows, tolerance, settings, uses_prompt]
    optional += [instructions, in_words, next_line]
    declared = {
        "settings": getattr(attribute, "settings", None),
        "uses_prompt": getattr(attribute, "uses_prompt", False) or _takes_prompt(attribute.measure),
    }
    return rules + [r for r in optional if declared.get(r.__name__, hasattr(attribute, r.__name__))]


def _takes_prompt(measure: Callable[..., Any]) -> bool:
    return inspect.ismethod(measure) and "prompt" in inspect.signature(measure).parameters
