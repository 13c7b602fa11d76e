"""How each method tells the model what is wanted: tokens, and a signal that goes with each token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial, number_text
from ctrlkit.core.messages import Messages
from ctrlkit.store.manifest import UNTUNED

SLOT, LEVEL, GAP = range(3)
"""A token's signal has these three rows, and a column for each dial. NaN means no signal.

SLOT: this token stands for the dial's control embedding, at this position between the bounds.
LEVEL: the same position, repeated at each token of the answer.
GAP: how far the answer so far is from the target.
"""

SLOT_METHODS = ("cie", "ruler")
"""Feedback leaves the prompt as it is: a strange token there costs a small model some fluency."""

Signal = NDArray[np.float32]


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    signal: Signal  # (tokens, 3, dials)

    def __getitem__(self, part: slice) -> Tokens:
        return Tokens(self.ids[part], self.signal[part])

    def followed_by(self, token: int, signal: Signal) -> Tokens:
        return Tokens([*self.ids, token], np.concatenate([self.signal, signal[None]]))

    @property
    def silent(self) -> int:
        """How many tokens come before the first signal."""
        return int(np.isnan(self.signal).all(axis=(1, 2)).cumprod().sum())


@dataclass(frozen=True)
class Conditioner:
    method: str
    dials: Sequence[Dial]
    encoder: ChatEncoder

    def silence(self, tokens: int) -> Signal:
        return np.full((tokens, 3, len(self.dials)), math.nan, dtype=np.float32)

    def prompt(self, messages: Messages, values: Mapping[str, float]) -> Tokens:
        """The prompt with the dials in `values` set. An unset dial leaves no trace."""
        chosen = [(index, dial) for index, dial in enumerate(self.dials) if dial.name in values]
        if self.method == "prompt":
            messages = with_instructions(
                messages, [instruction(dial, values[dial.name]) for _, dial in chosen]
            )
        encoded = self.encoder.encode_prompt(messages, trim=self.method != UNTUNED)
        slots = chosen if self.method in SLOT_METHODS else []
        at = len(encoded.ids) if self.method == "ruler" else encoded.user_end
        ids = encoded.ids[:at] + [self.encoder.terminator] * len(slots) + encoded.ids[at:]
        signal = self.silence(len(ids))
        for offset, (index, dial) in enumerate(slots):
            signal[at + offset, SLOT, index] = dial.position(values[dial.name])
        return Tokens(ids, signal)

    def add_feedback(self, signal: Signal, values: Mapping[str, float], gaps: Mapping[str, float]) -> None:
        """Write feedback into the signal, of shape (3, dials), of a token that predicts the answer."""
        if self.method == "feedback":
            for index, dial in enumerate(self.dials):
                if dial.name in gaps:
                    signal[LEVEL, index] = dial.position(values[dial.name])
                    signal[GAP, index] = gaps[dial.name]


def instruction(dial: Dial, value: float, wording: int = -1) -> str:
    """A sentence that asks for `value` in words."""
    default = f"Respond to the following with a {dial.name.replace('_', ' ')} of {{value}}."
    template = ((dial.gauge and dial.gauge.instructions) or (default,))[wording]
    return template.replace("{value}", number_text(value, 4))


def with_instructions(messages: Messages, sentences: Sequence[str]) -> Messages:
    return [*messages[:-1], {"role": "user", "content": " ".join([*sentences, messages[-1]["content"]])}]
