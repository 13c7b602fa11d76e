"""What a guide learns to forecast at each token of an answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.attributes.sentences import ends_on_list_item
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial
from ctrlkit.core.tracker import Prefix, Tracker
from ctrlkit.decoding.effects import carried
from ctrlkit.decoding.policy import Draft
from ctrlkit.training.guide.recording import Recording

_MOST_PLACES = 256
_DENSE_KNOTS = 8
_KNOT_GROWTH = 1.25
_NEAR_WEIGHT = 6.0
_DISCOUNT = 0.85
_TEMPER = (3.0, 0.8)
"""A shift and a scale of the log-odds of an ending: a guide can take one that is only fairly likely."""
_SHORT = 3.0


@dataclass(frozen=True)
class Answer:
    """An answer, with how the model saw it. Position i lies after i tokens."""

    prompt: str
    tokens: list[int]
    ends: list[int]
    """The positions where its sentences end."""
    closing: NDArray[np.float32]
    """At each position, the model's probability of ending the sentence there."""

    @classmethod
    def of(cls, prompt: str, recording: Recording, encoder: ChatEncoder) -> Answer:
        tokens, closers, tracker = (
            recording["tokens"].tolist(),
            recording["closers"],
            Tracker(encoder, [], prompt),
        )
        prefixes = [start := tracker.start(), *tracker.extend(start, tokens)]
        ends, closing = [], np.zeros(len(prefixes), np.float32)
        for i, (mark, line, stop) in enumerate(closers[1:].tolist(), 1):
            here = prefixes[i]
            if bool(recording["ended"]) if i == len(tokens) else _ends_here(*prefixes[i - 1 : i + 2]):
                ends.append(i)
                closing[i] = 1
            elif not here.sentence_ended and mark + line + stop > 1e-5:
                closing[i] = mark * Draft([], [here]).takes_a_mark
                if here.text[-1:] not in ",:;-" and ends_on_list_item(here.text[-800:]):
                    closing[i] += line + stop
        return cls(prompt, tokens, ends, closing)

    @property
    def sentences(self) -> list[tuple[int, int]]:
        """Where each starts and ends. The last may have been cut off by the token limit."""
        return list(pairwise(sorted({0, *self.ends, len(self.tokens)})))


def _ends_here(before: Prefix, here: Prefix, after: Prefix) -> bool:
    following = after.raw[len(here.raw) :] if not here.raw[-1:].isspace() else " "
    return here.sentence_ended and here.text != before.text and following[:1].isspace()


class CountLabels:
    """At each amount that a sentence may yet add: whether the model would end it there, and if it could.

    The model's own probability of a closing mark stands in for the one place where the text did end. It says
    far more, and it is about this model's sentences, not the data's.
    """

    def __init__(self, dial: Dial, answers: Sequence[Answer], encoder: ChatEncoder) -> None:
        totals = [dial.direction * _values(dial, each, encoder) for each in answers]
        sentences = np.concatenate(
            [np.diff(t[[0, *each.ends]]) for t, each in zip(totals, answers, strict=True)]
        )
        adding = sentences[sentences > 0]
        longest = float(np.quantile(adding, 0.995)) if len(adding) else dial.span / 8
        finest = dial.step or longest / 48
        self.unit = finest * math.ceil(longest / finest / _MOST_PLACES)
        added = max(sum(float(total[-1] - total[0]) for total in totals) / self.unit, 1.0)
        self.typical = sum(len(each.tokens) for each in answers) / added
        places = math.ceil(longest / self.unit) + 3
        self.grid = _grid(places)
        self.outputs, self.scale = 2 * len(self.grid), 1.0
        lengths = _sentence_lengths(np.round(sentences / self.unit).astype(np.int64), places)
        self.tensors = {"grid": self.grid, "sentences": lengths}

        closings, lefts = [], []
        for answer, total in zip(answers, totals, strict=True):
            counted = np.maximum.accumulate(np.round((total - total[0]) / self.unit).astype(np.int64))
            for start, end in answer.sentences:
                counts, closing = (
                    counted[start + 1 : end + 1] - counted[start + 1],
                    answer.closing[start + 1 : end + 1],
                )
                line = np.zeros(counts[-1] + places, np.float32)
                # The last position is certain only because its mark has been written.
                doubtful = len(counts) - (end in answer.ends and len(counts) > 1 and counts[-1] == counts[-2])
                np.maximum.at(line, counts[:doubtful], closing[:doubtful])
                ahead = np.lib.stride_tricks.sliding_window_view(line, places)[counts]
                # A chance that has been passed over, as before a comma, is no longer ahead.
                ahead[:, 0] = closing
                for i in reversed(np.flatnonzero(np.diff(counts[:doubtful]) == 0)):
                    ahead[i, 0] = max(ahead[i : i + 2, 0])
                closings.append(ahead.astype(np.float16))
                lefts.append(counts[-1] - counts)
        self._closing, self._left = (torch.from_numpy(np.concatenate(each)) for each in (closings, lefts))
        self._places = torch.arange(places)
        self._weights = 1 + (_NEAR_WEIGHT - 1) * torch.exp(-16 * self._places / places)

    def loss(self, outputs: Tensor, positions: Tensor) -> Tensor:
        would = self._closing[positions].float()
        could = ((would.logit(1e-7) + _TEMPER[0]) * _TEMPER[1]).sigmoid()
        errors = binary_cross_entropy_with_logits(
            outputs.unflatten(1, (2, -1)) @ self.grid, torch.stack([would, could], 1), reduction="none"
        )
        return (errors.sum(1) * self._weights * (self._places <= self._left[positions, None])).sum(1).mean()


