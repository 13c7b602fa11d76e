"""The rows that a build chooses from. Their text waits on disk, and only a few numbers stay in memory."""

import hashlib
import json
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ctrlkit.data.building.bins import Bins, Values
from ctrlkit.data.building.evaluation_sets import HeldOut
from ctrlkit.data.building.filters import is_coding
from ctrlkit.data.building.meter import Meter
from ctrlkit.data.building.sources import Dropped
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.reading import batched
from ctrlkit.data.rows import Row

Ids = NDArray[np.int64]


class Pool:
    """Rows that passed every filter but the slow one for language, by id from 0."""

    def __init__(self, database: sqlite3.Connection, seed: int, coding_filter: str) -> None:
        self.dropped: Counter[str] = Counter()
        self._seed, self._coding_filter = seed, coding_filter
        self._values, self._ranks = array("d"), array("Q")
        self._database = database
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32000;"
            "CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE kept (id INTEGER PRIMARY KEY, text TEXT);"
        )

    def __len__(self) -> int:
        return len(self._values)

    @property
    def values(self) -> Values:
        return np.array(self._values)

    def rows(self, ids: Iterable[int]) -> Iterator[Row]:
        for each in ids:
            [text] = self._database.execute("SELECT text FROM kept WHERE id = ?", [int(each)]).fetchone()
            yield Row(*json.loads(text))

    def queues(self, bins: Bins) -> list[Ids]:
        """Each bin's ids, in a random order that depends only on the seed and the rows' own text."""
        order = np.argsort(self._ranks, kind="stable")
        places = bins.index(self.values[order])
        return [order[places == place] for place in range(bins.count)]

    def add(self, items: Iterable[Row | Dropped], held_out: HeldOut, meter: Meter) -> int:
        """Returns how many were read."""
        before = len(self) + self.dropped.total()
        for batch in batched(self._screened(items, held_out), meter.round):
            values = meter.measure([row for row, _, _ in batch])
            for (_, text, digest), value in zip(batch, values, strict=True):
                if value is None or not meter.lower <= value <= meter.upper:
                    self.dropped["no value" if value is None else "outside the bounds"] += 1
                    continue
                self._database.execute("INSERT INTO kept VALUES (?, ?)", [len(self), text])
                self._values.append(value)
                self._ranks.append(int.from_bytes(digest[:8]))
        return len(self) + self.dropped.total() - before

    def _screened(
        self, items: Iterable[Row | Dropped], held_out: HeldOut
    ) -> Iterator[tuple[Row, str, bytes]]:
        for row in items:
            if isinstance(row, Dropped):
                self.dropped[row] += 1
            elif not answer_text(row):
                self.dropped["no answer"] += 1
            elif row in held_out:
                self.dropped["prompt is in an evaluation set"] += 1
            elif is_coding(row, self._coding_filter):
                self.dropped["coding keyword"] += 1
            else:
                text = json.dumps([row.messages, answer_text(row)])
                digest = hashlib.blake2b(f"{self._seed}{text}".encode(), digest_size=16).digest()
                if self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest]).rowcount:
                    yield row, text, digest
                else:
                    self.dropped["duplicate"] += 1
