"""Guides in stock vLLM: CTRLKIT_DIALS=RUN vllm serve MODEL --logits-processors ctrlkit.vllm:Dials"""

import os
from collections import deque
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from ctrlkit.attributes.registry import installed
from ctrlkit.core.dial import Goal
from ctrlkit.engines.following import Follower, Guides, steer
from ctrlkit.engines.vllm.checks import NO_DRAFTS, check_model
from ctrlkit.errors import CtrlkitError, first_line
from ctrlkit.model.transfer import send
from ctrlkit.processor import open_guides
from ctrlkit.store.manifest import Manifest

# vLLM shows only the loggers beneath its own.
logger = init_logger("vllm.ctrlkit")


@dataclass
class _Slot:
    goals: list[Goal]
    schema: Any
    follower: Follower | None = None
    tokens: list[int] = field(default_factory=list)
    """Those that have been read, the prompt's included."""
    reported: bool = False


class Dials(LogitsProcessor):
    """A request sets its targets in `vllm_xargs`. One with none is left as it is."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        if vllm_config.speculative_config is not None:
            raise CtrlkitError(NO_DRAFTS)
        manifest, self._guides, self._alarm = _opened()
        check_model(manifest, vllm_config.model_config.model, vllm_config.model_config.revision)
        self._states = req_states
        self._slots: dict[int, _Slot] = {}
        self._displaced: deque[_Slot] = deque(maxlen=2 * req_states.max_num_reqs)
        """vLLM doesn't say whether a request has finished or was preempted, so the latest are kept."""
        names = ", ".join(dial.name for dial in manifest.dials)
        logger.info("ctrlkit's dials: %s.", names)
        for token in self._alarm:
            logger.info("An answer whose dial fails will have the stop_reason %s.", token)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if _goals(sampling_params):
            _, guides, alarm = _opened()
            stops = [] if sampling_params.ignore_eos else guides.stops
            sampling_params.stop_token_ids = sorted({*(sampling_params.stop_token_ids or ()), *stops, *alarm})

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """A request that was preempted comes here again, and its answer so far is read afresh."""
        if earlier := self._slots.pop(req_idx, None):
            self._displaced.append(earlier)
        if goals := _goals(sampling_params):
            form = sampling_params.structured_outputs
            self._slots[req_idx] = _Slot(goals, form and ({} if form.json_object else form.json))
        return bool(goals)

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        batch = enumerate(
            zip(ctx.idx_mapping_np.tolist(), ctx.seq_lens_upper_bound_np.tolist(), strict=False)
        )
        # A row whose prompt is still being read in chunks has logits too, but nothing is sampled from them.
        due = {
            row: (index, length)
            for row, (index, length) in batch
            if index in self._slots and length >= self._states.prefill_len.np[index]
        }
        if due:
            followers = dict(zip(due, self._catch_up(dict(due.values())), strict=True))
            try:
                steer(logits, followers)
            except Exception as error:
                # An exception here would end the server, and with it the requests that have no dials.
                for follower in followers.values():
                    follower.error = error
                steer(logits, followers)
            for index, _ in due.values():
                self._report(self._slots[index])
        return logits

    def _catch_up(self, lengths: dict[int, int]) -> list[Follower]:
        """Feeds each request its new tokens, which are brought from the device all at once."""
        table = self._states.all_token_ids.gpu
        spans = [np.arange(len(self._slots[i].tokens), n) + i * table.shape[1] for i, n in lengths.items()]
        tokens = iter(table.take(send(np.concatenate(spans), table.device)).tolist())
        followers = []
        for index, span in zip(lengths, spans, strict=True):
            slot, new = self._slots[index], list(islice(tokens, len(span)))
            slot.tokens += new
            if slot.follower is None:
                slot.follower = self._follow(slot, int(self._states.prompt_len.np[index]))
            else:
                for token in new:
                    slot.follower.feed(token)
            followers.append(slot.follower)
        return followers

    def _follow(self, slot: _Slot, prompt_length: int) -> Follower:
        """A request has no id here. One that was preempted is known again by its targets and its tokens."""
        follower = Follower(self._guides, slot.goals, slot.tokens[:prompt_length], slot.schema, self._alarm)
        if not (answer := slot.tokens[prompt_length:]):
            return follower
        for token in answer:
            follower.feed(token)
        same = [
            (len(each.tokens), each.follower)
            for each in (*self._slots.values(), *self._displaced)
            if each.follower
            and (each.goals, each.schema) == (slot.goals, slot.schema)
            and each.tokens[: len(slot.tokens)] == slot.tokens[: len(each.tokens)]
        ]
        if same:
            follower.recall(max(same, key=itemgetter(0))[1])
        return follower

    def _report(self, slot: _Slot) -> None:
        if slot.follower and slot.follower.error and not slot.reported:
            slot.reported = True
            logger.error("An answer is ended early: %s", first_line(slot.follower.error))


@cache
def _opened() -> tuple[Manifest, Guides, list[int]]:
    """The dials, and the token that ends an answer whose dial has failed, if the model has one to spare.

    vLLM lets a processor report no error, but it tells the client which stop token ended an answer.
    """
    sources = [each.strip() for each in os.environ.get("CTRLKIT_DIALS", "").split(",") if each.strip()]
    if not sources:
        raise CtrlkitError(
            "ctrlkit.vllm:Dials has no dials. Set CTRLKIT_DIALS to a checkpoint: RUN[,RUN...]."
        )
    manifest, guides = open_guides(sources)
    encoder = guides.vocabulary.encoder
    template = encoder.tokenizer.get_chat_template()
    special = guides.vocabulary.unprintable(guides.size).tolist()
    return manifest, guides, [i for i in special if encoder.decode([i], special=True) not in template][-1:]


def _goals(params: Any) -> list[Goal]:
    """Other names in `vllm_xargs` may be for vLLM or another processor, unless they look like a dial's."""
    if not (given := params.extra_args):
        return []
    manifest = _opened()[0]
    names = [dial.name for dial in manifest.dials]
    targets = {
        name: target
        for name, target in given.items()
        if name in installed().gauges or get_close_matches(name, names, cutoff=0.8)
    }
    return manifest.goals(targets, bool(given.get("clamp")))
