"""A guide's thresholds, and its strength, which is measured on answers that its forecast never saw.

Models differ in how sharp their logits are. So what is fixed is the price: how much likelihood a dial may
spend on a token. The strength that spends it is found for each model and dial.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ctrlkit.controlled import ControlledModel
from ctrlkit.core.dial import Dial, Goal
from ctrlkit.core.messages import Messages, user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.core.tracker import Tracker
from ctrlkit.decoding.candidates import Candidates, Floats
from ctrlkit.decoding.statement import in_words
from ctrlkit.decoding.steering import MOST_PUSH, Reading, steerer_for
from ctrlkit.decoding.vocabulary import Vocabulary, ends_inside_word
from ctrlkit.model.conditioning import with_instructions
from ctrlkit.model.guide import Calibration, Guide
from ctrlkit.training.guide.labels import Answer
from ctrlkit.training.guide.lessons import ANSWER_TOKENS
from ctrlkit.training.guide.recording import Recording

COUNT_PRICE = 1.9
"""In nats a token, over the last few tokens before a count's target."""
LEVEL_PRICE = 0.9
"""In nats a token, while any other attribute is far from its target."""
_STRENGTHS = np.geomspace(1, 256, 65)
_FINE_UNIT = 3
_LAST_STRETCH = 0.1
_POSITIONS = 2000
_LEAST_REACH = 4.0
TRIALS = 10
_HEEDED = 0.5
"""The share of the asked difference that answers must show."""
_MOST_OVERSTATED = 2.0
_DAUNTING, _MANAGEABLE = 5000, 1100
"""In tokens."""


class Heeding(NamedTuple):
    """The fields of a `Calibration` that say how a target is put in words."""

    stated: bool = False
    modest: float = 0.0
    overstatement: float = 1.0


def thresholds(recordings: Sequence[Recording], answers: Sequence[Answer]) -> Calibration:
    """Those that depend on the model alone. No forecast is involved, so every answer can count."""
    depth = torch.cat([each["candidate_regrets"][:, -1] for each in recordings]).quantile(0.75)
    closing = [found for each in answers for end in each.ends if (found := each.closing[end - 1]) > 0]
    # However sure a model usually is, a mark with a fair chance is never in doubt.
    rare, usual = np.minimum(np.quantile(closing or [0.5], [0.02, 0.2]), [0.05, 0.5]).tolist()
    return Calibration(1.0, max(float(depth), _LEAST_REACH), rare, usual, False, 1.0, 1.0)


def strength(
    dial: Dial,
    guide: Guide,
    vocabulary: Vocabulary,
    recordings: Sequence[Recording],
    answers: Sequence[Answer],
) -> float:
    """The least that spends the price, when each held-out token is steered toward a random target."""
    assert dial.gauge is not None
    steerer, calibration, rng = steerer_for(dial, guide, vocabulary), guide.calibration, random.Random(0)
    readings, places = [], []
    for index, answer in enumerate(answers):
        tracker = Tracker(vocabulary.encoder, [dial.gauge], answer.prompt)
        for position, prefix in enumerate(tracker.extend(tracker.start(), answer.tokens[:-1]), 1):
            likeliest = recordings[index]["candidates"][position, :1].numpy()
            if prefix.values[0] is None or (ends_inside_word(prefix.raw) and vocabulary.joins(likeliest)[0]):
                continue
            if dial.direction:
                stretch = max(1, round(_LAST_STRETCH * guide.tensors["grid"].shape[1]))
                target = prefix.values[0] + dial.direction * calibration.unit * rng.randint(
                    stretch > 1, stretch
                )
            else:
                target = prefix.values[0] + calibration.unit * rng.choice([-2, 2])
            readings.append(Reading(Goal(dial, target, target), prefix, tracker, 0))
            places.append((index, position))
    if not (places := places[:_POSITIONS]):
        return 1.0
    states, tokens, regrets = (
        torch.stack([recordings[index][name][position] for index, position in places])
        for name in ("states", "candidates", "candidate_regrets")
    )
    allowed = (regrets.numpy() <= calibration.reach) & ~vocabulary.joins(tokens.numpy())
    allowed[:, 0] = True
    rows, never = allowed.nonzero()[0], np.zeros(allowed.sum(), bool)
    candidates = Candidates(rows, tokens.numpy()[allowed], regrets.double().numpy()[allowed], never, never)
    terms = steerer.terms(readings[:_POSITIONS], states.float(), candidates)

    def spent(tried: float) -> float:
        steerer.calibration = replace(calibration, strength=tried)
        scores: Floats = np.full(allowed.shape, -np.inf)
        scores[allowed] = steerer.weighed(terms) - candidates.regrets
        return float(regrets.numpy()[np.arange(len(scores)), scores.argmax(1)].mean())

    prices = np.array([spent(each) for each in _STRENGTHS])
    # Where a unit takes many tokens, few of them matter, and a price paid on each would buy only noise.
    price = COUNT_PRICE * min(_FINE_UNIT / calibration.typical, 1) if dial.direction else LEVEL_PRICE
    # A dial that few tokens can move never spends its price, and gains nothing past its plateau.
    wanted = min(price, 0.7 * prices.max())
    # Landing, or a quarter of a spread toward the target, has to be worth any token within reach.
    return max(
        float(_STRENGTHS[(prices >= wanted).argmax()]),
        calibration.reach * (2 / 3 if dial.direction else 4 * MOST_PUSH),
    )


def most_stated(
    model: ControlledModel, prompts: Sequence[Messages], dial: Dial, calibration: Calibration
) -> float | None:
    """Asked for thousands of words, some models apologise and stop. They are asked for fewer."""
    if not (calibration.stated and dial.direction and calibration.typical < _FINE_UNIT):
        return None
    least, a_token = dial.trained[dial.direction < 0], dial.direction * calibration.unit / calibration.typical
    told = [in_words(dial, dial.snap(float(f"{least + _DAUNTING * a_token:.1g}")))]
    requests = [
        Request(with_instructions(each, told), decoding="plain", max_tokens=ANSWER_TOKENS) for each in prompts
    ]
    answers = list(model.generate_each(requests))
    stops = any(isinstance(each, Result) and each.finish_reason == "stop" for each in answers)
    return least + _MANAGEABLE * a_token if stops else None


def heeded(
    model: ControlledModel, prompts: Sequence[Messages], ends: Sequence[tuple[Dial, float, float]]
) -> list[Heeding]:
    """For each dial, what asking in words for a low and a high value does to the model's answers."""
    requests = [
        Request(
            with_instructions(prompt, [in_words(dial, value)]), decoding="plain", max_tokens=ANSWER_TOKENS
        )
        for dial, *values in ends
        for prompt in prompts
        for value in values
    ]
    texts = iter([each.text if isinstance(each, Result) else "" for each in model.generate_each(requests)])
    verdicts = []
    for dial, low, high in ends:
        assert dial.gauge is not None
        asked = [user_text(prompt) for prompt in prompts for _ in (low, high)]
        values = np.array([dial.gauge.measure_prefix(next(texts), each, None)[0] for each in asked], float)
        shares = np.nan_to_num(np.diff(values.reshape(-1, 2))[:, 0] / ((high - low) or np.inf))
        stated = bool(np.median(shares) >= _HEEDED and np.mean(shares > 0) >= 0.8)
        written = np.median(np.nan_to_num(values[1::2] - low)) / ((high - low) or np.inf)
        overstatement = 1 / float(np.clip(written, 1 / _MOST_OVERSTATED, 1))
        verdicts.append(Heeding(stated, low, overstatement) if stated and dial.direction else Heeding(stated))
    return verdicts
