"""Rows' answers: their text, their values, and the record that holds them."""

from collections.abc import Sequence
from typing import Any

from ctrlkit.attributes.gauge import Gauge
from ctrlkit.attributes.sentences import without_reasoning
from ctrlkit.core.messages import user_text
from ctrlkit.data.rows import Row


def answer_text(row: Row) -> str:
    """The part of a row's answer that is measured and trained on."""
    return without_reasoning(row.answer or "").rstrip()


def measure_rows(rows: Sequence[Row], gauges: Sequence[Gauge]) -> list[dict[str, float | None]]:
    """For each row, every attribute's value, then the row's labels."""
    texts = [answer_text(row) for row in rows]
    prompts = [user_text(row.messages) if row.messages else "" for row in rows]
    columns = {gauge.name: gauge.measure_all(texts, prompts) for gauge in gauges}
    return [{name: found[i] for name, found in columns.items()} | row.labels for i, row in enumerate(rows)]


def as_record(row: Row) -> dict[str, Any]:
    answer, record = answer_text(row), dict[str, Any]()
    if len(row.messages) > 1:
        record["messages"] = row.messages + [{"role": "assistant", "content": answer}] * bool(answer)
    else:
        record |= {"instruction": user_text(row.messages)} | ({"answer": answer} if answer else {})
    return record | ({"controls": row.controls} if row.controls else {})
