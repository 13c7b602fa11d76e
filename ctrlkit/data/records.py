"""Records as their source holds them, before any column has a meaning."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ctrlkit.errors import CtrlkitError

MAX_ROWS = 2_000_000
MAX_BYTES = 2**30


class Record(NamedTuple):
    number: int
    place: str
    cells: Mapping[str, Any]


class Table(NamedTuple):
    name: str
    columns: list[str]
    records: list[Record]


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """A name without the differences that people don't mean: case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", column.strip()).casefold()


@dataclass
class Scope:
    """What a command takes from one source, and how much of it."""

    names: set[str]
    """The columns that could be used. They mark a header, and spare loading the others."""
    line_column: str
    """What a line of plain text is."""
    extras: bool = False
    streamed: bool = False
    size: int = 0

    def knows(self, column: str) -> bool:
        return plain_name(column) in self.names

    def loads(self, column: str) -> bool:
        return self.extras or self.knows(column)

    def check(self, name: str, *, rows: int = 0, size: int = 0) -> None:
        """Counts `size` more bytes toward the limits, which a streamed source doesn't have."""
        self.size += size
        if not self.streamed:
            check_size(name, rows=rows, size=self.size)


def check_size(name: str, *, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or size > MAX_BYTES:
        limit = f"{MAX_ROWS:,} rows" if rows > MAX_ROWS else f"{MAX_BYTES / 2**30:g} GiB"
        raise CtrlkitError(f"{name} is over the limit of {limit}. Use a sample of it.")


def as_records(name: str, items: Iterable[tuple[int, Any]], unit: str = "row") -> Iterator[Record]:
    for number, cells in items:
        if not isinstance(cells, Mapping):
            raise CtrlkitError(
                f"{name}, {unit} {number}: this is not an object with named fields. "
                'Write it like {"prompt": "...", "answer": "..."}.'
            )
        yield Record(number, f"{name}, {unit} {number}", cells)


def choose_split(name: str, splits: Mapping[str, Any], split: str | None) -> Any:
    chosen = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if chosen not in splits:
        names = ", ".join(map(str, splits))
        raise CtrlkitError(f"{name} has no split '{chosen}'. Choose one with --split: {names}.")
    return splits[chosen]
