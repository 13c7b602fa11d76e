"""Rows drawn evenly from the bins. A row's language is checked only when its bin still needs one."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ctrlkit.core.terminal import progress
from ctrlkit.data.building.bins import Bins
from ctrlkit.data.building.evaluation_sets import HeldOut
from ctrlkit.data.building.filters import in_language
from ctrlkit.data.building.meter import Meter
from ctrlkit.data.building.pool import Ids, Pool

Quotas = Callable[[Sequence[int]], list[int]]
"""From the rows that each bin has, how many to take from it."""
Accept = Callable[[Ids], NDArray[np.bool_]]

PAPER_VALIDATION_ROWS = 1000


def uniform(sizes: Sequence[int], most: int | None = None) -> list[int]:
    """As many from each bin as the scarcest has. An empty bin is passed over."""
    filled = [size for size in sizes if size] or [0]
    each = min(filled) if most is None else min(*filled, -(-most // len(filled)))
    return [min(size, each) for size in sizes]


def levelled(sizes: Sequence[int], total: int) -> list[int]:
    """`total` rows, as evenly as possible: what a scarce bin lacks, the others make up."""
    level = bisect_right(range(max(sizes) + 1), total, key=lambda top: sum(min(s, top) for s in sizes)) - 1
    quotas = [min(size, level) for size in sizes]
    for place in [place for place, size in enumerate(sizes) if size > level][: total - sum(quotas)]:
        quotas[place] += 1
    return quotas


def draw(queues: Sequence[Ids], quotas: Quotas, accept: Accept, at_once: int) -> Ids:
    """The ids that filtering every queue and then taking its quota would give, for far fewer checks."""
    passed = [np.zeros(len(queue), bool) for queue in queues]
    checked, found = [0] * len(queues), [0] * len(queues)
    while True:
        sizes = [len(queue) - checked[i] + found[i] for i, queue in enumerate(queues)]
        wanted = quotas(sizes)
        short = [i for i in range(len(queues)) if found[i] < wanted[i]]
        if not short:
            return np.concatenate([queue[passed[i]][: wanted[i]] for i, queue in enumerate(queues)])
        # The scarcest bin goes first, since what it loses changes the others' quotas.
        i = min(short, key=sizes.__getitem__)
        part = slice(checked[i], checked[i] + min(wanted[i] - found[i], at_once))
        passed[i][part] = accept(queues[i][part])
        checked[i], found[i] = part.stop, found[i] + int(passed[i][part].sum())


class Selection:
    """The ids of `spared` validation rows, then those of the training rows that share no prompt with them."""

    def __init__(
        self, pool: Pool, bins: Bins, language: str, rows: int | None, spared: int | None, meter: Meter
    ) -> None:
        self._pool, self._language, self._meter, queues = pool, language, meter, pool.queues(bins)
        self._checked, self._foreign, self._shared = np.zeros((3, len(pool)), bool)
        with progress(None, "Checking the language", 0, "row", delay=1) as self._bar:
            if spared is None:
                most = min(rows or len(pool), 10 * PAPER_VALIDATION_ROWS)
                even = draw(queues, partial(uniform, most=most), self._in_language, meter.round)
                spared = max(1, min(len(even), most) // 10)
            quotas: Quotas = partial(levelled, total=spared)
            self.validation = draw(queues, quotas, self._in_language, meter.round)
            self._held_out = HeldOut(pool.rows(self.validation))
            rest = [queue[~np.isin(queue, self.validation)] for queue in queues]
            quotas = uniform if rows is None else partial(levelled, total=rows)
            self.train = draw(rest, quotas, self._is_trainable, meter.round)
        self.language_checks = int(self._checked.sum())
        shared, foreign = int(self._shared.sum()), int((self._foreign & ~self._shared).sum())
        self.dropped = {"prompt is in the validation set": shared, "another language": foreign}
        self.dropped["bin is full"] = len(pool) - len(self.train) - len(self.validation) - shared - foreign

    def _in_language(self, ids: Ids) -> NDArray[np.bool_]:
        if self._language != "any":
            new = ids[~self._checked[ids]]
            verdicts = self._meter.map(in_language, list(self._pool.rows(new)), self._language)
            self._checked[new], self._foreign[new] = True, np.logical_not(verdicts)
            self._bar.update(len(new))
        return ~self._foreign[ids]

    def _is_trainable(self, ids: Ids) -> NDArray[np.bool_]:
        self._shared[ids] = [row in self._held_out for row in self._pool.rows(ids)]
        free = ~self._shared[ids]
        free[free] = self._in_language(ids[free])
        return free
