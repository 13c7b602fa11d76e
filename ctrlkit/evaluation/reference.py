"""A separate language model's opinion of the answers. The search never sees this model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from ctrlkit.attributes.sentences import ends_on_list_item, final_mark
from ctrlkit.core.chat import ChatEncoder, template_variables
from ctrlkit.core.messages import Messages
from ctrlkit.model import loading

CONTEXT = 32
LIKELY_ENOUGH = 0.05
_TOKENS_A_BATCH = 1024


class Reference:
    def __init__(self, name: str, device: str | None = None) -> None:
        self.name = name
        self._device = loading.choose_device(device)
        self._encoder = ChatEncoder(loading.load_tokenizer(name), template_variables())
        self._lm = loading.load_lm(name, None, loading.choose_dtype(None, self._device), self._device)
        self._marks = torch.tensor(self._encoder.mark_ids, device=self._device)

    def endings(self, texts: Sequence[str]) -> list[str]:
        """`complete`, `incomplete` or `list` for each text.

        Complete is a closing mark that the model, given the 32 tokens before it, finds at least 5% likely.
        """
        verdicts = ["list" if ends_on_list_item(text) else "incomplete" for text in texts]
        marked = [i for i, text in enumerate(texts) if verdicts[i] != "list" and final_mark(text)]
        contexts = [self._encoder.encode_text(texts[i][: final_mark(texts[i])])[-CONTEXT:] for i in marked]
        for index, logits in self._logits(contexts, [1] * len(contexts)):
            if float(logits[-1].softmax(-1)[self._marks].sum()) >= LIKELY_ENOUGH:
                verdicts[marked[index]] = "complete"
        return verdicts

    def losses(self, prompts: Sequence[Messages], texts: Sequence[str]) -> list[tuple[float, int]]:
        """For each answer, given its prompt: the summed loss in nats, and the number of tokens."""
        answers = [self._encoder.encode_text(text) for text in texts]
        scored = [i for i, answer in enumerate(answers) if answer]
        inputs = [self._encoder.encode_prompt(prompts[i]).ids + answers[i][:-1] for i in scored]
        losses = [(0.0, 0)] * len(texts)
        for index, logits in self._logits(inputs, [len(answers[i]) for i in scored]):
            labels = torch.tensor(answers[scored[index]], device=self._device)
            losses[scored[index]] = float(cross_entropy(logits, labels, reduction="sum")), len(labels)
        return losses

    @torch.no_grad()
    def _logits(self, sequences: Sequence[list[int]], lasts: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Each sequence's index, and the logits at its last `lasts[index]` positions."""
        order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
        while order:
            size = max(1, _TOKENS_A_BATCH // len(sequences[order[-1]]))
            order, batch = order[:-size], order[-size:]
            ids = pad_sequence([torch.tensor(sequences[i]) for i in batch], batch_first=True).to(self._device)
            first = min(len(sequences[i]) - lasts[i] for i in batch)
            output: Any = self._lm(input_ids=ids, use_cache=False, logits_to_keep=ids.shape[1] - first)
            for row, i in enumerate(batch):
                end = len(sequences[i]) - first
                yield i, output.logits[row, end - lasts[i] : end].float()
