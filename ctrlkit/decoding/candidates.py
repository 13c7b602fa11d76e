"""The tokens that guides may choose among. One that the model finds unlikely is never among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrlkit.decoding.vocabulary import Vocabulary

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
CANDIDATES = 32
_COMMITTED = 0.9
"""A model that is this sure to go on with its word is left to finish it."""


@dataclass(frozen=True)
class Candidates:
    """Those of several rows, flat, with each row's likeliest first."""

    rows: Ids
    tokens: Ids
    regrets: Floats
    """How far each one's logit falls short of its row's best."""
    stops: Flags
    """Which of them end the answer."""
    closes: Flags
    """Which of them end a sentence."""

    def of(self, rows: Sequence[int]) -> tuple[Candidates, Flags]:
        """Those of some rows, which are numbered afresh, and where they stand among all."""
        kept = np.bincount(rows, minlength=self.rows[-1] + 1)[self.rows] > 0
        numbers, tokens = np.searchsorted(rows, self.rows[kept]), self.tokens[kept]
        return Candidates(numbers, tokens, self.regrets[kept], self.stops[kept], self.closes[kept]), kept

    def regrets_of(self, row: int) -> dict[int, float]:
        own = slice(*self.rows.searchsorted([row, row + 1]))
        return dict(zip(self.tokens[own].tolist(), self.regrets[own].tolist(), strict=True))

    def first(self, values: Floats) -> Floats:
        """For each candidate, the value of its row's likeliest."""
        return values[np.searchsorted(self.rows, self.rows)]


class Place(NamedTuple):
    """Where an answer stands, and what its policy allows there."""

    inside_word: bool
    inside_character: bool
    takes_a_mark: bool
    sentence_ended: bool
    may_end_unmarked: bool
    may_end: bool
    counting: bool
    """Whether a count is near its target."""
    reach: float
    least_closing: float


class Logits(NamedTuple):
    """The logits of some tokens, a row for each answer."""

    tokens: Ids
    values: Floats

    def holds(self, tokens: Ids) -> Flags:
        """Sooner than `np.isin`, as its own tokens are in order."""
        return self.tokens.searchsorted(tokens) < self.tokens.searchsorted(tokens, "right")

    def best(self) -> tuple[Ids, Floats]:
        if not self.tokens.size:
            return np.zeros(len(self.values), np.int64), np.full(len(self.values), -np.inf)
        return self.tokens[self.values.argmax(1)], self.values.max(1)


def choose_candidates(
    places: Sequence[Place], vocabulary: Vocabulary, top: Logits, marks: Logits, lines: Logits, stops: Logits
) -> tuple[Candidates, Floats, Floats]:
    """Each row's likely tokens, best closing mark and end token; their logits; and its chance of an ending.

    A row in the middle of a word gets none, so that no word is cut, glued or invented to suit a dial.
    """
    at: Any = Place._make(map(np.array, zip(*places, strict=True)))
    (tokens, values), (mark_token, mark), (stop_token, stop) = top, marks.best(), stops.best()
    is_stop, is_mark, best = stops.holds(tokens), marks.holds(tokens), values[:, 0]
    least = best - at.reach

    # The end token may have been held back, but it still says how the model sees the text.
    peak = np.maximum(best, stop)
    weights = np.exp(values - peak[:, None]) * ~is_stop
    total = weights.sum(1) + np.exp(stop - peak)
    joins = vocabulary.joins(tokens) & at.inside_word[:, None]
    committed = ((weights * joins).sum(1) >= _COMMITTED * total) | at.inside_character
    unfinished = joins[:, 0] & (stop <= best)
    joins[:, 0] &= ~unfinished
    closing = np.exp(marks.values - peak[:, None]).sum(1) / total
    closable = at.takes_a_mark & ~unfinished & (closing > at.least_closing)
    allowed = (values >= least[:, None]) & ~is_stop & ~joins
    allowed &= ~is_mark | closable[:, None] | (values == best[:, None])
    needs_mark = at.counting & closable & ~(allowed & (tokens == mark_token[:, None])).any(1)

    # A count can stop on any finished sentence, or where the model would give a list its next line.
    ended = at.counting & at.sentence_ended
    unmarked = at.counting & at.may_end_unmarked & at.may_end & ~ended & ~unfinished
    wish = np.where(unmarked, np.maximum(stop, lines.best()[1]), stop)
    wish = np.where(ended, np.maximum(stop, (best + least) / 2), wish)
    wish = np.where(at.may_end, wish, np.minimum(wish, best))
    by_itself = at.may_end & ((stop >= best) | ~at.counting)
    may_stop = np.isfinite(stop) & (wish >= least) & (ended | unmarked | by_itself)

    row, column = np.nonzero(np.column_stack([allowed, needs_mark, may_stop]) & ~committed[:, None])
    chosen = np.column_stack([tokens, mark_token, stop_token])[row, column]
    # A mark was read before its penalty, and can't be likelier than the tokens that it failed to rank among.
    logits = np.column_stack([values, np.maximum(np.minimum(mark, values[:, -1]), least), wish])[row, column]
    closes = np.column_stack([is_mark & closable[:, None], closable, np.zeros_like(closable)])[row, column]
    ending = closing + (np.exp(lines.values - peak[:, None]).sum(1) + np.exp(stop - peak)) / total
    return Candidates(row, chosen, best[row] - logits, column == tokens.shape[1] + 1, closes), logits, ending