class LevelLabels:
    """How the value will move over the next few tokens, when the sentence follows a neutral text."""

    def __init__(self, dial: Dial, answers: Sequence[Answer], encoder: ChatEncoder) -> None:
        assert dial.gauge is not None
        self.outputs, self.tensors = 1, dict[str, Tensor]()
        texts, prompts = [encoder.decode(each.tokens) for each in answers], [each.prompt for each in answers]
        values = [value for value in _whole_values(dial.gauge, texts, prompts) if value is not None] or [
            dial.bounds[0]
        ]
        self.typical, self.unit = float(np.median(values)), max(float(np.std(values)), dial.span / 20)
        futures = []
        for answer in answers:
            tracker = Tracker(encoder, [dial.gauge], answer.prompt)
            start, changes = carried(tracker, encoder), []
            for begin, end in answer.sentences:
                lead = [] if begin else encoder.encode_text("\n")
                prefixes = [start, *tracker.extend(start, lead + answer.tokens[begin:end])[len(lead) :]]
                moves = np.diff(_filled([prefix.values[0] for prefix in prefixes]))
                changes.append(np.full(len(moves), moves.sum()) if dial.gauge.slow else moves)
            futures.append(
                np.concatenate(changes) if dial.gauge.slow else _discounted(np.concatenate(changes))
            )
        self._futures = torch.from_numpy(np.concatenate(futures) / self.unit).float()
        self.scale = float(self._futures.std()) or 1.0

    def loss(self, outputs: Tensor, positions: Tensor) -> Tensor:
        return (outputs[:, 0] - self._futures[positions] / self.scale).square().mean()


def _whole_values(gauge: Gauge, texts: list[str], prompts: list[str]) -> list[float | None]:
    """An answer that the model began may be too short to have a value."""
    if gauge.slow:
        return gauge.measure_all(texts, prompts)
    return [gauge.measure_prefix(text, prompt, None)[0] for text, prompt in zip(texts, prompts, strict=True)]


def _values(dial: Dial, answer: Answer, encoder: ChatEncoder) -> NDArray[np.float64]:
    assert dial.gauge is not None
    tracker = Tracker(encoder, [dial.gauge], answer.prompt)
    start = tracker.start()
    return _filled([prefix.values[0] for prefix in (start, *tracker.extend(start, answer.tokens))])


def _filled(values: list[float | None]) -> NDArray[np.float64]:
    """Where the text has no value, it has the nearest one before, or else the first."""
    latest = next((value for value in values if value is not None), 0.0)
    return np.array([latest := latest if value is None else value for value in values], np.float64)


def _discounted(changes: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each token, the changes after its own, which decoding measures for itself."""
    futures = np.zeros(len(changes))
    for i in reversed(range(len(changes) - 1)):
        futures[i] = _DISCOUNT * (changes[i + 1] + futures[i + 1])
    return futures


def _grid(places: int) -> Tensor:
    """Each place as a blend of its two nearest knots, which lie close together where precision matters."""
    knots = list(range(min(places, _DENSE_KNOTS + 1)))
    while knots[-1] < places - 1:
        knots.append(math.ceil(knots[-1] * _KNOT_GROWTH))
    return torch.tensor(
        np.array([np.interp(range(places), knots, each) for each in np.eye(len(knots))])
    ).float()


def _sentence_lengths(lengths: NDArray[np.int64], places: int) -> Tensor:
    counts = np.bincount(lengths.clip(0, places - 1), minlength=places) + 0.1
    # Padding with a tiny last sentence is no way to land.
    return torch.tensor(
        counts
        * np.minimum(np.arange(places) / max(np.median(lengths) if len(lengths) else 1, 1), 1) ** _SHORT
    ).float()
