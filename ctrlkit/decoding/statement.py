"""A target put in words as well. A guide lands an answer, but only the prompt makes the model plan it."""

import math
import re
from collections.abc import Sequence

from ctrlkit.core.dial import Goal
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.model.conditioning import instruction

_PAST_THE_LEAST = 0.1
_WORD = re.compile(r"[^\W\d_]+|-?\d+(?:\.\d+)?")
_SPELT = r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+[nrftx]ty|hundred"
_TAIL = 48


def statement(goal: Goal) -> str | None:
    """None for a cap, since an answer that fits is to be left as it is."""
    dial, near, far = goal.dial, goal.near, goal.far
    if goal.is_cap:
        return None
    value = (
        near * (1 + _PAST_THE_LEAST * dial.direction) if dial.direction and math.isinf(far) else goal.middle
    )
    return instruction(dial, dial.snap(value))


class Echoes:
    """Keeps the stated sentences out of the answer: a model can't put their numbers beside their words."""

    def __init__(self, sentences: Sequence[str], prompt: str, vocabulary: Vocabulary) -> None:
        """What the user's own `prompt` says stays allowed."""
        self._rules: list[tuple[re.Pattern[str], list[int]]] = []
        said = prompt.casefold()
        for words in map(_WORD.findall, sentences):
            number = next((i for i, word in enumerate(words) if word[-1].isdigit()), 0)
            # "Respond to the following", and "in exactly" before its number.
            for *before, last in filter(None, [words[:4], words[max(number - 2, 0) : number + 1]]):
                if before and " ".join([*before, last]).casefold() not in said:
                    self._forbid(r"\W+".join(map(re.escape, before)), last, vocabulary)
            # "50 words", in figures or spelt out.
            for unit in words[number + 1 : number + 2]:
                if f"{words[number]} {unit}".casefold() not in said:
                    self._forbid(f"(?:{re.escape(words[number])}|{_SPELT})", unit, vocabulary)

    def _forbid(self, before: str, last: str, vocabulary: Vocabulary) -> None:
        opening = r"(?<![\w.])" + before
        encode = vocabulary.encoder.encode_text
        for gap in " ", "-":
            for form in dict.fromkeys([last, last.removesuffix("s"), last.title()]):
                tokens = encode(f"a{gap}{form}")[len(encode("a")) :]
                # The gap can be a token of its own, which is harmless.
                apart = len(tokens) > 1 and vocabulary.text(tokens[0]) == gap
                pattern = re.compile(opening + re.escape(gap) * apart + r"\Z", re.IGNORECASE)
                self._rules.append((pattern, tokens[apart:][:1]))

    def forbidden(self, text: str) -> list[int]:
        tail = text[-_TAIL:]
        return [token for pattern, tokens in self._rules if pattern.search(tail) for token in tokens]
