"""A decoding step, recorded once so that later steps skip Python, which costs a small model dearly."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging

_STEPS_BEFORE_TRACING = 192
"""Tracing costs about as much time as it saves over this many steps, so a short job never pays for it."""


class TracedStep:
    """Calls `step`, which must be safe to call twice with the same inputs, or a recording of it.

    A recording can freeze a size or a branch. So a model that branches on its data (experts, a rescaled RoPE)
    isn't recorded, and the recording is checked against the model at each batch size before it is trusted.
    """

    def __init__(self, step: nn.Module) -> None:
        self._step = step
        self._calls = 0
        self._checked: set[int] = set()
        self.recording: Any = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._calls += 1
        if self.recording is None:
            if self._calls == _STEPS_BEFORE_TRACING:
                self.recording = _record(self._step, inputs)
            return self._step(*inputs)
        size = len(inputs[0]).bit_length()
        with torch.jit.optimized_execution(False):
            if size in self._checked:
                return self.recording(*inputs)
            try:
                replayed = self.recording(*inputs)
            except RuntimeError:
                replayed = None
        expected = self._step(*inputs)
        if replayed is not None and torch.equal(replayed, expected):
            self._checked.add(size)
        else:
            self.recording = None
        return expected


def _record(step: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    # The tracer reads every property of every module, and some of transformers' log when they are read.
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            recording = torch.jit.trace(step, inputs, check_trace=False)
        except RuntimeError:
            return None
        finally:
            transformers_logging.set_verbosity(verbosity)
    # torch's own warnings are about its checks of shapes, which can't change from step to step.
    places = [Path(each.filename) for each in caught if issubclass(each.category, torch.jit.TracerWarning)]
    return recording if all(place.is_relative_to(Path(torch.__file__).parent) for place in places) else None
