"""What kind of text each token is."""

from functools import cache, cached_property

from ctrlkit.core.chat import ChatEncoder


class Vocabulary:
    def __init__(self, encoder: ChatEncoder) -> None:
        self.encoder, self.stops = encoder, frozenset(encoder.stop_ids)
        self._anchor = encoder.encode_text("a")
        self.text = cache(self._text)
        self.starts_word = cache(self._starts_word)

    def _text(self, token: int) -> str:
        """Decoded after another token, since some tokenizers drop a space at the very start."""
        return self.encoder.decode([*self._anchor, token])[len(self.encoder.decode(self._anchor)) :]

    def _starts_word(self, token: int) -> bool:
        text = self.text(token)
        return text[:1] == " " and text[1:2].isalpha()

    @cached_property
    def breaks(self) -> list[int]:
        """Tokens that close a sentence, a line or the answer."""
        lines = [self.encoder.encode_text(f"a{each}")[-1] for each in ("\n", "\n\n")]
        return sorted({*self.encoder.mark_ids, *lines, *self.stops})
