"""Starts a new section in an answer that would end far too soon.

After its last paragraph a model has only farewells left. Under a heading that names one of the answer's own
subjects, it finds more to say.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise

from ctrlkit.decoding.freshness import RECENT, is_circling
from ctrlkit.decoding.vocabulary import Vocabulary

_LOOK_BACK = 4096
_FAREWELL = 48
"""In tokens. The words this near to where the model would have ended are no subject."""
_LONGEST_HEADING = 16
_LINK_STARTS = (" [", " http", " https", " www", "](")
_STEM = 5
"""In letters. A shorter word is no subject, and two words that share this much are the same one."""
_EXHAUSTED = 12
"""A model that would have ended this many times within its recent tokens has nothing more to say."""
_REPEATING = 0.5
"""Nor has one that repeats itself for this share of them."""


def is_exhausted(tokens: Sequence[int], refused: Sequence[int]) -> bool:
    if not refused or len(tokens) <= RECENT:
        return False
    keeps_ending = len(refused) >= _EXHAUSTED and len(tokens) - refused[-_EXHAUSTED] < RECENT
    return keeps_ending or is_circling(tokens, _REPEATING)


class Sections:
    def __init__(self, vocabulary: Vocabulary, prompt: str, push: float) -> None:
        """`push` outweighs any of the model's wishes."""
        self._vocabulary, self._prompt, self._push = vocabulary, prompt, push

    def penalties(self, tokens: Sequence[int], text: str, refused: Sequence[int]) -> dict[int, float]:
        """`refused` holds the positions where the model would have ended, of which there is at least one."""
        return self._links | self._headings(tokens, text, refused)

    @cached_property
    def _links(self) -> dict[int, float]:
        """A list of invented sources would go on for ever, since addresses may repeat."""
        found = map(self._vocabulary.following, () if "://" in self._prompt else _LINK_STARTS)
        return {tokens[0]: self._push for tokens in found if len(tokens) == 1}

    def _headings(self, tokens: Sequence[int], text: str, refused: Sequence[int]) -> dict[int, float]:
        if (since := len(tokens) - refused[-1]) > _LONGEST_HEADING:
            return {}
        vocabulary, line = self._vocabulary, text.rstrip().rpartition("\n")[2]
        if text.endswith("\n"):
            if line.startswith("#"):
                return dict.fromkeys([vocabulary.heading, *vocabulary.blanks], math.inf)
            return {vocabulary.heading: -self._push} if since == 1 else {}
        if line == "##":
            subjects = dict.fromkeys(self._subjects(tokens, refused), -self._push)
            return subjects | dict.fromkeys([*vocabulary.breaks, *vocabulary.blanks], math.inf)
        return dict.fromkeys(vocabulary.encoder.mark_ids, math.inf) if line.startswith("## ") else {}

    def _subjects(self, tokens: Sequence[int], refused: Sequence[int]) -> set[int]:
        """The answer's names that have begun no heading yet, or else its other long words, capitalised."""
        vocabulary, start = self._vocabulary, max(len(tokens) - _LOOK_BACK, 1)
        parting = {i for end in refused if end >= start for i in range(end - _FAREWELL, end)}
        said = {
            vocabulary.text(tokens[i])
            for i in range(start, len(tokens))
            if i not in parting
            and vocabulary.starts_word(tokens[i])
            and vocabulary.text(tokens[i - 1]).islower()
        }
        used = {token for mark, token in pairwise(tokens[start:]) if mark == vocabulary.heading}
        return (self._titles(filter(str.istitle, said)) - used) or (self._titles(said) - used)

    def _titles(self, words: Iterable[str]) -> set[int]:
        """Under one of the prompt's own words, the model would write the same answer again."""
        asked = self._prompt[-_LOOK_BACK:].lower()
        fresh = (word for word in words if len(word) > _STEM and word[1 : _STEM + 1].lower() not in asked)
        titles = (self._vocabulary.following(word.title()) for word in fresh)
        return {title[0] for title in titles if len(title) == 1}
