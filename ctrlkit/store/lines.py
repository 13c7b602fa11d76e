"""Files that hold a record on each line."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Journal:
    """Records saved as they arrive, for a resumed command to find. With no path, they are only remembered."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.records: list[Any] = []
        if path and path.exists():
            with path.open("r+b") as file:
                # A kill or a full disk can leave half a line at the end.
                lines = [line for line in file if line.endswith(b"\n")]
                file.truncate(sum(map(len, lines)))
            self.records = [json.loads(line) for line in lines]

    def add(self, record: Any) -> None:
        if self._path:
            with self._path.open("ab") as file:
                file.write(json.dumps(record).encode() + b"\n")
        self.records.append(record)


def read_lines(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as file:
        yield from (json.loads(line) for line in file if line.strip())


def write_lines(path: Path, records: Iterable[Any]) -> int:
    """Returns how many there were."""
    count = 0
    # Half a surrogate pair has no UTF-8, and its escape is the same text in JSON.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for record in records:
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
            count += 1
    return count


def write_table(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """CSV or TSV by the file's name, with the BOM that tells a spreadsheet that it is UTF-8."""
    columns = list({key: None for record in records for key in record})
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=DELIMITERS[path.suffix.lower()], quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(cell, columns))
        writer.writerows([cell(record.get(key)) for key in columns] for record in records)


def cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
