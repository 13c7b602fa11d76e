"""A target put in words as well. A guide lands an answer, but only the prompt makes the model plan it."""

import math
import re
from collections.abc import Sequence

from ctrlkit.core.dial import Dial, Goal
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.model.conditioning import instruction
from ctrlkit.model.guide import Calibration

_PAST_THE_LEAST = 0.1
_WORD = re.compile(r"[^\W\d_]+|-?\d+(?:\.\d+)?")
_SPELT = r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+[nrftx]ty|hundred"
_TAIL = 48
_Rules = dict[re.Pattern[str], list[int]]
"""The tokens that may not follow each ending of a text."""


def in_words(dial: Dial, value: float) -> str:
    return (dial.gauge and dial.gauge.in_words(value)) or instruction(dial, value)


def statement(goal: Goal, calibration: Calibration, prompt: str) -> str | None:
    """None for a cap, since an answer that fits is to be left as it is."""
    dial, near, far = goal.dial, goal.near, goal.far
    if goal.is_cap:
        return None
    value = (
        near * (1 + _PAST_THE_LEAST * dial.direction) if dial.direction and math.isinf(far) else goal.middle
    )
    # A model that plans too short an answer has to be held past its end, and then only pads.
    if calibration.overstatement > 1 and not _holds_as_much(goal, prompt):
        beyond = max((value - calibration.modest) * dial.direction, 0) * dial.direction
        value += beyond * (calibration.overstatement - 1)
    if calibration.most_stated is not None and (value - calibration.most_stated) * dial.direction > 0:
        value = calibration.most_stated
    return in_words(dial, dial.snap(value))


def _holds_as_much(goal: Goal, prompt: str) -> bool:
    """Whether the prompt has a passage as long as the answer, so that there is enough to say."""
    assert goal.dial.gauge is not None
    return goal.progress(goal.dial.gauge.measure_prefix(prompt, prompt, None)[0]) >= 0


class Echoes:
    """Keeps the stated sentences out of the answer: a model can't put their numbers beside their words."""

    def __init__(self, sentences: Sequence[str], prompt: str, vocabulary: Vocabulary) -> None:
        """What the user's own `prompt` says stays allowed."""
        self._phrases: _Rules = {}
        self._numbers: _Rules = {}
        said = prompt.casefold()
        for words in map(_WORD.findall, sentences):
            number = next((i for i, word in enumerate(words) if word[-1].isdigit()), 0)
            # "Respond to the following", and "in exactly" before its number.
            for *before, last in filter(None, [words[:4], words[max(number - 2, 0) : number + 1]]):
                if before and " ".join([*before, last]).casefold() not in said:
                    _forbid(self._phrases, r"\W+".join(map(re.escape, before)), last, vocabulary)
            # "50 words", in figures or spelt out.
            for unit in words[number + 1 : number + 2]:
                if words[number][-1].isdigit() and f"{words[number]} {unit}".casefold() not in said:
                    _forbid(self._numbers, f"(?:{re.escape(words[number])}|{_SPELT})", unit, vocabulary)

    def forbidden(self, text: str) -> list[int]:
        tail, found = text[-_TAIL:], []
        # A number is one word, and slow to look for.
        for rules, start in (self._phrases, 0), (self._numbers, tail.rfind(" ", 0, -1) + 1):
            for pattern, tokens in rules.items():
                if pattern.search(tail, start):
                    found += tokens
        return found


def _forbid(rules: _Rules, before: str, last: str, vocabulary: Vocabulary) -> None:
    opening = r"(?<![\w.])" + before
    for gap in " ", "-":
        for form in dict.fromkeys([last, last.removesuffix("s"), last.title()]):
            tokens = vocabulary.following(gap + form)
            # The gap can be a token of its own, which is harmless.
            apart = len(tokens) > 1 and vocabulary.text(tokens[0]) == gap
            pattern = re.compile(opening + re.escape(gap) * apart + r"\Z", re.IGNORECASE)
            rules.setdefault(pattern, []).extend(tokens[apart:][:1])
