"""A branch is one candidate answer, finished or not."""

import random
from dataclasses import dataclass, field
from typing import Any

from ctrlkit.decoding.policy import Draft, Shortlist

_UNNOTICED = 2.0
"""In nats. A token that is this near to the model's favourite reads as well."""


@dataclass(eq=False)
class Branch(Draft):
    rng: random.Random
    temperature: float
    alternatives: list[Shortlist] = field(default_factory=list)
    """The tokens that might have been chosen at each position."""
    memory: Any = None
    """Whatever the engine keeps in order to go on from here."""
    finish_reason: str | None = None
    took_end_token: bool = False
    regret: float = 0.0
    """The sum of the regrets of the alternatives that led here."""
    is_trunk: bool = True
    """Whether this is the answer as it stands, whose older tokens a stream may send."""
    whole: list[int] = field(default_factory=list)
    """Under a cap, the lengths at which it could stop with nothing left open."""
    pause_at_sentence: bool = False
    pause_past_target: bool = False
    pause_at_length: int | None = None

    def strain(self, *instead: int, length: int | None = None) -> float:
        """How hard a count has forced its wording, in nats. `instead` follows its first `length` tokens."""
        tokens = [*self.tokens[:length], *instead]
        regrets = (each.get(tokens[i], 0.0) for i, each in self.regrets.items() if i < len(tokens))
        return sum(max(regret - _UNNOTICED, 0.0) for regret in regrets)

    def rewound(self, length: int) -> Branch:
        return Branch(
            prefixes=self.prefixes[: length + 1],
            rng=random.Random(self.rng.random()),
            temperature=self.temperature,
            tokens=self.tokens[:length],
            alternatives=self.alternatives[: length + 1],
            memory=self.memory,
            regret=self.regret,
            is_trunk=False,
            whole=[each for each in self.whole if each <= length],
            closing={i: each for i, each in self.closing.items() if i <= length},
            regrets={i: each for i, each in self.regrets.items() if i <= length},
            force=self.force,
            refused=[each for each in self.refused if each <= length],
        )
