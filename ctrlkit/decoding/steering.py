"""Guides at work. Each dial adds its own term to the logits of the model's likeliest tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ctrlkit.core.dial import Dial, Goal
from ctrlkit.core.tracker import Prefix, Tracker
from ctrlkit.decoding.candidates import Candidates, Floats
from ctrlkit.decoding.effects import Effects, place_of
from ctrlkit.decoding.facts import Facts
from ctrlkit.decoding.landing import Landing
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.model.forecast import Forecast
from ctrlkit.model.guide import Guide

_NEGLIGIBLE = 1e-7
_NEAR = 1 / 7
"""As a share of a count's grid. Further from its target, a forecast is mostly noise, and counts for less."""
_FAR_WEIGHT = 0.1
_CLOSE_ENOUGH = 0.15
"""In spreads. Nearer to its target than about this, a level stops caring."""
_FURTHEST = 4.0
_SETTLING = 16
"""In tokens. The value of a shorter text than this says little, so a usual answer's stands in for it."""
_OPENING = 10
"""In tokens. An answer's first words set its subject, so a level's push grows over them."""
_RECENT = 40
MOST_PUSH = 0.6
"""As a share of the reach."""


@dataclass(frozen=True)
class Reading:
    """One row's answer so far, as one dial sees it."""

    goal: Goal
    prefix: Prefix
    tracker: Tracker
    column: int
    """The dial's place among the tracker's values."""
    tokens: Sequence[int] = ()

    @property
    def value(self) -> float | None:
        return self.prefix.values[self.column]


class Steerer:
    def __init__(self, dial: Dial, guide: Guide, vocabulary: Vocabulary) -> None:
        self.dial, self.calibration, self._vocabulary = dial, guide.calibration, vocabulary
        self.forecast = Forecast(guide.tensors)

    def is_active(self, reading: Reading) -> bool:
        raise NotImplementedError

    def terms(self, readings: Sequence[Reading], probes: Tensor, candidates: Candidates) -> Floats:
        """What to add to each candidate's logit, at a strength of 1."""
        raise NotImplementedError

    def tokens_for(self, goal: Goal) -> int:
        """About how many tokens an answer needs to meet the goal."""
        return 0

    @property
    def tokens_a_unit(self) -> float:
        """For a count."""
        return self.calibration.typical / self.calibration.unit

    def weighed(self, terms: Floats) -> Floats:
        return self.calibration.strength * terms

    def _outputs(self, probes: Tensor, candidates: Candidates) -> Tensor:
        rows, tokens, regrets = map(
            torch.from_numpy, (candidates.rows, candidates.tokens, candidates.regrets)
        )
        return self.forecast(probes, rows, tokens, regrets.float())

    def _own_effects(self, readings: Sequence[Reading], candidates: Candidates) -> Floats:
        places = np.array([place_of(each.prefix) for each in readings])
        return self._effects(places[candidates.rows], candidates.tokens)

    @cached_property
    def _effects(self) -> Effects:
        assert self.dial.gauge is not None
        return Effects(self._vocabulary.encoder, self.dial.gauge)


