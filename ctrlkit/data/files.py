"""A file's records, by its ending. No type is guessed, so "null", "NA" and "007" stay text."""

import bz2
import gzip
import json
import lzma
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ctrlkit.data.cells import parse_float
from ctrlkit.data.hub import parquet_records
from ctrlkit.data.records import MAX_BYTES, Record, Scope, as_records, check_size
from ctrlkit.data.sheets import text_records, workbook_records
from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.libraries import Library

chardet = Library("chardet")

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# These are looked for only to be refused: on a short file, a guess among them is often wrong.
_RIVALS = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "gbk", "mac-roman")
_HEAD_BYTES = 2**20
# Files joined with `cat` keep each one's byte order mark.
_SPACE = re.compile(r"[\s\ufeff]*")


def kind_of(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in _OPENERS else path.name).suffix.lower()


def file_records(path: Path, split: str | None, scope: Scope) -> Iterator[Record]:
    name, kind = str(path), kind_of(path)
    if kind not in KINDS:
        raise CtrlkitError(f"{name} is not a kind of file that ctrlkit reads. Use {', '.join(KINDS)}.")
    with explaining(f"Can't read {name}", f"Check that it is a whole {kind} file, and your access."):
        if kind == ".parquet":
            yield from parquet_records(path, scope)
        elif kind == ".xlsx":
            yield from workbook_records(path, split, scope)
        elif "json" in kind:
            yield from _json_records(name, _lines(path, scope, scope.streamed), scope)
        else:
            yield from text_records(name, list(_lines(path, scope, False)), kind, scope)


def _lines(path: Path, scope: Scope, streamed: bool) -> Iterator[str]:
    name, opener = str(path), _OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if not streamed:
            # Seeking finds a compressed file's true size without holding it, or unpacking past the limit.
            check_size(name, size=file.seek(MAX_BYTES) + len(file.read(1)))
            scope.check(name, size=file.seek(0, os.SEEK_END))
    try:
        with opener(path, "rt", encoding=_encoding(head)) as file:
            yield from iter(partial(file.readline, MAX_BYTES + 1), "")
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20].decode(error.encoding, "replace")
        raise CtrlkitError(
            f'{name} is not UTF-8 text, near {near!r}. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None


def _encoding(head: bytes) -> str:
    """UTF-8, unless another encoding that we read is about as likely as any."""
    options = {"include_encodings": ("ascii", *_ENCODINGS, *_RIVALS), "compat_names": False}
    guesses = chardet.detect_all(head, ignore_threshold=True, max_bytes=_HEAD_BYTES, **options)
    likely = [each["encoding"] for each in guesses if each["confidence"] >= 0.8 * guesses[0]["confidence"]]
    found = next((each for each in likely if each in _ENCODINGS), "utf-8")
    # One damaged byte makes UTF-8 pass for Windows-1252, which would garble its accents and quotes.
    damaged = found == "cp1252" and re.search(rb"\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6]", head)
    return "utf-8" if damaged else found


def _json_values(name: str, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its first line. This reads JSON and JSONL alike."""
    decoder, line = json.JSONDecoder(parse_float=parse_float), 1
    for text in lines:
        check_size(name, size=len(text))
        counted = end = 0
        while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, start), start
            try:
                value, end = decoder.raw_decode(text, start)
                yield line, value
            except json.JSONDecodeError as error:
                # The value goes on. Doubling its lines keeps the time linear.
                if error.pos < len(text) or not (more := "".join(islice(lines, text.count("\n", start)))):
                    raise _invalid_json(name, error, start, line) from None
                text, counted, end = text[start:] + more, 0, 0
                check_size(name, size=len(text))
            except RecursionError, ValueError:
                raise CtrlkitError(
                    f"{name}, line {line}: a value is nested too deeply, or a number is too long. Fix it."
                ) from None
        line += text.count("\n", counted)


def _invalid_json(name: str, error: json.JSONDecodeError, start: int, line: int) -> CtrlkitError:
    text, at = error.doc, line + error.doc[start : error.pos + 1].rstrip().count("\n")
    near = text[max(error.pos - error.colno + 1, error.pos - 20) : error.pos + 20].partition("\n")[0]
    cause = f"{error.msg.removesuffix(' at').removesuffix(' starting')}, near {near!r}"
    # The parser only notices a JSONL row that stops short on the line after it.
    if text.startswith('{"', start) and at > line:
        cause, at = "it stops before its closing brace", line
    elif error.pos == len(text):
        cause = "the file stops before its closing bracket"
    return CtrlkitError(f"{name}, line {at}: this is not valid JSON ({cause}). Fix or remove it.")


def _json_records(name: str, lines: Iterator[str], scope: Scope) -> Iterator[Record]:
    values = _json_values(name, lines)
    opening = list(islice(values, 2))
    whole = opening[0][1] if len(opening) == 1 else None
    if isinstance(whole, dict):
        parts = list(whole.values())
        lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
        if parts and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
            # pandas writes an object of columns, each an object of cells by row.
            whole = [{column: whole[column][index] for column in whole} for index in parts[0]]
        elif len(lists) == 1 and not any(map(scope.knows, whole)):
            whole = lists[0]
    if isinstance(whole, list):
        return as_records(name, enumerate(whole, 1))
    return as_records(name, chain(opening, values), "line")
