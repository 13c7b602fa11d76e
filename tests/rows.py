"""Two model-written rows in several forms, and ways to check how they were read."""

import json

import pytest

from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Columns
from ctrlkit.errors import CtrlkitError

PAIRS = [("Why, then?", 'Because "so".\nYes; é.'), ("Who?", "007")]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
CSV = 'prompt,answer\n"Why, then?","Because ""so"".\nYes; é."\nWho?,007\n'
SEMICOLONS = 'prompt;answer\nWhy, then?;"Because ""so"".\nYes; é."\nWho?;007\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
GOOD = '{"prompt": "Q", "answer": "A"}\n'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pairs(rows):
    return [(row.messages[-1]["content"], row.answer) for row in rows]


def message_of(source, columns=None, **options):
    with pytest.raises(CtrlkitError) as caught:
        read_rows(source, columns or Columns(), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
