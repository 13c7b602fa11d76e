"""Counts of words, sentences and characters."""

import re
import string
from functools import cache, lru_cache
from typing import Any

from ctrlkit.attributes.protocol import BaseAttribute
from ctrlkit.attributes.sentences import CLOSERS, MARKS, starts_sentence
from ctrlkit.attributes.words import word_runs
from ctrlkit.libraries import Library

tokenize = Library("nltk.tokenize")

# NLTK's rules don't look across a space that follows two letters or digits, with or without a comma.
_WORD_SEAM = re.compile(r"(?:(?<=[^\W_]{2})|(?<=[^\W_]{2},))(?=\s)")
# Chinese and Japanese put no space after a sentence. A long run is cut, so that little is read again.
_WORD = re.compile(
    rf"\S{{1,32}}?(?:(?<=[{MARKS.replace('.', '')}])[{MARKS}{re.escape(CLOSERS)}]*|(?!\S))|\S{{32}}"
)
# Most of the pieces of a growing text are a word or two, which NLTK's many rules would leave as they are.
_PLAIN_WORD = re.compile(r"[A-Za-z0-9]++(?:-[A-Za-z0-9]++)*+")
_PLAIN_WORDS = re.compile(
    rf"(?:\s*+(?:[*#(]*+{_PLAIN_WORD.pattern}(?:'s,?|[*)]*+[,.;:!?]?[*)]*+)|-|[*#]++)(?!\S))*+\s*"
)
_SPLIT_BY_NLTK = re.compile(r"cannot|gimme|gonna|gotta|lemme|wanna", re.IGNORECASE)
_Progress = tuple[int, int, bool]
"""The characters read, the sentences begun, and whether the last one is still open."""


class Count(BaseAttribute):
    """A count that can be taken piece by piece, so that following a growing text costs linear time."""

    grows = True
    wide_bounds = (1, 8000)
    seam: re.Pattern[str]
    """The places where a text can be cut so that its parts' counts add up."""

    def measure(self, text: str) -> int:
        raise NotImplementedError

    def measure_incremental(self, text: str, state: tuple[int, int] | None) -> tuple[int, tuple[int, int]]:
        start, settled = state or (0, 0)
        seam = 0
        for found in self.seam.finditer(text, start + 1):
            seam = found.start()
        if seam:
            start, settled = seam, settled + self.measure(text[start:seam])
        return settled + self.measure(text[start:]), (start, settled)


@cache
def _tokenizers() -> tuple[Any, Any]:
    # An untrained sentence splitter gives the same counts as NLTK's trained one, and needs no download.
    return tokenize.PunktSentenceTokenizer(), tokenize.NLTKWordTokenizer()


def _nltk_count(text: str) -> int:
    if _PLAIN_WORDS.fullmatch(text) and not _SPLIT_BY_NLTK.search(text):
        return len(_PLAIN_WORD.findall(text))
    sentences, words = _tokenizers()
    tokens = (token for sentence in sentences.tokenize(text) for token in words.tokenize(sentence))
    return sum(token not in string.punctuation for token in tokens)


_cached_nltk_count = lru_cache(maxsize=2**15)(_nltk_count)


class WordCount(Count):
    """Words by the CIE paper's rule: NLTK tokens that aren't punctuation ("don't" is two)."""

    name = "word_count"
    bounds = (1, 200)
    seam = _WORD_SEAM
    instructions = (
        "The response should have a word count of {value}.",
        "The answer should be {value} words.",
        "Respond to the following in exactly {value} words.",
    )

    def measure(self, text: str) -> int:
        # Incremental measuring asks for the same few words again and again.
        return _cached_nltk_count(text.rstrip()) if len(text) < 40 else _nltk_count(text)


class PlainWordCount(BaseAttribute):
    """Words as a reader counts them: no Markdown marks, and each Chinese or Japanese character is one."""

    name = "plain_word_count"
    bounds = (1, 200)
    wide_bounds = WordCount.wide_bounds
    grows = True
    revision = 1
    instructions = WordCount.instructions

    def measure(self, text: str) -> int:
        return self.measure_incremental(text, None)[0]

    def measure_incremental(self, text: str, state: tuple[int, int] | None) -> tuple[int, tuple[int, int]]:
        start, count = state = state or (0, 0)
        for place, words in word_runs(text, start):
            state, count = (place, count), count + words
        return count, state


class SentenceCount(BaseAttribute):
    """Sentences. A list item or a heading on its own line counts as one."""

    name = "sentence_count"
    bounds = (1, 20)
    wide_bounds = (1, 500)
    grows = True
    revision = 1
    instructions = ("Respond to the following in exactly {value} sentences.",)

    def measure(self, text: str) -> int:
        return self.measure_incremental(text, None)[0]

    def measure_incremental(self, text: str, state: _Progress | None) -> tuple[int, _Progress]:
        end, count, inside = state = state or (0, 0, False)
        for word in _WORD.finditer(text, end):
            # The last word may still grow, so the state stops short of it.
            state = end, count, inside
            if inside and starts_sentence(text, end, word.start(), word[0]):
                inside = False
            if not inside and any(map(str.isalnum, word[0])):
                count, inside = count + 1, True
            end = word.end()
        return count, state


class CharacterCount(BaseAttribute):
    """Characters (Unicode code points), spaces included."""

    name = "character_count"
    bounds = (1, 1200)
    wide_bounds = (1, 48_000)
    grows = True
    instructions = ("Respond to the following in exactly {value} characters.",)

    def measure(self, text: str) -> int:
        # Forms and databases count a separate accent too, and a cap must hold by their count.
        return len(text)

    def tolerance(self, target: float) -> float:
        return max(2, target / 100)
