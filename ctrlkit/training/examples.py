"""Measured rows become encoded examples, with labels that can be inspected."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctrlkit.core.dial import Dial
from ctrlkit.core.messages import user_text
from ctrlkit.core.tracker import Prefix, Tracker
from ctrlkit.data.corpus import MeasuredRow
from ctrlkit.model.conditioning import Conditioner, Tokens

ENDING_TOKENS = 5
ENDING_WEIGHT = 3.0
_LATE_BY = (2, 5)
_LEAD_IN = 8


@dataclass(frozen=True)
class Example(Tokens):
    labels: list[int]
    """What each of the last `len(labels)` tokens should predict. The prompt before them has no labels."""
    weights: list[float]
    gaps: NDArray[np.float32] | None = None
    """For the counting probe, (labels, dials, 2): each count's gap there and at the start, or NaN."""


@dataclass(frozen=True)
class Examples:
    """The whole run's examples, in order. Each depends only on its index, so a resumed run repeats them."""

    rows: Sequence[MeasuredRow]
    order: Sequence[int]
    conditioner: Conditioner
    control_dropout: float = 0.0
    early_endings: float = 0.0
    late_endings: float = 0.0
    seed: int = 0
    shortened_answers: float = 0.0
    counting: bool = False

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        row, rng = self.rows[self.order[index]], random.Random(f"{self.seed}/{index}")
        dials = [dial for dial in self.conditioner.dials if rng.random() >= self.control_dropout]
        encoder = self.conditioner.encoder
        if self.shortened_answers and rng.random() < self.shortened_answers:
            row = self._shortened(row, rng)
        prompt = self.conditioner.prompt(row.messages, {dial.name: row.values[dial.name] for dial in dials})
        answer = encoder.encode_text(row.answer)
        # A reasoning model is shown its reasoning closed, and isn't taught to close it.
        added = [*encoder.opening_ids, *answer]
        example = Example(
            ids=prompt.ids + added,
            signal=np.concatenate([prompt.signal, self.conditioner.silence(len(added))]),
            labels=[*answer, encoder.terminator],
            weights=[1.0] * (len(answer) + 1),
        )
        if self.conditioner.method == "feedback" and dials:
            self._add_feedback(example, row, dials, rng)
        return replace(example, gaps=self._gaps(row, dials)) if self.counting else example

    def _prefixes(self, row: MeasuredRow, dials: Sequence[Dial]) -> list[Prefix]:
        """The answer before each of its tokens, then whole."""
        encoder = self.conditioner.encoder
        tracker = Tracker(encoder, [dial.gauge for dial in dials if dial.gauge], user_text(row.messages))
        start = tracker.start()
        return [start, *tracker.extend(start, encoder.encode_text(row.answer))]

    def _shortened(self, row: MeasuredRow, rng: random.Random) -> MeasuredRow:
        """The answer's first sentences, measured anew. Then only the target says where it will stop."""
        dials = self.conditioner.dials
        prefixes = self._prefixes(row, dials)
        choices = []
        for prefix in (prefixes[i] for i in range(1, len(prefixes) - 1) if _could_end(prefixes, i)):
            values = {
                dial.name: value
                for dial, value in zip(dials, prefix.values, strict=True)
                if value is not None and dial.trained[0] <= value <= dial.trained[1]
            }
            if len(values) == len(dials):
                choices.append(MeasuredRow(row.messages, prefix.text, values))
        return rng.choice(choices) if choices else row

    def _gaps(self, row: MeasuredRow, chosen: Sequence[Dial]) -> NDArray[np.float32]:
        counts = [dial for dial in chosen if dial.direction]
        prefixes = self._prefixes(row, counts)
        gaps = np.full((len(prefixes), len(self.conditioner.dials), 2), math.nan, dtype=np.float32)
        for index, dial in enumerate(counts):
            column = gaps[:, self.conditioner.dials.index(dial)]
            column[:, 0] = [dial.gap(row.values[dial.name], prefix.values[index]) for prefix in prefixes]
            column[:, 1] = np.nanmax(column[:, 0], initial=0)
        return gaps

    def _add_feedback(
        self, example: Example, row: MeasuredRow, dials: list[Dial], rng: random.Random
    ) -> None:
        """An answer has one ending, but each of its sentences could have been the last.

        So the gap runs down to some of those too, and the label there is the end token: one row teaches
        several endings for the price of one. At some endings a count runs out a few tokens too soon, which
        teaches the model to finish its sentence rather than put a full stop on half of it.
        """
        encoder, prefixes = self.conditioner.encoder, self._prefixes(row, dials)
        last = len(prefixes) - 1
        ends = [i for i in range(1, last) if _could_end(prefixes, i) and rng.random() < self.early_endings]
        signal, begin = example.signal[-len(prefixes) :], 0
        for end in [*ends, last]:
            targets: list[float | None] = [*prefixes[end].values]
            if end == last:
                targets = [row.values[dial.name] for dial in dials]
            if any(dial.direction for dial in dials):
                example.labels[end] = encoder.terminator
                for i in range(max(begin, end - ENDING_TOKENS + 1), end + 1):
                    example.weights[i] = ENDING_WEIGHT
                if end - begin > _LEAD_IN and rng.random() < self.late_endings:
                    due = end - rng.randint(*_LATE_BY)
                    for index in (index for index, dial in enumerate(dials) if dial.direction):
                        targets[index] = prefixes[due].values[index]
                    # The countdown to a false ending would blur the real one, so it isn't learned from.
                    for i in range(max(begin, due - _LEAD_IN + 1), due):
                        example.weights[i] = 0.0
            for i in range(begin, end + 1):
                gaps = {
                    dial.name: math.nan if target is None else dial.gap(target, value)
                    for dial, target, value in zip(dials, targets, prefixes[i].values, strict=True)
                }
                self.conditioner.add_feedback(signal[i], row.values, gaps)
            begin = end + 1


def _could_end(prefixes: Sequence[Prefix], index: int) -> bool:
    here, after = prefixes[index], prefixes[index + 1]
    return here.sentence_ended and not here.raw[-1].isspace() and after.raw[len(here.raw) :][:1].isspace()
