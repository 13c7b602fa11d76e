"""The small network in a guide: what will this sentence add, if the model takes this token?

It sees the model only through logits, which every engine shows. The logits of frequent tokens, the *probes*,
are a linear view of the model's last hidden state.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

_DEEPEST = 60.0
"""How far a probe may lie below the best, in nats. An engine's grammar can set one to minus infinity."""
_LARGEST_REGRET = 10.0


def read_probes(logits: Tensor) -> Tensor:  # (..., probes) -> the same, whatever was added to all logits
    relative = (logits - logits.amax(-1, keepdim=True)).nan_to_num(0.0).clamp_min(-_DEEPEST)
    return relative - relative.mean(-1, keepdim=True)


class Head(nn.Module):
    """From a state and a token, already summed, to one number for each row of `knots`."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.regret = nn.Parameter(torch.randn(width) / 10)
        self.mix, self.knots = nn.Linear(width, width), nn.Linear(width, outputs)

    def forward(self, summed: Tensor, regrets: Tensor) -> Tensor:
        hidden = gelu(summed.addcmul(regrets.clamp(0, _LARGEST_REGRET)[:, None], self.regret))
        return self.knots(hidden + gelu(self.mix(hidden)))


class Forecast:
    """A trained network. It runs on the CPU wherever the model does, as it sees only a few tokens a row."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.probes = tensors["probes"]
        self._state = tensors["state_weight"], tensors["state_bias"]
        self._tokens, self._scales = tensors["tokens"], tensors["token_scales"]  # int8 (vocabulary, width)
        with torch.device("meta"):
            self._head = Head(*tensors["head.knots.weight"].shape[::-1]).requires_grad_(False)
        weights = {name[5:]: each for name, each in tensors.items() if name.startswith("head.")}
        self._head.load_state_dict(weights, assign=True)

    def __call__(self, probes: Tensor, rows: Tensor, tokens: Tensor, regrets: Tensor) -> Tensor:
        """`probes` holds each row's logits at `self.probes`. The rest have an entry for each candidate."""
        states = linear(read_probes(probes), *self._state)
        embedded = self._tokens.index_select(0, tokens.clamp_max(len(self._tokens) - 1)).float()
        return self._head(states.index_select(0, rows).addcmul_(embedded, self._scales), regrets)
