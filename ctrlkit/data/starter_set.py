"""The model-written rows that ship with the package, so that training needs no data."""

from pathlib import Path

from ctrlkit.data.reading import read_rows
from ctrlkit.data.rows import Row

FOLDER = Path(__file__).with_name("starter")
HELD_OUT = FOLDER / "held_out.jsonl"
_LANGUAGES = FOLDER / "languages.jsonl"
_ANSWERS_A_PROMPT = 3


def starter_rows() -> list[Row]:
    answered = sorted(set(FOLDER.glob("*.jsonl")) - {HELD_OUT, _LANGUAGES})
    return [row for path in answered for row in read_rows(path)]


def other_language_rows() -> list[Row]:
    """Prompts without answers, for guides. Each comes as often as an English one does."""
    return read_rows(_LANGUAGES, need="prompt") * _ANSWERS_A_PROMPT


def held_out_rows() -> list[Row]:
    """Prompts without answers, none of them among the starter rows."""
    return read_rows(HELD_OUT, need="prompt")
