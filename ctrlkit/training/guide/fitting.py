"""Fits one dial's forecast to what the model showed, which takes seconds."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from ctrlkit.model.forecast import Head

_WIDTH = 192
_TABLE_BYTES = 25 * 10**6
"""The most that a dial's table of tokens may take. A huge vocabulary gets a narrower network."""
_BATCH = 512
_EPOCHS = 4
_LEAST_STEPS = 200
_RATE = 3e-3
_DROPOUT = 0.2
_CHUNK = 4096


class Labels(Protocol):
    outputs: int
    scale: float
    """The labels were divided by this."""
    tensors: dict[str, Tensor]
    """What else the guide needs in order to read its forecast."""

    def loss(self, outputs: Tensor, positions: Tensor) -> Tensor: ...


class Inputs:
    """What every dial's network reads at each position, scaled so that it learns quickly."""

    def __init__(
        self, probes: Tensor, states: Tensor, tokens: Tensor, regrets: Tensor, *, table: Tensor
    ) -> None:
        """`table` holds the model's embedding of each token. `states` is overwritten."""
        self.probes, self.tokens, self.regrets, self._table = probes, tokens, regrets, table
        sample = states[:: math.ceil(len(states) / 20_000)].float()
        self.mean = sample.mean(0)
        # A few directions hold most of the logits' variance. Halfway to whitening, the rest count too.
        variances, directions = torch.linalg.eigh(torch.cov(sample.T).double())
        variances = variances.clamp_min(0) + variances.median().clamp_min(variances.max() * 1e-6 + 1e-12)
        self.whitening = (directions * variances**-0.25 @ directions.T).float()
        self.whitening /= ((sample - self.mean) @ self.whitening).std().clamp_min(1e-6)
        for part in states.split(_CHUNK):
            part.copy_((part.float() - self.mean) @ self.whitening)
        self.states, self.vocabulary = states, len(table)
        self._centre = table[tokens.unique()].float().mean(0)

    def embed(self, tokens: Tensor) -> Tensor:
        return layer_norm(self._table[tokens].float() - self._centre, self._centre.shape)


def fit_forecast(inputs: Inputs, labels: Labels, seed: int) -> dict[str, Tensor]:
    """Returns a guide's tensors."""
    width = min(_WIDTH, _TABLE_BYTES // inputs.vocabulary)
    seen, places = inputs.tokens.unique(return_inverse=True)
    embeddings = inputs.embed(seen)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        state, token = nn.Linear(len(inputs.probes), width), nn.Linear(embeddings.shape[1], width, bias=False)
        head = Head(width, labels.outputs)

        def loss(batch: Tensor) -> Tensor:
            summed = state(_dropped(inputs.states[batch].float())) + token(
                _dropped(embeddings[places[batch]])
            )
            return labels.loss(head(summed, inputs.regrets[batch]), batch)

        _optimise(nn.ModuleList([state, token, head]), loss, len(inputs.tokens))
    with torch.no_grad():
        table = torch.cat(
            [token(inputs.embed(part)) for part in torch.arange(inputs.vocabulary).split(_CHUNK)]
        )
        scales = table.abs().amax(0).clamp_min(1e-9) / 127
        weight = state.weight @ inputs.whitening.T
        for parameter in head.knots.parameters():
            parameter.mul_(labels.scale)
        return {
            **labels.tensors,
            "probes": inputs.probes.clone(),
            "state_weight": weight,
            "state_bias": state.bias - weight @ inputs.mean,
            "tokens": (table / scales).round().to(torch.int8),
            "token_scales": scales,
            **{f"head.{name}": each for name, each in head.state_dict().items()},
        }


def _dropped(inputs: Tensor) -> Tensor:
    """One mask for the whole batch, since drawing one for each row would cost more than the network."""
    return inputs * ((torch.rand(inputs.shape[1]) > _DROPOUT) / (1 - _DROPOUT))


def _optimise(network: nn.Module, loss: Callable[[Tensor], Tensor], count: int) -> None:
    epochs = max(_EPOCHS, math.ceil(_LEAST_STEPS / math.ceil(count / _BATCH)))
    batches = [batch for _ in range(epochs) for batch in torch.randperm(count).split(_BATCH)]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    for step, batch in enumerate(batches):
        done = (step + 1) / len(batches)
        optimizer.param_groups[0]["lr"] = _RATE * min(20 * done, 1 - done)
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
