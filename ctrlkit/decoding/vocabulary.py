"""What kind of text each token is."""

import re
from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from ctrlkit.core.chat import ChatEncoder

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff"
"""Scripts that put no space between words: Thai, Lao, Burmese, Khmer, Japanese and Chinese."""
_INSIDE_WORD = re.compile(rf"[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0dff\ufffd]")
_JOINS = re.compile(rf"['’-]?(?:{_INSIDE_WORD.pattern})|['’-]$")


def ends_inside_word(text: str) -> bool:
    """Whether another letter would join the last word."""
    return bool(_INSIDE_WORD.match(text[-1:]))


class Vocabulary:
    def __init__(self, encoder: ChatEncoder) -> None:
        self.encoder, self.stops = encoder, frozenset(encoder.stop_ids)
        self._anchor = encoder.encode_text("a")
        self.text = cache(self._text)
        self.starts_word = cache(self._starts_word)
        self.is_wordy = cache(self._is_wordy)
        self.closers = cache(self._closers)
        self.unprintable = cache(partial(_known, encoder.unprintable_ids))
        self.paragraph = encoder.encode_text("a\n\nThe")[len(self._anchor)]
        """The first token of a break between paragraphs."""
        self.line = encoder.encode_text("a\nThe")[len(self._anchor)]
        self.heading = encoder.encode_text("a\n## The")[len(encoder.encode_text("a\n"))]
        self._lines = sorted({encoder.encode_text(f"a{each}")[-1] for each in ("\n", "\n\n")})
        self._joins = np.full(len(encoder.tokenizer) + 1, -1, np.int8)

    def _text(self, token: int) -> str:
        """Decoded after another token, since some tokenizers drop a space at the very start."""
        return self.encoder.continuation(tuple(self._anchor), (token,))

    def following(self, text: str) -> list[int]:
        """Its tokens where it follows a word, and doesn't start a text."""
        return self.encoder.encode_text(f"a{text}")[len(self._anchor) :]

    def _starts_word(self, token: int) -> bool:
        text = self.text(token)
        return text[:1] == " " and text[1:2].isalpha()

    def _is_wordy(self, token: int) -> bool:
        """Part of a character counts, as it may be a letter's."""
        return any(each.isalnum() or each == "\ufffd" for each in self.text(token))

    def joins(self, tokens: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which tokens would go on with a word, rather than follow it."""
        tokens = np.minimum(tokens, len(self._joins) - 1)
        for token in tokens[self._joins[tokens] < 0].tolist():
            self._joins[token] = bool(_JOINS.match(self.text(token)))
        return self._joins[tokens] > 0

    @cached_property
    def breaks(self) -> list[int]:
        """Tokens that close a sentence, a line or the answer."""
        return sorted({*self.encoder.mark_ids, *self._lines, *self.stops})

    @cached_property
    def blanks(self) -> list[int]:
        """The usual tokens of nothing but space."""
        found = (self.encoder.encode_text(f"a{each}")[-1] for each in (" ", "  ", " \n", " \n\n", "  \n"))
        return sorted({token for token in found if self.text(token).isspace()})

    def _closers(self, size: int) -> list[NDArray[np.int64]]:
        """Those three kinds of token, apart."""
        return [_known(ids, size) for ids in (self.encoder.mark_ids, self._lines, self.encoder.stop_ids)]


def _known(ids: Sequence[int], size: int) -> NDArray[np.int64]:
    """A tokenizer can have added tokens that its model has no logits for."""
    return np.array([i for i in ids if i < size], np.int64)
