"""From rows to the measured rows that can be trained on, and the dials that they define."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial, number_text, plain_number, range_text
from ctrlkit.core.messages import Messages, user_text
from ctrlkit.core.tracker import Tracker
from ctrlkit.data.balancing import covered_range
from ctrlkit.data.measuring import answer_text, measure_rows
from ctrlkit.data.rows import Row
from ctrlkit.errors import CtrlkitError, at_row

Bounds = Mapping[str, tuple[float, float]]
_SAMPLE = 32
_MAX_STEPS_IN_A_COUNT = 100_000


@dataclass(frozen=True, slots=True)
class MeasuredRow:
    messages: Messages
    answer: str
    values: dict[str, float]


@dataclass(frozen=True)
class Corpus:
    rows: list[MeasuredRow]
    dials: tuple[Dial, ...]
    dropped: dict[str, int]
    longest_answer: int

    def summary(self) -> str:
        total = len(self.rows) + sum(self.dropped.values())
        lines = [f"Training on {len(self.rows):,} of {total:,} rows."]
        lines += [f"  Dropped {count:,}: {reason}." for reason, count in self.dropped.items()]
        lines += [f"  {dial.name} covers {range_text(*dial.trained)}." for dial in self.dials]
        return "\n".join(lines)


def build_corpus(
    rows: Sequence[Row],
    gauges: Sequence[Gauge],
    labels: Sequence[str],
    bounds: Bounds,
    encoder: ChatEncoder,
    max_length: int,
) -> Corpus:
    gauges = [gauge.with_tokenizer(encoder.encode_text) for gauge in gauges]
    answered = [row for row in rows if answer_text(row)]
    dropped = Counter({"the answer is empty": len(rows) - len(answered)})
    limits = {gauge.name: gauge.bounds for gauge in gauges}
    for name in labels:
        found = [row.labels[name] for row in answered if name in row.labels]
        limits[name] = (min(found, default=0), max(found, default=0))
    limits |= {name: (float(lower), float(upper)) for name, (lower, upper) in bounds.items()}

    kept, longest = [], 0
    for row, values in zip(answered, measure_rows(answered, gauges), strict=True):
        reason = _out_of_bounds(values, limits)
        if reason is None:
            with at_row(row.number):
                prompt_tokens = len(encoder.encode_prompt(row.messages).ids)
            answer_tokens = len(encoder.encode_text(answer_text(row)))
            if prompt_tokens + len(limits) + answer_tokens <= max_length:
                kept.append(MeasuredRow(row.messages, answer_text(row), {n: values[n] or 0 for n in limits}))
                longest = max(longest, answer_tokens)
                continue
        dropped[reason or f"prompt and answer are over {max_length:,} tokens (max_length)"] += 1
    dropped = +dropped
    if not kept:
        reasons = "; ".join(f"{count:,} where {reason}" for reason, count in dropped.items())
        raise CtrlkitError(f"No row is left to train on: {reasons}. Change --bounds, or use other data.")

    dials = []
    for name, limit in limits.items():
        column = [row.values[name] for row in kept]
        if min(column) == max(column):
            raise CtrlkitError(f"Every row has {name} = {number_text(column[0])}. Use data where it varies.")
        gauge = next((gauge for gauge in gauges if gauge.name == name), None)
        lower, upper = map(plain_number, covered_range(column, limit))
        dial = Dial(name, limit, (lower, upper), gauge=gauge)
        if gauge and (direction := _direction(gauge, kept, encoder)):
            dial = replace(dial, direction=direction, step=_step(column, dial.span))
        dials.append(dial)
    return Corpus(kept, tuple(dials), dict(dropped), longest)


def _out_of_bounds(values: Mapping[str, float | None], limits: Bounds) -> str | None:
    for name, (lower, upper) in limits.items():
        if (value := values.get(name)) is None:
            return f"{name} has no value"
        if not lower <= value <= upper:
            return f"{name} is outside {range_text(lower, upper)}"
    return None


def _direction(gauge: Gauge, rows: Sequence[MeasuredRow], encoder: ChatEncoder) -> int:
    """Watches some answers grow, so that a plugin needn't declare that it is a count."""
    # Between sentences a slow measure's value is stale, so it can't be counted down to.
    if gauge.slow or gauge.grows is not None:
        return int(bool(gauge.grows) and not gauge.slow)
    changes: list[float] = []
    for row in rows[:: max(1, len(rows) // _SAMPLE)]:
        tracker = Tracker(encoder, [gauge], user_text(row.messages))
        prefixes = tracker.extend(tracker.start(), encoder.encode_text(row.answer))
        changes.extend(np.diff([prefix.values[0] for prefix in prefixes if prefix.values[0] is not None]))
    net, travelled = float(np.sum(changes)), float(np.abs(changes).sum())
    return int(np.sign(net)) if abs(net) > 0.9 * travelled else 0


def _step(values: Sequence[float], span: float) -> float | None:
    """The unit that every value is a multiple of, if there is one."""
    offsets = np.unique(values) - min(values)
    if np.all(np.asarray(values) % 1 == 0):
        # A few rows can share a factor by chance.
        return float(np.gcd.reduce(offsets.astype(np.int64))) if len(offsets) > 8 else 1.0
    differences = np.diff(offsets)
    step = float(differences[differences > 1e-9 * span].min())
    multiples = offsets / step
    is_count = span / step <= _MAX_STEPS_IN_A_COUNT and np.allclose(multiples, multiples.round(), 0, 1e-4)
    return step if is_count else None
