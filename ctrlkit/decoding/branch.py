"""A branch is one candidate answer, finished or not."""

import random
from dataclasses import dataclass, field
from typing import Any

from ctrlkit.core.tracker import Prefix

Alternatives = list[tuple[int, float]]
"""Tokens that might have been chosen at a position, each with its regret: how far its logit fell short."""


@dataclass(eq=False)
class Branch:
    prefixes: list[Prefix]
    """The answer before each token, then after the last."""
    rng: random.Random
    temperature: float
    tokens: list[int] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    memory: Any = None
    finish_reason: str | None = None
    regret: float = 0.0
    """The sum of the regrets of the alternatives that led here."""
    is_trunk: bool = True
    """Whether this is the answer as it stands, whose older tokens a stream may send."""
    pause_at_sentence: bool = False
    pause_past_target: bool = False
    pause_at_length: int | None = None

    @property
    def end(self) -> Prefix:
        return self.prefixes[-1]

    def rewound(self, length: int) -> "Branch":
        return Branch(
            prefixes=self.prefixes[: length + 1],
            rng=random.Random(self.rng.random()),
            temperature=self.temperature,
            tokens=self.tokens[:length],
            alternatives=self.alternatives[: length + 1],
            memory=self.memory,
            regret=self.regret,
            is_trunk=False,
        )
