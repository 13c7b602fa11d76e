"""The dials that a run's guides are for."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial, plain_number
from ctrlkit.data.corpus import build_corpus
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.rows import Row
from ctrlkit.data.starter_set import starter_rows
from ctrlkit.errors import CtrlkitError

_SAMPLE = 300


def guide_dial(
    gauge: Gauge, rows: Sequence[Row], bounds: Mapping[str, tuple[float, float]], encoder: ChatEncoder
) -> Dial:
    """Some answers show whether it is a count, and in what unit. Their own values don't limit its range."""
    lower, upper = map(plain_number, bounds.get(gauge.name, gauge.bounds))
    answered = [row for row in rows if answer_text(row)]
    for sample in answered, starter_rows():
        with suppress(CtrlkitError):
            found = _kind(gauge, sample, encoder, upper - lower)
            break
    else:
        # An attribute's own error, if that is what it was, shows here.
        found = _kind(gauge, answered or starter_rows(), encoder, upper - lower)
    wide = gauge.wide_bounds if found.direction and gauge.name not in bounds else None
    return replace(found, bounds=(lower, upper), trained=(lower, upper), wide=wide)


def _kind(gauge: Gauge, rows: Sequence[Row], encoder: ChatEncoder, span: float) -> Dial:
    sample = rows[:: max(1, len(rows) // _SAMPLE)]
    lower, upper = gauge.bounds
    anywhere = {gauge.name: (lower - 100 * span, upper + 100 * span)}
    return build_corpus(sample, [gauge], (), anywhere, encoder, sys.maxsize).dials[0]
