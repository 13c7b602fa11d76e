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


def _lengths(prefix: Prefix, raws: list[str], texts: list[str]) -> list[int]:
    """Spaces and parts of a character count too, since they use up a limit on tokens."""
    length, lengths = prefix.length, []
    for before, raw, text in zip([prefix.raw, *raws], raws, texts, strict=False):
        reasoning = not text and "<think>" in raw and "</think>" not in before
        length = 0 if reasoning else length + 1
        lengths.append(length)
    return lengths


class Tracker:
    def __init__(self, encoder: ChatEncoder, gauges: Sequence[Gauge], prompt: str) -> None:
        self._decode, self._opening = encoder.decode, encoder.answer_opening.strip()
        self._gauges = gauges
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
        if prefix.thought is not None and tokens:
            thought = (prefix.thought + self._decode(tokens[:1], special=True))[-4 * len(self._opening) :]
            goes_on = self._opening not in thought
            prefix = replace(prefix, reasoning=goes_on, thought=thought if goes_on else None)
            return [prefix, *self.extend(prefix, tokens[1:])]
        written = self._write(prefix, tokens)
        texts = [without_reasoning(raw).rstrip() for raw, _, _ in written]
        ended = [ends_sentence(text) for text in texts]
        lengths = _lengths(prefix, [raw for raw, _, _ in written], texts)
        columns = [self._read(index, prefix, texts, ended, lengths) for index in range(len(self._gauges))]
        prefixes = []
        for i, (text, (raw, context, pending)) in enumerate(zip(texts, written, strict=True)):
            values, states = tuple(c[i][0] for c in columns), tuple(c[i][1] for c in columns)
            reasoning = not text and "<think>" in raw and "</think>" not in raw
            prefixes.append(
                Prefix(text, ended[i], values, states, raw, context, pending, lengths[i], reasoning)
            )
        return prefixes

    def cut(self, prefixes: Sequence[Prefix], text: str) -> Prefix:
        """The answer if it ended at `text`, a beginning of the last prefix that may stop inside a token."""
        first = next(prefix for prefix in prefixes if len(prefix.text) >= len(text))
        values = tuple(gauge.measure(text, self._prompt, first.length) for gauge in self._gauges)
        return replace(first, text=text, raw=text, sentence_ended=ends_sentence(text), values=values)

    def _write(self, prefix: Prefix, tokens: Sequence[int]) -> list[tuple[str, Any, Any]]:
        raw, context, pending = prefix.raw, prefix.context, prefix.pending
        written = []
        for token in tokens:
            pending += (token,)
            new = self._decode(context + pending)[len(self._decode(context)) :]
            if not new.endswith("\ufffd") or len(pending) >= _LONGEST_CHARACTER:
                raw, context, pending = raw + new, pending if new or not raw else context, ()
            written.append((raw, context, pending))
        return written

    def _read(
        self, index: int, prefix: Prefix, texts: list[str], ended: list[bool], lengths: list[int]
    ) -> list[tuple[Any, Any]]:
        gauge, reading = self._gauges[index], (prefix.values[index], prefix.states[index])
        changed = [text != before for text, before in zip(texts, [prefix.text, *texts], strict=False)]
        due = [i for i in range(len(texts)) if changed[i] and (ended[i] or not gauge.slow)]
        batch = gauge.measure_all([texts[i] for i in due], [self._prompt] * len(due)) if gauge.slow else []
        measured = dict(zip(due, batch, strict=False))
        readings = []
        for i, text in enumerate(texts):
            if i in measured:
                reading = (measured[i], None)
            elif (changed[i] or gauge.uses_tokens) and not gauge.slow:
                reading = gauge.measure_prefix(text, self._prompt, reading[1], lengths[i])
            readings.append(reading)
        return readings
