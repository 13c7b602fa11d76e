"""Keeps room under a cap for the quotes and brackets that JSON still has to close."""

import math
from collections.abc import Sequence
from itertools import product

from ctrlkit.core.dial import Goal
from ctrlkit.core.tidiness import unclosed_json
from ctrlkit.core.tracker import Prefix, Tracker
from ctrlkit.decoding.vocabulary import Vocabulary

_ANOTHER_VALUE = 8
"""In tokens. With less room than this, no new sentence or array element is begun."""
_ANOTHER_KEY = 5
_COMMAS = [","], ["", "\n", '"']
_PROSE = 16
"""In characters. A shorter string may be a key or a name."""


class Closing:
    """For one cap, at one place in an answer."""

    def __init__(
        self, goal: Goal, column: int, end: Prefix, tracker: Tracker, vocabulary: Vocabulary
    ) -> None:
        self._end, self._vocabulary, self._owed = end, vocabulary, unclosed_json(end.raw)
        self.aim: Goal | None = goal
        """The goal, less what the closing marks will add. None where JSON has no sentence to steer."""
        self._room = 0.0
        if self._owed:
            gap = "\n" if "\n" in end.text else ""
            closed = tracker.extend(end, vocabulary.encoder.encode_text(gap.join(self._owed)))[-1]
            now, after = end.values[column] or 0, closed.values[column] or 0
            in_prose = self._owed[0] == '"' and len(end.raw.rpartition('"')[2]) >= _PROSE
            owed = after - now
            self.aim = Goal(goal.dial, goal.lower - owed, goal.upper - owed) if in_prose else None
            self._room = (goal.far - after) * goal.dial.direction

    def penalties(self, tokens_a_unit: float, push: float) -> dict[int, float]:
        if not self._owed or (room := self._room * tokens_a_unit) > _ANOTHER_VALUE:
            return {}
        in_string, penalties = self._owed[0] == '"', dict.fromkeys(self._vocabulary.stops, math.inf)
        closer, *outer = self._owed[in_string:]
        quotes = ['"', '."'] if in_string else [""]
        if in_string and self._end.sentence_ended:
            endings = self._tokens(['"'], ["", closer], ["", ",", "\n", ",\n"])
            penalties |= dict.fromkeys(endings, -push * (1 + (room < _ANOTHER_KEY)))
        # An array can do without its next element, but an object needs its next key if that can fit.
        if closer == "]" or room < _ANOTHER_KEY:
            penalties |= dict.fromkeys(self._tokens(quotes if in_string else ["", "}"], *_COMMAS), push)
        if outer in ([], ["```"]):
            penalties |= dict.fromkeys(self._tokens(quotes, [closer], *_COMMAS), math.inf)
        return penalties

    def _tokens(self, *parts: Sequence[str]) -> list[int]:
        """Those of the texts made of one of each part that are a single token."""
        found = (self._vocabulary.following("".join(each)) for each in product(*parts))
        return [tokens[0] for tokens in found if len(tokens) == 1]
