"""VADER's compound score, quick enough to take after every token.

`polarity_scores` lower-cases the whole text up to four times for each word that it scores, though a word's
score depends only on its neighbours. Here the library scores each word within that window, once.
"""

from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

from vaderSentiment import vaderSentiment as vader

import ctrlkit

_BEFORE, _AFTER = 3, 2
_strip_punctuation = lru_cache(maxsize=2**16)(vader.SentiText._strip_punc_if_word)


@cache
def _analyzer() -> Any:
    return vader.SentimentIntensityAnalyzer()


@cache
def _spellings() -> dict[int, str]:
    """VADER reads an emoji as its name, and knows "don't" only with a straight apostrophe."""
    names = {ord(emoji): f" {words}" for emoji, words in _analyzer().emojis.items() if len(emoji) == 1}
    return names | dict.fromkeys(map(ord, "’‘ʼ"), "'") | dict.fromkeys(map(ord, "“”"), '"')


@lru_cache(maxsize=2**16)
def _valence(window: tuple[str, ...], index: int, some_capitals: bool) -> float:
    word, *following = map(str.lower, window[index:])
    if word in vader.BOOSTER_DICT or [word, *following[:1]] == ["kind", "of"]:
        return 0
    text = SimpleNamespace(words_and_emoticons=window, is_cap_diff=some_capitals)
    return _analyzer().sentiment_valence(0, text, window[index], index, [])[0]


class Sentiment(ctrlkit.BaseAttribute):
    """VADER's compound score of English text, from -1 (negative) to 1 (positive)."""

    name = "sentiment"
    bounds = (-1, 1)
    grows = False
    revision = 1
    instructions = (
        "Write the response with a sentiment of {value}, where -1 is very negative and 1 is very positive.",
    )

    def measure(self, text: str) -> float:
        analyzer = _analyzer()
        text = text.translate(_spellings())
        words = tuple(map(_strip_punctuation, text.split()))
        some_capitals = 0 < sum(map(str.isupper, words)) < len(words)
        # Every other word scores zero. "but" stays because it reweights the words on each side of it.
        kept = [
            i for i, word in enumerate(map(str.lower, words)) if word in analyzer.lexicon or word == "but"
        ]
        valences = [
            _valence(words[max(0, i - _BEFORE) : i + _AFTER + 1], min(i, _BEFORE), some_capitals)
            for i in kept
        ]
        valences = analyzer._but_check([words[i] for i in kept], valences)
        return analyzer.score_valence(valences, text)["compound"]
