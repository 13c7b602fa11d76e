"""From logits to a token."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrlkit.model.transfer import send

_BLOCK = 256


class Draw(NamedTuple):
    temperature: float
    top_p: float
    rng: random.Random


def sample(logits: Tensor, rows: Sequence[Draw]) -> list[int | None]:
    """A token for each row that has a temperature, with one transfer from the device."""
    draws = {row: each for row, each in enumerate(rows) if each.temperature}
    drawn = dict(zip(draws, _sample(logits, draws), strict=True)) if draws else {}
    return [drawn.get(row) for row in range(len(rows))]


def _sample(logits: Tensor, draws: Mapping[int, Draw]) -> list[int]:
    size, device = logits.shape[-1], logits.device
    settings = [[max(each.temperature, 1e-6), each.top_p] for each in draws.values()]
    temperatures, top_ps = send(np.array(settings, np.float32), device).split(1, 1)
    own = logits.index_select(0, send(list(draws), device))
    probabilities = own.sub_(own.amax(-1, keepdim=True)).div_(temperatures).softmax(-1)
    if cut := [place for place, each in enumerate(draws.values()) if each.top_p < 1]:
        places = send(cut, device)
        probabilities[places] = _nucleus(probabilities[places], top_ps[places])

    # Drawing a block of tokens first, then one in it, needs hundreds of random numbers, not one a token.
    blocks = torch.nn.functional.pad(probabilities, (0, -size % _BLOCK)).unflatten(1, (-1, _BLOCK))
    generators = (np.random.default_rng(each.rng.getrandbits(64)) for each in draws.values())
    times = np.array([each.standard_exponential(blocks.shape[1] + _BLOCK) for each in generators], np.float32)
    outer, inner = send(times, device).split([blocks.shape[1], _BLOCK], 1)
    block = _race(blocks.sum(-1), outer)
    tokens = block * _BLOCK + _race(blocks[torch.arange(len(draws), device=device), block], inner)
    return tokens.tolist()


def _nucleus(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    count = size = probabilities.shape[-1]
    if probabilities.is_cpu:
        # Sorting is slow there, and tokens this unlikely can't all together make up the part that is cut.
        count = int((probabilities >= (1 - top_ps) / size).sum(-1).max())
    ranked, tokens = probabilities.topk(count)
    last = (ranked.cumsum(-1) < top_ps).sum(-1, keepdim=True)
    ranked *= torch.arange(count, device=ranked.device) <= last
    return probabilities.zero_().scatter_(1, tokens, ranked)


def _race(weights: Tensor, times: Tensor) -> Tensor:
    """An index for each row, drawn in proportion to its weight, given exponentially distributed times.

    Batches differ in their rounding. That changes a race only at a near tie between its two leaders, but it
    would move every boundary in a cumulative sum.
    """
    return (weights / times).argmax(-1)


def sample_shortlist(shortlist: Sequence[tuple[int, float]], temperature: float, rng: random.Random) -> int:
    """Among the likeliest tokens only, by their regrets, so that a candidate stays fluent."""
    weights = [math.exp(-regret / temperature) for _, regret in shortlist]
    return rng.choices(shortlist, weights)[0][0]
