"""A language model with controls wired in by hooks, so that it keeps its own forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import slice_logits_to_keep

from ctrlkit.errors import CtrlkitError
from ctrlkit.model.attention import Layout
from ctrlkit.model.controls import Controls
from ctrlkit.model.device_map import input_device
from ctrlkit.model.transfer import send

EMBEDDING, HEAD = -1, -2
"""Sites where feedback is added. Any other site is the index of a layer, and means that layer's input."""
_DEEP_SITES = 15


def decoder_layers(lm: Any) -> nn.ModuleList:
    depth = lm.config.get_text_config().num_hidden_layers
    for module in lm.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise CtrlkitError(f"Can't find the layers of {type(lm).__name__}. Use a decoder-only language model.")


def feedback_sites(lm: Any) -> list[int]:
    depth = len(decoder_layers(lm))
    stride = max(1, depth // _DEEP_SITES)
    return [EMBEDDING, *range(depth - 1, 0, -stride)[::-1], HEAD]


def site_module(lm: Any, site: int) -> nn.Module:
    """The module whose output (the embedding) or input (any other) is the site."""
    if site == EMBEDDING:
        return lm.get_input_embeddings()
    return lm.get_output_embeddings() if site == HEAD else decoder_layers(lm)[site]


class Network(nn.Module):
    """Runs one forward pass at a time: the hooks read the signal of the latest call."""

    def __init__(self, lm: Any, controls: Controls | None) -> None:
        super().__init__()
        self.lm = lm
        self.controls = controls
        # Kept after the call, since gradient checkpointing runs the layers' hooks again in the backward pass.
        self._slots: tuple[Tensor, Tensor] | None = None
        self._feedback: dict[int, Tensor] = {}
        self._keep: Tensor | None = None
        # Not `logits_to_keep`, which some models lack, and which must be on the last layer's device.
        site_module(lm, HEAD).register_forward_pre_hook(self._pick_positions)
        if controls is not None:
            site_module(lm, EMBEDDING).register_forward_hook(self._write_embeddings)
            for site in set(controls.sites) - {EMBEDDING}:
                site_module(lm, site).register_forward_pre_hook(partial(self._add_to_input, site))

    @property
    def device(self) -> torch.device:
        return input_device(self.lm)

    def forward(self, input_ids: Tensor, signal: Tensor, keep: Tensor | None = None, **options: Any) -> Any:
        """The model's output. `keep` picks the positions that need logits, as a mask or as indices."""
        if self.controls is not None:
            is_slot, slots, feedback = self.controls(signal)
            self._slots = is_slot, slots
            self._feedback = dict(zip(self.controls.sites, feedback.unbind(-2), strict=True))
            if keep is not None and HEAD in self._feedback:
                self._feedback[HEAD] = slice_logits_to_keep(self._feedback[HEAD], keep)
        self._keep = keep
        try:
            return self.lm(input_ids=input_ids, **options)
        finally:
            self._keep = None

    def logits(
        self, ids: Tensor, signal: Tensor, positions: Tensor, layout: Layout, keep: Tensor | None = None
    ) -> Tensor:
        return self(ids, signal, keep, position_ids=positions, use_cache=False, layout=layout).logits

    def read(self, ids: Tensor, signal: Tensor, positions: Tensor, layout: Layout) -> None:
        """Only fills the layout's memory."""
        self.logits(ids, signal, positions, layout, send([-1], self.device))

    def _pick_positions(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._keep is None:
            return inputs
        return (slice_logits_to_keep(inputs[0], self._keep.to(inputs[0].device)), *inputs[1:])

    def _write_embeddings(self, module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        if self._slots is None:
            return embeddings
        is_slot, slots = self._slots
        return self._add(
            EMBEDDING, torch.where(is_slot.to(embeddings.device), slots.to(embeddings), embeddings)
        )

    def _add_to_input(self, site: int, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._add(site, inputs[0]), *inputs[1:])

    def _add(self, site: int, hidden: Tensor) -> Tensor:
        return hidden + self._feedback[site].to(hidden) if site in self._feedback else hidden
