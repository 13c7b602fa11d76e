"""Rows from a file, a folder, a Hub id or Python objects."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ctrlkit.data.files import KINDS, file_records, kind_of
from ctrlkit.data.hub import dataset_records, load_split
from ctrlkit.data.records import MAX_ROWS, Record, Scope, Table, as_records, check_size
from ctrlkit.data.rows import Columns, Row
from ctrlkit.data.shapes import Need, Shape, scope_of
from ctrlkit.errors import CtrlkitError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

TABLE_ROWS = 1000
# A file's ending is letters only, since Hub names often end in a version such as "-2.5".
_HUB_ID = re.compile(r"(\w[\w.-]*)/(?!.*\.[A-Za-z][A-Za-z]+$)\w[\w.-]*", re.ASCII)


def read_rows(
    source: Source,
    columns: Columns | None = None,
    *,
    split: str | None = None,
    need: Need = "both",
    extras: bool = False,
) -> list[Row]:
    """Every row of `source`, in order. `need` says which of prompt and answer it must have."""
    columns = columns or Columns()
    table = next(iter(Reader(source, split, scope_of(columns, need, extras=extras))))
    return list(map(Shape(table, columns, need, extras).row, table.records))


def batched[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class Reader:
    """A source as one table or, if streamed, as a run of small ones. Each loop over it starts anew."""

    def __init__(self, source: Source, split: str | None, scope: Scope) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
        self._scope, self._records = scope, _open(self.name, source, split, scope)

    def __iter__(self) -> Iterator[Table]:
        """A table's columns are all those that have occurred by its end."""
        keys: dict[Any, Any] = {}
        records = None
        for records in batched(self._records(), TABLE_ROWS if self._scope.streamed else MAX_ROWS + 1):
            check_size(self.name, rows=len(records))
            for record in records:
                keys.update(record.cells)
            yield Table(self.name, [key for key in keys if isinstance(key, str)], records)
        if records is None:
            raise CtrlkitError(f"{self.name} is empty: it has no rows. Add some, or choose other data.")


def _open(name: str, source: Any, split: str | None, scope: Scope) -> Callable[[], Iterable[Record]]:
    if isinstance(source, str | os.PathLike):
        source = _find(source, split, scope)
        if isinstance(source, list):
            return lambda: chain.from_iterable(file_records(path, split, scope) for path in source)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise CtrlkitError(
            f"Can't read rows from a {type(source).__name__}. "
            "Pass a path, a Hub id, a list of dicts or one split of a data set."
        )
    if hasattr(source, "select_columns") and hasattr(source, "__len__"):
        return lambda: dataset_records(name, source, scope)
    items = list(islice(source, MAX_ROWS + 1))
    check_size(name, rows=len(items))
    return lambda: as_records(name, enumerate(items, 1))


def _find(source: str | os.PathLike[str], split: str | None, scope: Scope) -> Any:
    """The list of files, or the data set, that a name stands for."""
    location, config = os.path.expanduser(source), None
    if not os.path.exists(location) and (parts := re.fullmatch(r"(.{2,}):([^/\\]+)", location)):
        location, config = parts.groups()
    hub_id = _HUB_ID.fullmatch(location) if isinstance(source, str) else None
    if os.path.isdir(location) or (hub_id and not os.path.isdir(hub_id[1])):
        return load_split(location, config, split, scope, lambda path: kind_of(path) in KINDS)
    if config or not os.path.exists(location):
        raise CtrlkitError(f"The file '{source}' does not exist. Check it, or give a Hub id as owner/name.")
    # A build's one --split is for those of its sources that have splits.
    if split not in (None, "train") and not scope.streamed and kind_of(Path(location)) != ".xlsx":
        raise CtrlkitError(f"{source} is one file, so it has no split '{split}'. Leave out --split.")
    return [Path(location)]
