"""Numbers and names. A style is not worth changing one, so its guide keeps away from them."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ctrlkit.core.tracker import Prefix
from ctrlkit.decoding.candidates import Candidates, Floats
from ctrlkit.decoding.vocabulary import Vocabulary

_OTHER, _NUMBER, _CAPITAL = range(3)


class Facts:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._kind = cache(self._kind_of)

    def spare(self, terms: Floats, prefixes: Sequence[Prefix], candidates: Candidates) -> Floats:
        """Less any term that favours a fact, replaces the model's own, or changes a number's unit."""
        places = [(_opens_sentence(each), each.raw[-1:].isdigit()) for each in prefixes]
        opening, after_number = np.array(places).T[:, candidates.rows]
        kinds = np.fromiter(map(self._kind, candidates.tokens.tolist()), np.float64)
        facts = (kinds == _NUMBER) | ((kinds == _CAPITAL) & ~opening)
        fixed = (candidates.first(facts * 1.0) > 0) | (after_number & ~candidates.closes)
        return np.where(facts | fixed, np.minimum(terms, 0), terms)

    def _kind_of(self, token: int) -> int:
        """Many tokenizers write a number as a space, and then its digits."""
        text = self._vocabulary.text(token)
        if text.strip(" ") in ("", "$", "%") or any(map(str.isdigit, text)):
            return _NUMBER
        return _CAPITAL if text.lstrip()[:1].isupper() else _OTHER


def _opens_sentence(prefix: Prefix) -> bool:
    return prefix.sentence_ended or not prefix.raw.rpartition("\n")[2].strip(" -*#")
