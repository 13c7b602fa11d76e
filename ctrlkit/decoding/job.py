"""One request while it is being answered: its prompt, its policy and its counts."""

import random

from torch import Tensor

from ctrlkit.core.messages import as_messages, user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.policy import Policy, Shortlist
from ctrlkit.decoding.sampling import sample, sample_shortlist
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.conditioning import Conditioner, Signal
from ctrlkit.store.manifest import Manifest

REWIND = 48
"""The search goes back at most this many tokens, so a stream can send everything older."""
MAX_TOKENS = 32_768
"""The most that a prompt and its answer may hold together, if the model's own context is no shorter."""
_FREE_ANSWER = 512
_ROOM_TO_FINISH = 48


class Job:
    def __init__(
        self, request: Request, manifest: Manifest, conditioner: Conditioner, vocabulary: Vocabulary
    ) -> None:
        """Raises CtrlkitError for a request that can't be served. Needs no weights."""
        self.request, self.conditioner = request, conditioner
        self.messages = as_messages(request.prompt)
        self.goals = manifest.goals(request.controls, request.clamp)
        self._values = {goal.dial.name: goal.middle for goal in self.goals}
        self.prompt = conditioner.prompt(self.messages, self._values)

        context = min(manifest.context_length, MAX_TOKENS)
        room = context - len(self.prompt.ids)
        if room < min(request.max_tokens or _ROOM_TO_FINISH, _ROOM_TO_FINISH, context // 4):
            raise CtrlkitError(
                f"The prompt is too long: its {len(self.prompt.ids):,} tokens leave no room for an answer "
                f"within the limit of {context:,}. Shorten it."
            )
        usual = 2 * manifest.longest_answer + _ROOM_TO_FINISH
        counted = any(goal.dial.direction for goal in self.goals)
        self.limit = min(request.max_tokens or (usual if counted else max(usual, _FREE_ANSWER)), room)
        # A count that is never reached mustn't cost the answer its ending, unless the user set the limit.
        hold_until = self.limit if request.max_tokens else self.limit - min(_ROOM_TO_FINISH, room // 4)

        needs_measures = request.decoding != "plain" or conditioner.method == "feedback"
        tracked = [goal for goal in self.goals if goal.dial.gauge and needs_measures]
        restrains = request.decoding != "plain"
        self.policy = Policy(vocabulary, tracked, user_text(self.messages), restrains, hold_until)
        self.searches = request.decoding == "search" and bool(tracked)

        self.tokens_generated = 0
        self.settled = 0
        """How many of the answer's tokens will never be taken back."""
        self.settled_text = ""
        self.outcome: Result | Exception | None = None
        self.cancelled = False

    def root(self) -> Branch:
        seed = self.request.seed
        rng = random.Random(0 if seed is None and not self.request.temperature else seed)
        return Branch([], [self.policy.tracker.start()], rng, self.request.temperature)

    def newest(self, branch: Branch) -> tuple[int, Signal]:
        """The branch's newest token, and the signal that goes with it."""
        end = branch.end
        signal = self.conditioner.silence(1)[0] if branch.tokens else self.prompt.signal[-1].copy()
        pairs = zip(self.policy.goals, end.values, strict=True)
        gaps = {goal.dial.name: goal.gap(value, end.sentence_ended) for goal, value in pairs}
        self.conditioner.add_feedback(signal, self._values, gaps)
        return (branch.tokens or self.prompt.ids)[-1], signal

    def choose(self, branch: Branch, logits: Tensor, shortlist: Shortlist) -> int:
        """The next token, from logits that the policy has edited."""
        if self.request.temperature:
            token = sample(logits, self.request.temperature, self.request.top_p, branch.rng)
        elif branch.temperature:
            token = sample_shortlist(shortlist, branch.temperature, branch.rng)
        else:
            token = shortlist[0][0]
        if self.searches:
            branch.alternatives.append([option for option in shortlist if option[0] != token])
        return token

    def append(self, branch: Branch, token: int) -> bool:
        """Adds a sampled token. Returns whether the branch should go on."""
        self.tokens_generated += 1
        if token in self.policy.vocabulary.stops:
            branch.finish_reason = "stop"
            return False
        self.policy.feed(branch, token)
        if branch.is_trunk:
            self.settled = max(self.settled, len(branch.tokens) - REWIND * self.searches)
            self.settled_text = branch.prefixes[self.settled].text
        if len(branch.tokens) >= self.limit:
            branch.finish_reason = "length"
            return False
        progress = self.policy.progress(branch.end)
        more_to_come = -1 in progress or not any(goal.dial.direction for goal in self.policy.goals)
        return not (
            (branch.pause_past_target and 1 in progress)
            or (branch.pause_at_sentence and branch.end.sentence_ended and more_to_come)
            or len(branch.tokens) == branch.pause_at_length
        )

    def result(self, branch: Branch) -> Result:
        text, prompt = branch.end.text, user_text(self.messages)
        achieved = {
            dial.name: dial.gauge.measure(text, prompt, branch.end.length) if dial.gauge else None
            for dial in self.conditioner.dials
        }
        return Result(
            prompt=self.request.prompt,
            controls={goal.dial.name: goal.asked for goal in self.goals},
            text=text,
            achieved=achieved,
            missed=[g.dial.name for g in self.goals if g.dial.gauge and not g.met(achieved[g.dial.name])],
            decoding=self.request.decoding,
            finish_reason=branch.finish_reason or "length",
            tokens_generated=self.tokens_generated,
            tokens_kept=len(branch.tokens) + (branch.finish_reason == "stop"),
            prompt_tokens=len(self.prompt.ids),
        )
