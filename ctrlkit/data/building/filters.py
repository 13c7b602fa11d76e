"""The coding and language filters of the paper's Listing 2."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ctrlkit.core.language import language_of
from ctrlkit.data.measuring import answer_text
from ctrlkit.data.rows import Row

# The paper also lists "IP", which can't occur in the lower-cased text that it searches.
_KEYWORDS = Path(__file__).with_name("coding_keywords.txt").read_text("utf-8").splitlines()
_WHOLE_KEYWORD = re.compile(
    "|".join(r"\b" * word[0].isalpha() + re.escape(word) + r"\b" * word[-1].isalpha() for word in _KEYWORDS)
)


def _has_keyword(text: str) -> bool:
    return any(keyword in text for keyword in _KEYWORDS)


CODING_FILTERS: dict[str, Callable[[str], bool]] = {
    "paper": _has_keyword,
    "words": lambda text: _has_keyword(text) and bool(_WHOLE_KEYWORD.search(text)),
    "none": lambda text: False,
}


def _texts(row: Row) -> tuple[str, str]:
    return "\n".join(turn["content"] for turn in row.messages if turn["role"] != "system"), answer_text(row)


def is_coding(row: Row, rule: str) -> bool:
    return CODING_FILTERS[rule]("\n".join(_texts(row)).lower())


def in_language(rows: Sequence[Row], language: str) -> list[bool]:
    """Whether both prompt and answer are. The shorter goes first, as it is the likelier to fail."""
    return [all(language_of(text) == language for text in sorted(_texts(row), key=len)) for row in rows]
