"""The Flesch-Kincaid grade, kept as three running counts."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any, NamedTuple

import ctrlkit
from ctrlkit_readability.syllables import count_syllables

# "well-known", "don't", "U.S." and "1,000" are each one word.
_WORD = re.compile(r"[^\W_]+(?:(?:['.-]|(?<=\d)[,:](?=\d))[^\W_]+)*")
# An item's number, a link's address and a code block's language aren't read out.
_MARKDOWN = re.compile(r"^[ \t#>*_]*\d{1,3}[.)](?=[*_]*[ \t])|\]\([^\s)]*|```\w+", re.MULTILINE)
# No cut is made where the rest would pass for the start of a numbered item.
_SEAM = re.compile(r"\n| (?=[^\s\d#>*_])")
_EASY = 8


class Counts(NamedTuple):
    """The words and syllables of `text[:end]`, and the sentence counter's own state."""

    end: int = 0
    words: int = 0
    syllables: int = 0
    sentence_state: Any = None


@cache
def _sentence_count() -> Any:
    return ctrlkit.get_attribute("sentence_count")


@lru_cache(maxsize=2**16)
def _words_and_syllables(chunk: str) -> tuple[int, int]:
    letters = unicodedata.normalize("NFC", chunk).replace("’", "'")
    words = _WORD.findall("".join(c for c in letters if not unicodedata.category(c).startswith("M")))
    return len(words), sum(map(count_syllables, words))


def _add(words: int, syllables: int, text: str) -> tuple[int, int]:
    for more_words, more_syllables in map(_words_and_syllables, _MARKDOWN.sub(" ", text).split()):
        words, syllables = words + more_words, syllables + more_syllables
    return words, syllables


def _grade(words: int, syllables: int, sentences: int) -> float | None:
    if not (words and sentences):
        return None
    return 0.39 * words / sentences + 11.8 * syllables / words - 15.59


class ReadingGrade(ctrlkit.BaseAttribute):
    """The Flesch-Kincaid grade of English text: about the years of school needed to read it."""

    name = "reading_grade"
    bounds = (0, 18)
    grows = False
    revision = 1
    instructions = (
        "Write the response at a Flesch-Kincaid reading grade of {value}.",
        "The answer should have a reading grade level of {value}.",
    )

    def in_words(self, value: float) -> str:
        if value > _EASY:
            return f"Write for reading grade {value:.0f}."
        # Asked only for simple words, a model leaves facts out.
        return f"Use short sentences and plain words, for reading grade {value:.0f}. Keep all details."

    def measure(self, text: str) -> float | None:
        return _grade(*_add(0, 0, text), _sentence_count().measure(text))

    def measure_incremental(self, text: str, state: Counts | None) -> tuple[float | None, Counts]:
        state = state or Counts()
        # Whatever follows the last seam may still grow into a longer word.
        end = max((seam.end() for seam in _SEAM.finditer(text, state.end)), default=state.end)
        settled = _add(state.words, state.syllables, text[state.end : end])
        sentences, sentence_state = _sentence_count().measure_incremental(text, state.sentence_state)
        return _grade(*_add(*settled, text[end:]), sentences), Counts(end, *settled, sentence_state)
