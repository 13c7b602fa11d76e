"""Rows from the paper's sources, each known by its columns, or from data of any usual shape."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ctrlkit.core.dial import plain_number
from ctrlkit.data.cells import ROLE_NAMES, as_number, as_text, from_json, is_blank
from ctrlkit.data.reading import Reader, Source
from ctrlkit.data.records import Record, Table, plain_name
from ctrlkit.data.rows import Columns, Row
from ctrlkit.data.shapes import Need, Shape, scope_of
from ctrlkit.errors import CtrlkitError, at

PAPER_SOURCES = (
    "microsoft/ms_marco:v2.1",
    "OpenAssistant/oasst1",
    "OpenAssistant/oasst2",
    "databricks/databricks-dolly-15k",
)
MS_MARCO, OPEN_ASSISTANT, ALPACA_LI, USUAL = "MS MARCO", "OpenAssistant", "Alpaca-LI", "prompts and answers"
MS_MARCO_TERMS = "MS MARCO is for non-commercial research only."
_SIGNS = {
    MS_MARCO: {"query", "answers"},
    OPEN_ASSISTANT: {"message_id", "role", "text"},
    ALPACA_LI: {"original_instruction", "max_len"},
}
_EXTRA_COLUMNS = {"wellFormedAnswers", "parent_id", "deleted", "review_result"}.union(*_SIGNS.values())

Dropped = str
"""Why a record makes no row."""


class RowSource:
    """Opening one checks its first rows, so that a wrong source is refused before any long work."""

    def __init__(
        self, source: Source, columns: Columns | None = None, split: str | None = None, need: Need = "both"
    ) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "rows"
        self._columns, self._need = columns or Columns(), need
        self._tables = Reader(source, split, scope_of(self._columns, need, *_EXTRA_COLUMNS, streamed=True))
        first = next(iter(self._tables))
        self.schema = next((name for name, signs in _SIGNS.items() if signs <= set(first.columns)), USUAL)
        if need == "prompt":
            # Evaluation sets borrow the sources' column names, and a published one won't have them.
            named = (self._columns.prompt, self._columns.answer, self._columns.context)
            present = set(map(plain_name, first.columns))
            prompt, answer, context = (name if plain_name(name or "") in present else None for name in named)
            self._columns = Columns(prompt, answer, context)
        if self.schema == USUAL:
            self._shape(first)

    def __iter__(self) -> Iterator[Row | Dropped]:
        openings = self._openings() if self.schema == OPEN_ASSISTANT else {}
        for table in self._tables:
            if self.schema == USUAL:
                yield from map(self._shape(table).row, table.records)
                continue
            for record in table.records:
                with at(record.place):
                    if self.schema != OPEN_ASSISTANT:
                        yield _ms_marco(record) if self.schema == MS_MARCO else _alpaca_li(record)
                    elif _is_reply(record.cells):
                        yield _reply(record, openings)

    def _shape(self, table: Table) -> Shape:
        # A file of requests has targets in place of answers.
        is_requests = self._need == "answer" and "controls" in table.columns
        return Shape(table, self._columns, "prompt" if is_requests else self._need)

    def _openings(self) -> dict[str, str]:
        """The first message of each OpenAssistant tree, by its id. A reply may come before it."""
        openings = {}
        for record in (record for table in self._tables for record in table.records):
            if is_blank(record.cells.get("parent_id")):
                with at(record.place):
                    text = "" if _is_withdrawn(record.cells) else as_text(record.cells.get("text"))
                    openings[as_text(record.cells.get("message_id"))] = text
        return openings


def _row(record: Record, prompt: str, answer: str) -> Row | Dropped:
    return Row([{"role": "user", "content": prompt}], answer, record.number) if prompt else "no prompt"


def _ms_marco(record: Record) -> Row | Dropped:
    answers = []
    for column in ("wellFormedAnswers", "answers"):
        # The original release, and any CSV file, write these lists as text.
        listed = from_json(record.cells.get(column) or [], '["An answer."]')
        if not isinstance(listed, list | tuple):
            raise CtrlkitError(f"'{column}' is not a list. Write it like [\"An answer.\"].")
        answers += [text for text in map(as_text, listed) if text.strip() not in ("", "No Answer Present.")]
    return _row(record, as_text(record.cells.get("query")), answers[0] if answers else "")


def _is_reply(cells: Mapping[str, Any]) -> bool:
    role = as_text(cells.get("role")).strip().lower()
    if role not in ROLE_NAMES:
        raise CtrlkitError(f"the role is {role[:40]!r}. Use prompter or assistant.")
    return ROLE_NAMES[role] == "assistant"


def _is_withdrawn(cells: Mapping[str, Any]) -> bool:
    deleted, passed = (as_text(cells.get(column)).lower() for column in ("deleted", "review_result"))
    return deleted in ("true", "1") or passed in ("false", "0")


def _reply(record: Record, openings: Mapping[str, str]) -> Row | Dropped:
    prompt = openings.get(as_text(record.cells.get("parent_id")))
    if prompt is None:
        return "not a reply to an opening message"
    if not prompt or _is_withdrawn(record.cells):
        return "deleted, or rejected in review"
    return _row(record, prompt, as_text(record.cells.get("text")))


def _alpaca_li(record: Record) -> Row | Dropped:
    """The original release. Its limit becomes an exact target, as in the paper."""
    cells = record.cells
    words, bare = plain_number(as_number(cells.get("max_len"))), as_text(cells.get("original_instruction"))
    asked = bare and f"Answer the following instruction using {words} words or less.\n\n{bare}"
    row = _row(record, as_text(cells.get("instruction")) or asked, as_text(cells.get("output")))
    return replace(row, controls={"word_count": words}) if isinstance(row, Row) else row
