"""What a token does to an attribute at once, measured on a neutral text and remembered."""

import math

import numpy as np
from numpy.typing import NDArray

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.tracker import Prefix, Tracker

CARRIER = (
    "The road runs along the river and passes through several towns on the way to the coast. "
    "Most travellers make the journey in the morning, when the local buses are running."
)
"""Ordinary prose for other words to follow. A ratio over one word means little, and a long text hides it."""
_ENDINGS = (" Then the", "", "\n", " Then the ")
"""What a token can come after: a word, a sentence, a line or a space."""


def place_of(prefix: Prefix) -> int:
    """Which of the endings `prefix` is most like."""
    last = prefix.raw[-1:] if prefix.text else "\n"
    return 2 if last == "\n" else 1 if prefix.sentence_ended else 3 if last.isspace() else 0


def carried(tracker: Tracker, encoder: ChatEncoder, ending: str = "") -> Prefix:
    return tracker.extend(tracker.start(), encoder.encode_text(CARRIER + ending))[-1]


class Effects:
    def __init__(self, encoder: ChatEncoder, gauge: Gauge) -> None:
        self._tracker = Tracker(encoder, [gauge], "")
        self._anchors = [carried(self._tracker, encoder, ending) for ending in _ENDINGS]
        self._table = np.full((len(_ENDINGS), len(encoder.tokenizer) + 1), math.nan)

    def __call__(self, places: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        tokens = np.minimum(tokens, self._table.shape[1] - 1)
        for index in np.flatnonzero(np.isnan(self._table[places, tokens])):
            anchor, token = self._anchors[places[index]], int(tokens[index])
            before, after = anchor.values[0], self._tracker.extend(anchor, [token])[0].values[0]
            self._table[places[index], token] = 0 if before is None or after is None else after - before
        return self._table[places, tokens]
