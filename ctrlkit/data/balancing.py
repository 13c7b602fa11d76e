"""Sampling weights that even out the attributes' ranges, and the range that the rows cover."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

BINS = 8
PAIR_BINS = 3
MAX_WEIGHT = 4.0
"""No row is seen more than about this many times as often as the average one."""


def _bins(positions: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    return np.minimum((positions * count).astype(np.int64), count - 1)


def balancing_weights(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weights of mean 1, for positions of shape (rows, attributes) between 0 and 1.

    Each attribute's range is evened out, and so is each pair's plane, which weakens the data's own
    correlations. Cells of the full joint range would be mostly empty beyond two or three attributes.
    """
    coarse = _bins(positions, PAIR_BINS).T
    groupings = [a * PAIR_BINS + b for a, b in combinations(coarse, 2)] + list(_bins(positions, BINS).T)
    weights = np.ones(len(positions))
    for _ in range(10):
        for cells in groupings:
            weights /= np.bincount(cells, weights)[cells]
            weights = np.clip(weights / weights.mean(), 1 / MAX_WEIGHT**2, MAX_WEIGHT)
    return weights / weights.mean()


def draw_rows(weights: NDArray[np.float64], count: int, seed: int) -> list[int]:
    """`count` row indices in random order, with each row as near to its share as whole numbers allow."""
    random = np.random.default_rng(seed)
    drawn: list[int] = []
    while len(drawn) < count:
        size = min(len(weights), count - len(drawn))
        order = random.permutation(len(weights))
        shares = np.cumsum(weights[order])
        points = (np.arange(size) + random.random()) / size * shares[-1]
        drawn += random.permutation(order[np.searchsorted(shares, points)]).tolist()
    return drawn


def covered_range(values: Sequence[float], bounds: tuple[float, float]) -> tuple[float, float]:
    """From the least value to the greatest, leaving out the ends of the bounds where rows are too few."""
    array = np.asarray(values, dtype=np.float64)
    cells = _bins((array - bounds[0]) / (bounds[1] - bounds[0]), 2 * BINS)
    counts = np.bincount(cells)
    enough = np.flatnonzero(counts >= min(5, int(counts.max()), 1 + len(array) // 100))
    inside = array[(cells >= enough[0]) & (cells <= enough[-1])]
    return float(inside.min()), float(inside.max())


def contrasting(positions: NDArray[np.float64], groups: Sequence[int], keep: int) -> list[int]:
    """Up to `keep` rows of each group: its rarest, then those that are rare and far from the ones kept."""
    rarity = balancing_weights(positions)
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    chosen = []
    for rows in members.values():
        distance = np.full(len(rows), np.sqrt(positions.shape[1]))
        for _ in range(min(keep, len(rows))):
            pick = int(np.argmax(distance * rarity[rows]))
            chosen.append(rows[pick])
            distance = np.minimum(distance, np.linalg.norm(positions[rows] - positions[rows[pick]], axis=1))
            distance[pick] = -1
    return chosen
