"""Keeps a long answer from going round in circles, as a small model's does when it has little left to say."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from ctrlkit.core.tracker import Prefix
from ctrlkit.decoding.vocabulary import Vocabulary

RECENT = 240
"""In tokens. A shorter answer is left alone, unless its model has been kept from ending."""
_FREE_USES = 1
_WORN_WORD = 0.7
_WORN_OPENING = 1.5
_SHORT_WORD = 4
_RUN = 4
_CIRCLING = 0.3


def worn_penalties(
    tokens: Sequence[int], prefixes: Sequence[Prefix], vocabulary: Vocabulary
) -> dict[int, float]:
    """For the words that were used most of late, and at a sentence's start for those that began others."""
    recent = tokens[-RECENT:]
    penalties = {
        token: _WORN_WORD * (uses - _FREE_USES)
        for token, uses in Counter(recent).items()
        if uses > _FREE_USES and vocabulary.starts_word(token) and _is_topical(vocabulary.text(token))
    }
    if prefixes[-1].sentence_ended:
        for token, before in zip(recent, prefixes[-len(recent) - 1 :], strict=False):
            if before.sentence_ended and vocabulary.text(token).strip().isalpha():
                penalties[token] = penalties.get(token, 0.0) + _WORN_OPENING
    return penalties


def _is_topical(word: str) -> bool:
    """Names and short words have to come back."""
    return len(word.strip()) > _SHORT_WORD and word.islower()


def is_circling(tokens: Sequence[int], share: float = _CIRCLING) -> bool:
    """Whether much of what was written of late repeats itself."""
    return _repeated_runs(tuple(tokens[-RECENT:])) > share * RECENT


@lru_cache(maxsize=1024)
def _repeated_runs(tokens: tuple[int, ...]) -> int:
    """Remembered, as several rules ask at each token."""
    runs = list(zip(*(tokens[start:] for start in range(_RUN)), strict=False))
    return len(runs) - len(set(runs))