class CountSteerer(Steerer):
    """Its term is the log of the chance of landing on the target."""

    def __init__(self, dial: Dial, guide: Guide, vocabulary: Vocabulary) -> None:
        super().__init__(dial, guide, vocabulary)
        self._landing = Landing(guide)

    def tokens_for(self, goal: Goal) -> int:
        amount = abs(goal.reachable[self.dial.direction > 0] - self.dial.trained[self.dial.direction < 0])
        return round(amount * self.tokens_a_unit)

    def is_active(self, reading: Reading) -> bool:
        return self._landing.slack(reading.goal, reading.value)[0] <= self._landing.horizon

    def terms(self, readings: Sequence[Reading], probes: Tensor, candidates: Candidates) -> Floats:
        landing, rows = self._landing, candidates.rows
        slacks, widths = np.array([landing.slack(each.goal, each.value) for each in readings]).T[:, rows]
        added = np.round(self._own_effects(readings, candidates) * self.dial.direction / landing.unit)
        left = slacks - added
        # A remembered effect can be wrong in context, which matters only within a token of the target.
        near = (np.bincount(rows, (left <= 1) & (slacks >= 0))[rows] > 0) & ~candidates.stops
        for index in np.flatnonzero(near).tolist():
            reading = readings[rows[index]]
            after = reading.tracker.extend(reading.prefix, [int(candidates.tokens[index])])[0]
            left[index] = landing.slack(reading.goal, after.values[reading.column])[0]
        # However far past the target an answer is, the nearest ending is the best.
        left = (left - np.minimum(slacks + 1, 0)).astype(np.int64)
        widths = np.minimum(widths, landing.places).astype(np.int64)
        stopping, going_on = landing.at_an_end(left, widths)
        chances = landing.chances(self._outputs(probes, candidates), left, widths)
        chances = np.where(
            candidates.stops, stopping, np.where(candidates.closes, stopping + going_on, chances)
        )
        weights = 1 / (1 + (np.maximum(slacks, 0) / (_NEAR * landing.places)) ** 2) + _FAR_WEIGHT
        return np.where(candidates.stops, weights.clip(1), weights) * np.log(chances + _NEGLIGIBLE)


class LevelSteerer(Steerer):
    """For any other attribute. Its term is how much nearer to the target a token is forecast to lead."""

    def __init__(self, dial: Dial, guide: Guide, vocabulary: Vocabulary) -> None:
        super().__init__(dial, guide, vocabulary)
        self._facts = Facts(vocabulary)

    def is_active(self, reading: Reading) -> bool:
        return bool(self._error(reading)) or reading.goal.lower == reading.goal.upper

    def terms(self, readings: Sequence[Reading], probes: Tensor, candidates: Candidates) -> Floats:
        assert self.dial.gauge is not None
        changes = self._outputs(probes, candidates)[:, 0].double().numpy()
        if not self.dial.gauge.slow:
            changes += self._own_effects(readings, candidates) / self.calibration.unit
        pairs = [(self._error(each), min((each.prefix.length + 1) / _OPENING, 1)) for each in readings]
        errors, weights = np.array(pairs).T[:, candidates.rows]
        distances = np.hypot(errors - changes, _CLOSE_ENOUGH)
        terms = weights * (candidates.first(distances) - distances)
        # Whichever word moves an attribute most would otherwise be said again and again.
        recent = np.full((len(readings), _RECENT), -1)
        for row, reading in zip(recent, readings, strict=True):
            row[: min(len(reading.tokens), _RECENT)] = reading.tokens[-_RECENT:]
        repeats = np.flatnonzero((recent[candidates.rows] == candidates.tokens[:, None]).any(1) & (terms > 0))
        terms[[i for i in repeats if self._vocabulary.starts_word(int(candidates.tokens[i]))]] = 0
        terms = self._facts.spare(terms, [each.prefix for each in readings], candidates)
        return np.where(candidates.stops, 0.0, terms)

    def weighed(self, terms: Floats) -> Floats:
        most = MOST_PUSH * self.calibration.reach
        return np.clip(super().weighed(terms), -most, most)

    def _error(self, reading: Reading) -> float:
        """How far the value has to move, in spreads."""
        goal, typical = reading.goal, self.calibration.typical
        trust = min(reading.prefix.length / _SETTLING, 1.0)
        value = typical if reading.value is None else typical + trust * (reading.value - typical)
        # A range has no tolerance, so the aim lies a little inside it.
        margin = min(self.dial.tolerance(goal.middle), (goal.upper - goal.lower) / 2)
        error = min(max(value, goal.lower + margin), goal.upper - margin) - value
        return min(max(error / self.calibration.unit, -_FURTHEST), _FURTHEST)


def steerer_for(dial: Dial, guide: Guide, vocabulary: Vocabulary) -> Steerer:
    return (CountSteerer if dial.direction else LevelSteerer)(dial, guide, vocabulary)
