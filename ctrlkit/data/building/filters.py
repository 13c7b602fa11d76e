"""The coding and language filters of the paper's Listing 2."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory
from langdetect.lang_detect_exception import LangDetectException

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


def languages() -> list[str]:
    return sorted(path.name for path in Path(PROFILES_DIRECTORY).iterdir())


@cache
def _detectors() -> DetectorFactory:
    """Seeded, and with its languages in one order, so that a verdict is the same in every process."""
    factory = DetectorFactory()
    factory.load_json_profile([Path(PROFILES_DIRECTORY, name).read_text("utf-8") for name in languages()])
    factory.set_seed(0)
    return factory


def _language_of(text: str) -> str | None:
    detector = _detectors().create()
    detector.append(text)
    try:
        return detector.detect()
    except LangDetectException:
        return None


def in_language(rows: Sequence[Row], language: str) -> list[bool]:
    """Whether both prompt and answer are. The shorter goes first, as it is the likelier to fail."""
    return [all(_language_of(text) == language for text in sorted(_texts(row), key=len)) for row in rows]
