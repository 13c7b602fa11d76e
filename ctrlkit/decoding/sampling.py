"""From logits to a token."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK = 256


def sample(logits: Tensor, temperature: float, top_p: float, rng: random.Random) -> int:
    probabilities = ((logits - logits.max()) / max(temperature, 1e-6)).softmax(-1)
    if top_p < 1:
        ranked, tokens = probabilities.sort(descending=True)
        probabilities[tokens[int((ranked.cumsum(-1) < top_p).sum()) + 1 :]] = 0
    # Drawing a block of tokens first, then one in it, needs hundreds of random numbers, not one a token.
    blocks = torch.nn.functional.pad(probabilities, (0, -len(probabilities) % _BLOCK)).view(-1, _BLOCK)
    generator = np.random.default_rng(rng.getrandbits(64))
    block = _race(blocks.sum(-1), generator)
    return block * _BLOCK + _race(blocks[block], generator)


def _race(weights: Tensor, generator: np.random.Generator) -> int:
    """An index, drawn in proportion to its weight.

    Batches differ in their rounding. That changes a race only at a near tie between its two leaders, but it
    would move every boundary in a cumulative sum.
    """
    return int((weights.cpu().numpy() / generator.standard_exponential(len(weights))).argmax())


def sample_shortlist(shortlist: Sequence[tuple[int, float]], temperature: float, rng: random.Random) -> int:
    """Among the likeliest tokens only, by their regrets, so that a candidate stays fluent."""
    weights = [math.exp(-regret / temperature) for _, regret in shortlist]
    return rng.choices(shortlist, weights)[0][0]
