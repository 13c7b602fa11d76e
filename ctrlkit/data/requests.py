"""What a row's other columns ask for: one named after a dial or an option sets it, and the rest come back."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from ctrlkit.core.messages import as_prompt
from ctrlkit.core.request import Request, Result
from ctrlkit.data.records import plain_name
from ctrlkit.data.rows import Row
from ctrlkit.errors import CtrlkitError

OPTIONS = [each.name for each in fields(Request) if each.name not in ("prompt", "controls")]
_RESULT_KEYS = {each.name for each in fields(Result)} | {"ending", "looping"}


def row_request(row: Row, index: int, template: Request, dials: Sequence[str]) -> Request:
    options = named_cells(row, OPTIONS)
    for column, cell in row.extras.items():
        # A stop string's spaces and capitals matter.
        if plain_name(column) == "stop" and cell:
            options["stop"] = cell
    options.setdefault("seed", None if template.seed is None else template.seed + index)
    if options.get("clamp", False) not in (True, False):
        raise CtrlkitError(f"clamp is {options['clamp']!r}, but must be true or false.")
    controls = {**template.controls, **named_cells(row, dials), **(row.controls or {})}
    return replace(template, prompt=as_prompt(row.messages), controls=controls, **options)


def named_cells(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """The values of the columns with these names. An empty cell sets nothing."""
    cells = {plain_name(column): value for column, value in row.extras.items()}
    return {name: v for name in names if (v := _value(cells.get(plain_name(name)))) not in (None, "")}


def with_columns(record: Mapping[str, Any], row: Row, dials: Sequence[str]) -> dict[str, Any]:
    """A result after its row's columns. One that has a result field's name becomes `input_NAME`."""
    targets, cells = set(map(plain_name, dials)), {}
    for column, value in row.extras.items():
        name = column
        while name in _RESULT_KEYS or (name != column and name in row.extras):
            name = f"input_{name}"
        if plain_name(column) not in targets:
            cells[name] = value
    return cells | dict(record)


def _value(cell: Any) -> Any:
    """A table's cells are text, and a column with gaps often has its whole numbers saved as 50.0."""
    if isinstance(cell, str):
        cell = cell.strip().lower()
        with suppress(ValueError):
            cell = json.loads(cell)
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
