"""Follows an answer as it grows, a token at a time. Training and decoding both measure through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.attributes.sentences import ends_sentence, without_reasoning
from ctrlkit.core.chat import ChatEncoder

_LONGEST_CHARACTER = 4


@dataclass(frozen=True, slots=True)
class Prefix:
    """The answer so far. It never changes, so a search can go on from it any number of times."""

    text: str
    """What the user would get if the answer stopped here."""
    sentence_ended: bool
    values: tuple[float | None, ...]
    states: tuple[Any, ...]
    raw: str = ""
    context: tuple[int, ...] = ()
    """The last tokens turned into text: a token's spacing can depend on the one before it."""
    pending: tuple[int, ...] = ()
    """Tokens that hold only the first bytes of a character."""
    length: int = 0
    """The tokens generated, apart from any reasoning."""
    reasoning: bool = False
    """Whether the model is still reasoning, which is neither measured nor steered."""
    thought: str | None = None
    """The last of that reasoning, while the template's own opening of an answer is awaited."""


class Tracker:
    def __init__(self, encoder: ChatEncoder, gauges: Sequence[Gauge], prompt: str) -> None:
        self._encoder, self._opening = encoder, encoder.answer_opening.strip()
        self._gauges = gauges
        self._quick = [(index, gauge) for index, gauge in enumerate(gauges) if not gauge.slow]
        self._slow = [(index, gauge) for index, gauge in enumerate(gauges) if gauge.slow]
        self._prompt = prompt

    def start(self, from_prompt: bool = False) -> Prefix:
        """At the start of an answer, or `from_prompt` at the start of any reasoning before it."""
        readings = [
            (None, None) if g.slow else g.measure_prefix("", self._prompt, None, 0) for g in self._gauges
        ]
        start = Prefix("", False, tuple(value for value, _ in readings), tuple(s for _, s in readings))
        return replace(start, reasoning=True, thought="") if from_prompt and self._opening else start

    def extend(self, prefix: Prefix, tokens: Sequence[int]) -> list[Prefix]:
        """The prefix after each of `tokens`."""
        prefixes = [prefix]
        for token in tokens:
            prefixes.append(self._after(prefixes[-1], token))
        for index, gauge in self._slow:
            self._read_slowly(index, gauge, prefixes)
        return prefixes[1:]

    def cut(self, prefixes: Sequence[Prefix], text: str) -> Prefix:
        """The answer if it ended at `text`, a beginning of the last prefix that may stop inside a token."""
        first = next(prefix for prefix in prefixes if len(prefix.text) >= len(text))
        values = tuple(gauge.measure(text, self._prompt, first.length) for gauge in self._gauges)
        return replace(first, text=text, raw=text, sentence_ended=ends_sentence(text), values=values)

    def _after(self, prefix: Prefix, token: int) -> Prefix:
        """Slow attributes keep their values."""
        if prefix.thought is not None:
            thought = (prefix.thought + self._encoder.decode([token], special=True))[
                -4 * len(self._opening) :
            ]
            goes_on = self._opening not in thought
            return replace(prefix, reasoning=goes_on, thought=thought if goes_on else None)
        raw, context, pending = prefix.raw, prefix.context, (*prefix.pending, token)
        new = self._encoder.continuation(context, pending)
        if not new.endswith("\ufffd") or len(pending) >= _LONGEST_CHARACTER:
            raw, context, pending = raw + new, pending if new or not raw else context, ()
        text = without_reasoning(raw).rstrip()
        thinks = not text and "<think>" in raw
        # Spaces and parts of a character count too, since they use up a limit on tokens.
        length = 0 if thinks and "</think>" not in prefix.raw else prefix.length + 1
        values, states, changed = list(prefix.values), list(prefix.states), text != prefix.text
        for index, gauge in self._quick:
            if changed or gauge.uses_tokens:
                values[index], states[index] = gauge.measure_prefix(text, self._prompt, states[index], length)
        reasoning = thinks and "</think>" not in raw
        return Prefix(
            text, ends_sentence(text), tuple(values), tuple(states), raw, context, pending, length, reasoning
        )

    def _read_slowly(self, index: int, gauge: Gauge, prefixes: list[Prefix]) -> None:
        """At the end of each sentence, in one batch. It rewrites all the prefixes but the first."""
        due = [
            i
            for i, each in enumerate(prefixes)
            if i and each.sentence_ended and each.text != prefixes[i - 1].text
        ]
        found = gauge.measure_all([prefixes[i].text for i in due], [self._prompt] * len(due))
        measured = dict(zip(due, found, strict=True))
        for i in range(due[0], len(prefixes)) if due else ():
            values = list(prefixes[i].values)
            values[index] = measured.get(i, prefixes[i - 1].values[index])
            prefixes[i] = replace(prefixes[i], values=tuple(values))
