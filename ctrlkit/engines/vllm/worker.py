"""The part that runs in vLLM's workers, beside the logits.

A request brings a copy of a job and one of its branches. The copy is run to its next pause, as the local
engine would run it, and vLLM is left only the chosen token at each step. So logits stay on their device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.policy import Shortlist
from ctrlkit.decoding.sampling import sample
from ctrlkit.engines.following import keep_only
from ctrlkit.engines.vllm.parcels import Parcels
from ctrlkit.errors import CtrlkitError, first_line
from ctrlkit.model.transfer import send

TICKET = "ctrlkit_branch"
_KEPT_AT_HOME = ("tokens", "prefixes", "memory")


class Pause(NamedTuple):
    """What vLLM's own output can't say about a branch."""

    token: int
    """The last one. vLLM was given its stop token instead, so that no step is spent on stopping."""
    state: dict[str, Any]
    """The branch's fields, with only the new `alternatives`."""


@dataclass
class _Run:
    stop: int
    job: Job = field(init=False)
    branch: Branch = field(init=False)
    given: list[int] = field(default_factory=list)
    """The tokens for vLLM. After a preemption it can ask for one again."""
    outcome: Pause | Exception | None = None

    def extend(self, drawn: int | None, shortlist: Shortlist | CtrlkitError) -> None:
        try:
            if isinstance(shortlist, CtrlkitError):
                raise shortlist
            token = self.job.choose(self.branch, drawn, shortlist)
            if self.job.append(self.branch, token):
                self.given.append(token)
            else:
                self.outcome = Pause(
                    token, {k: v for k, v in vars(self.branch).items() if k not in _KEPT_AT_HOME}
                )
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        # Another library's exception may not survive pickling.
        self.outcome = error if isinstance(error, CtrlkitError) else RuntimeError(first_line(error))


class Branches(LogitsProcessor):
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states, self.parcels = req_states, Parcels()
        self._slots: dict[int, _Run] = {}
        self._runs: dict[str, _Run] = {}
        """By request, since a request that was preempted comes back in another slot."""
        self._unreported: dict[str, _Run] = {}
        _BUILT.append(self)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._slots.pop(req_idx, None)
        if not (ticket := (sampling_params.extra_args or {}).get(TICKET)):
            return False
        name, parcel = ticket
        if name not in self._runs:
            run = self._runs[name] = self._unreported[name] = _Run(sampling_params.stop_token_ids[0])
            try:
                run.job, run.branch = self.parcels.unpack(parcel)
            except Exception as error:
                run.fail(error)
        self._slots[req_idx] = self._runs[name]
        return True

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        slots = ctx.idx_mapping_np
        positions = (ctx.seq_lens_upper_bound_np[: len(slots)] - self._states.prompt_len.np[slots]).tolist()
        # A position is negative while the prompt is being read in chunks.
        rows = {
            row: self._slots[slot]
            for row, slot in enumerate(slots.tolist())
            if slot in self._slots and positions[row] >= 0
        }
        if due := {
            row: run for row, run in rows.items() if not run.outcome and positions[row] == len(run.given)
        }:
            own = logits if len(due) == len(logits) else logits[send(list(due), logits.device)]
            _advance(own, list(due.values()))
        tokens = {row: (run.given[positions[row] :] or [run.stop])[0] for row, run in rows.items()}
        keep_only(logits, {row: {token: 0.0} for row, token in tokens.items()})
        return logits

    def collect(self, forgotten: Sequence[str]) -> bytes:
        for name in forgotten:
            self._runs.pop(name, None)
            self._unreported.pop(name, None)
        over = [name for name, run in self._unreported.items() if run.outcome]
        return self.parcels.pack({name: self._unreported.pop(name).outcome for name in over})


def _advance(logits: Tensor, runs: Sequence[_Run]) -> None:
    try:
        shortlists = edit_logits(logits, [(run.job.policy, run.branch) for run in runs])
        drawn = sample(logits, [run.job.draw(run.branch) for run in runs])
    except Exception as error:
        # An exception here would end the engine, for all later requests too.
        for run in runs:
            run.fail(error)
        return
    for run, token, shortlist in zip(runs, drawn, shortlists, strict=True):
        run.extend(token, shortlist)


_BUILT: list[Branches] = []
"""vLLM builds the processor and the extension apart, and this is how they meet."""


class Extension:
    """vLLM adds these methods to its workers, for `collective_rpc`."""

    def ctrlkit_share(self, parcel: bytes) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            self._ctrlkit = _BUILT.pop()
            self._ctrlkit.parcels = Parcels(Parcels().unpack(parcel))
        except Exception as error:
            return first_line(error)
        return None

    def ctrlkit_collect(self, forgotten: Sequence[str]) -> bytes:
        """How each branch paused, of those that have since the last call."""
        return self._ctrlkit.collect(forgotten)
