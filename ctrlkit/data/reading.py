"""Rows from a file, a folder, a Hub id or Python objects."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ctrlkit.data.files import TEXT_SUFFIXES, read_text_file
from ctrlkit.data.records import Table, Wanted, check_size, table_of
from ctrlkit.data.rows import Columns, Row
from ctrlkit.data.shapes import Need, Shape, usable_columns
from ctrlkit.errors import CtrlkitError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Letters only, since Hub names often end in a version such as "-2.5".
_FILE_ENDING = re.compile(r"\.[A-Za-z]{2,}$")
_USUAL_COLUMNS = Columns()


def read_rows(
    source: Source,
    columns: Columns = _USUAL_COLUMNS,
    *,
    split: str | None = None,
    need: Need = "both",
    extras: bool = False,
) -> list[Row]:
    """Every row of `source`, in order. `need` says which of prompt and answer it must have."""
    rows: list[Row] = []
    is_text = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in TEXT_SUFFIXES
    wanted = bool if extras and not is_text else usable_columns(columns)
    for table in read_tables(source, split, wanted):
        rows += map(Shape(table, columns, need, extras).row, table.records)
        check_size(table.name, rows=len(rows))
    return rows


def read_tables(source: Source, split: str | None, wanted: Wanted) -> list[Table]:
    if not isinstance(source, str | os.PathLike):
        return [_object_table(source, wanted)]
    typed = os.fspath(source)
    location, config = os.path.expanduser(typed), None
    if not os.path.exists(location) and (parts := re.fullmatch(r"(.{2,}):([^/\\]+)", location)):
        location, config = parts.groups()
    if os.path.isdir(location) or (isinstance(source, str) and is_hub_id(location)):
        from ctrlkit.data.hub import read_dataset

        return read_dataset(location, config, split, wanted)
    if config or not os.path.exists(location):
        raise CtrlkitError(
            f"The file '{typed}' does not exist. Check its path, or give a Hub id as owner/name."
        )
    if split not in (None, "train"):
        raise CtrlkitError(f"{typed} is one file, so it has no split '{split}'. Leave out --split.")
    try:
        return [_file_table(Path(location), wanted)]
    except OSError as error:
        raise CtrlkitError(
            f"Can't open {typed} ({error.strerror}). Check the file and your access."
        ) from error


def is_hub_id(location: str) -> bool:
    if not _HUB_ID.fullmatch(location) or _FILE_ENDING.search(location):
        return False
    return not os.path.isdir(location.partition("/")[0])


def _file_table(path: Path, wanted: Wanted) -> Table:
    if path.suffix.lower() in TEXT_SUFFIXES:
        return read_text_file(path, wanted)
    if path.suffix.lower() == ".parquet":
        from ctrlkit.data.hub import read_parquet

        return read_parquet(path, wanted)
    raise CtrlkitError(
        f"{path} is not a kind of file that ctrlkit reads. Save it as .jsonl, .json, .csv, .tsv or .parquet."
    )


def _object_table(source: Any, wanted: Wanted) -> Table:
    name = "The data"
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise CtrlkitError(
            f"Can't read rows from a {type(source).__name__}. "
            "Pass a path, a Hub id, a list of dicts or one split of a data set."
        )
    if hasattr(source, "select_columns") and hasattr(source, "__len__"):
        from ctrlkit.data.hub import dataset_table

        return dataset_table(name, source, wanted)
    return table_of(name, enumerate(source, 1))
