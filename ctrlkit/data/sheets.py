"""Rows of cells under a header: CSV, TSV, plain text and Excel workbooks."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from ctrlkit.data.records import MAX_BYTES, Record, Scope, as_records, check_size, choose_split
from ctrlkit.errors import CtrlkitError
from ctrlkit.libraries import Library

calamine = Library("python_calamine")

MAX_TITLE_ROWS = 20
_Row = tuple[int, str, list[str]]
"""Its number as a spreadsheet shows it, its place in words, and its cells."""


def workbook_records(path: Path, split: str | None, scope: Scope) -> Iterator[Record]:
    with ZipFile(path) as archive:
        check_size(str(path), size=sum(part.file_size for part in archive.infolist()))
    with calamine.load_workbook(path) as book:
        sheets = {title: book.get_sheet_by_name(title, load_merged_cells=False) for title in book.sheet_names}
    if filled := {title: sheet for title, sheet in sheets.items() if sheet.height}:
        sheet = choose_split(str(path), filled, split if len(filled) > 1 else None)
        # Excel keeps every number as a float, of which it shows 15 digits.
        grid = ([f"{c:.15g}" if isinstance(c, float) else str(c) for c in row] for row in sheet.iter_rows())
        rows = [(n, f"{path}, row {n}", cells) for n, cells in enumerate(grid, 1) if "".join(cells).strip()]
        yield from _records(rows, scope)


def text_records(name: str, lines: list[str], kind: str, scope: Scope) -> Iterator[Record]:
    first = next(filter(str.strip, lines), "")
    if kind == ".txt" and "\t" not in first and not all(map(scope.knows, re.split("[,;|]", first))):
        found = ((n, {scope.line_column: line.strip()}) for n, line in enumerate(lines, 1) if line.strip())
        return as_records(name, found, "line")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    delimiters = ",;\t|" if kind == ".csv" else "\t,;|"
    if declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n', first, re.IGNORECASE):
        delimiters, lines[lines.index(first)] = declared[1], "\n"
    headers = {each: _header(_rows(name, lines, delimiter=each), scope) for each in delimiters}
    delimiter = max(headers, key=lambda each: headers[each][0])
    *_, header = headers[delimiter][1]
    spaced = any(cell.startswith(" ") for cell in header[1:])
    quoted = _rows(name, lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    # Spreadsheets quote the cells of a TSV file, but in one made by joining with tabs a quote is text.
    joined = list(_rows(name, lines, delimiter="\t", quoting=csv.QUOTE_NONE)) if delimiter == "\t" else []
    body = [row for row in joined if row[0] >= headers[delimiter][1][0]]
    if not body or any(len(cells) != len(header) for *_, cells in body):
        return _records(list(quoted), scope)
    try:
        rows = list(quoted)
    except CtrlkitError:
        return _records(joined, scope)
    for _, place, cells in rows:
        if len(header) > 1 and "\n" in "".join(cells):
            raise CtrlkitError(
                f'{place}: a quote (") opens a cell that takes in the next lines, which also look like rows. '
                "Double the quote inside a quoted cell, or save the file as CSV."
            )
    return _records(rows, scope)


def _rows(name: str, lines: list[str], **dialect: Any) -> Iterator[_Row]:
    """The rows that hold something."""
    reader = csv.reader(lines, **dialect)
    number, place = 1, f"{name}, row 1"
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, place, cells
            number, line = number + 1, reader.line_num + 1
            place = f"{name}, row {number}" + f" (line {line})" * (line != number)
    except csv.Error:
        raise CtrlkitError(
            f"{place}: a quoted cell is not closed properly. "
            'Put the whole cell in quotes, and double each quote inside it ("").'
        ) from None


def _header(rows: Iterable[_Row], scope: Scope) -> tuple[tuple[int, ...], _Row]:
    """The row near the top that names the most known columns, after its score."""
    found: list[tuple[tuple[int, ...], _Row]] = []
    widest = 0
    for number, place, cells in islice(rows, MAX_TITLE_ROWS + 1):
        names = [cell.strip(' "') for cell in cells if cell.strip()]
        known, width = sum(map(scope.knows, names)), len(names)
        # Below a row as wide as its own, a cell that says "text" is data, not a header.
        if not found or known > 1 or (known and (width > widest or widest == 1)):
            found.append(((known, -number, width), (number, place, cells)))
            if known and width > 1:
                break
        widest = max(widest, width)
    return max(found, default=((), (0, "", [])))


def _records(rows: list[_Row], scope: Scope) -> Iterator[Record]:
    _, (top, place, header) = _header(rows, scope)
    header, rows = [cell.strip() for cell in header], [row for row in rows if row[0] > top]
    columns: dict[str, int] = {}
    for index, column in enumerate(header):
        if column and columns.setdefault(column, index) != index and scope.loads(column):
            raise CtrlkitError(f"{place}: there are two columns called '{column}'. Rename one.")
    named = max(columns.values(), default=0) + 1
    # A delimiter at the end of every row is a style. At the end of one, it means that a cell was split.
    padded = all(len(cells) > named and not any(map(str.strip, cells[named:])) for *_, cells in rows)
    for number, place, cells in rows:
        if not (padded or named <= len(cells) <= len(header)):
            remedy = "Quote each cell that holds the separator" if len(cells) > named else "Complete the row"
            raise CtrlkitError(
                f"{place}: the header has {len(header)} fields, but this row has {len(cells)} "
                f"(it starts with {cells[0][:30]!r}). {remedy}."
            )
        yield Record(number, place, {column: cells[index] for column, index in columns.items()})
