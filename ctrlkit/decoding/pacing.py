"""Paces a count whose units each start a line, as a list's items do.

A guide looks a sentence ahead. That can't start one more item, or share a length out among the items.
"""

import math
from collections.abc import Sequence

from ctrlkit.core.dial import Goal
from ctrlkit.core.tidiness import is_open
from ctrlkit.core.tracker import Prefix
from ctrlkit.decoding.vocabulary import Vocabulary

_LEAST_SHARE, _MOST_SHARE = 0.7, 1.35
"""Of what is left for each item."""
_LONGEST_OPENER = 6


class Pacing:
    def __init__(self, goals: Sequence[Goal], column: int, vocabulary: Vocabulary, push: float) -> None:
        """`column` is the paced count's place among the goals. `push` outweighs any of the model's wishes."""
        self._goals, self._column, self._vocabulary, self._push = goals, column, vocabulary, push
        self._lengths = [i for i, goal in enumerate(goals) if goal.dial.direction > 0 and i != column]
        self._breaks = [token for token in vocabulary.breaks if "\n" in vocabulary.text(token)]

    def is_short(self, end: Prefix) -> bool:
        return self._goals[self._column].progress(end.values[self._column]) < 0

    def aim(self, prefixes: Sequence[Prefix], column: int) -> Goal:
        """For another count, where this item should end."""
        goal = self._goals[column]
        if column not in self._lengths or not (
            prefixes[-1].values[self._column] and self.is_short(prefixes[-1])
        ):
            return goal
        start, shares = self._start(prefixes, column), self._items_left(prefixes[-1])
        most = _MOST_SHARE if math.isfinite(goal.lower) else 1.0
        lower, upper = ((end - start) / shares for end in (goal.lower, goal.upper))
        return Goal(goal.dial, start + _LEAST_SHARE * lower, start + most * upper)

    def penalties(self, prefixes: Sequence[Prefix], held: bool) -> dict[int, float]:
        """`held` is whether the model has already been kept from ending."""
        end = prefixes[-1]
        begun, at_line = end.values[self._column], end.raw.endswith("\n")
        if not (begun or held) or ((at_line or end.raw.endswith(":")) and is_open(end.text)):
            return {}
        if at_line:
            return self._at_a_line(end, held)
        above, _, line = end.raw.rpartition("\n")
        # A model that was made to begin an item may not know how its marker goes on.
        may_be_a_marker = held and len(line) < _LONGEST_OPENER and self.is_short(end)
        if may_be_a_marker and (rest := self._opener(above, line)):
            return dict.fromkeys(rest, -self._push)
        if not (begun and self._lengths):
            return {}
        due = [self._is_due(prefixes, column) for column in self._lengths]
        if self.is_short(end) and end.sentence_ended and any(due):
            return {self._vocabulary.line: -self._push}
        early = any(self.aim(prefixes, i).progress(end.values[i]) < 0 for i in self._lengths)
        return dict.fromkeys(self._breaks, self._push) if early and not any(due) else {}

    def _at_a_line(self, end: Prefix, held: bool) -> dict[int, float]:
        goal, vocabulary = self._goals[self._column], self._vocabulary
        opener, after_a_gap = self._opener(end.text), end.raw.endswith("\n\n")
        if self.is_short(end):
            # After one line's end, the model may rightly go on with the same item.
            return dict.fromkeys(opener, -self._push) if held or after_a_gap or self._lengths else {}
        if end.values[self._column] != goal.upper:
            return {}
        is_over = after_a_gap or end.sentence_ended
        return dict.fromkeys(opener, self._push) | dict.fromkeys(vocabulary.stops, -self._push * is_over)

    def _opener(self, above: str, line: str = "") -> list[int]:
        """The next token of the next item's marker, if the line holds a part of that and no more."""
        gauge, encode = self._goals[self._column].dial.gauge, self._vocabulary.encoder.encode_text
        assert gauge is not None
        marker = gauge.next_line(above)
        return encode(f"a\n{marker}")[len(encode(f"a\n{line}")) :][:1] if marker.startswith(line) else []

    def _is_due(self, prefixes: Sequence[Prefix], column: int) -> bool:
        """Whether this item has had enough of a length."""
        goal, start = self._goals[column], self._start(prefixes, column)
        whole, shares = goal.upper if goal.is_cap else goal.lower, self._items_left(prefixes[-1])
        wanted = (whole - start) / shares * (_LEAST_SHARE if shares > 1 else 1)
        return (prefixes[-1].values[column] or 0) - start >= wanted

    def _items_left(self, end: Prefix) -> float:
        """With this one."""
        return 1 + max(self._goals[self._column].lower - (end.values[self._column] or 0), 0)

    def _start(self, prefixes: Sequence[Prefix], column: int) -> float:
        """That count's value where this item began."""
        items, first = prefixes[-1].values[self._column], prefixes[-1]
        for prefix in reversed(prefixes):
            if prefix.values[self._column] != items:
                break
            first = prefix
        return first.values[column] or 0.0
