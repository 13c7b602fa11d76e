"""What kind of text each token is."""

from functools import cache, cached_property

import torch
from torch import Tensor

from ctrlkit.core.chat import ChatEncoder


class Vocabulary:
    def __init__(self, encoder: ChatEncoder, size: int, device: torch.device) -> None:
        self.encoder = encoder
        # A tokenizer can have added tokens that its model has no logits for.
        self.stops = frozenset(i for i in encoder.stop_ids if i < size)
        self.unprintable = torch.tensor(
            [i for i in encoder.unprintable_ids if i < size], dtype=torch.long, device=device
        )
        self._device = device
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
    def marks(self) -> Tensor:
        """Tokens that close a sentence."""
        return torch.tensor(self.encoder.mark_ids, device=self._device)

    @cached_property
    def breaks(self) -> Tensor:
        """Tokens that close a sentence, a line or the answer."""
        lines = [self.encoder.encode_text(f"a{each}")[-1] for each in ("\n", "\n\n")]
        return torch.cat([self.marks, torch.tensor([*lines, *self.stops], device=self._device)]).unique()
