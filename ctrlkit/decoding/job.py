"""One request while it is being answered: its prompt, its policy and its counts."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ctrlkit.attributes.sentences import without_reasoning
from ctrlkit.core.dial import Goal
from ctrlkit.core.language import is_english
from ctrlkit.core.messages import as_messages, user_text
from ctrlkit.core.request import Request, Result
from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.caps import is_whole, last_word
from ctrlkit.decoding.policy import Policy, Shortlist
from ctrlkit.decoding.sampling import Draw, sample_shortlist
from ctrlkit.decoding.statement import statement
from ctrlkit.decoding.steering import Steerer
from ctrlkit.decoding.stop_strings import before_stop, without_begun_stop
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.conditioning import Conditioner, Signal, with_instructions
from ctrlkit.store.manifest import GUIDE, Manifest

REWIND = 48
"""The search goes back at most this many tokens, so a stream can send everything older."""
MAX_TOKENS = 32_768
"""The most that a prompt and its answer may hold together, if the model's own context is no shorter."""
_FREE_ANSWER = 512
_FROZEN_MODELS_ANSWER = 2048
_REASONING = 8192
_LONGEST_HELD = 160
_ROOM_TO_FINISH = 48


class Job:
    def __init__(
        self,
        request: Request,
        manifest: Manifest,
        conditioner: Conditioner,
        vocabulary: Vocabulary,
        steerers: Mapping[str, Steerer],
    ) -> None:
        """Raises CtrlkitError for a request that can't be served. Needs no weights."""
        self.request, self.conditioner, self._dials = request, conditioner, manifest.dials
        self.messages = as_messages(request.prompt)
        self.goals = manifest.goals(request.controls, request.clamp)
        # A guide may share its name with a dial of the fine-tuned model beneath it, and then both act.
        self._tuned = {
            g.dial.name: replace(g, dial=d)
            for g in self.goals
            for d in conditioner.dials
            if d.name == g.dial.name
        }
        # A tuned dial aims for its range's middle, which would pad a short answer under a cap.
        self._waiting = {n for n, goal in self._tuned.items() if goal.is_cap and request.decoding != "plain"}
        self._values = {
            name: min(max(goal.middle, goal.dial.trained[0]), goal.dial.trained[1])
            for name, goal in self._tuned.items()
        }
        guided = [(goal, steerers[goal.dial.name]) for goal in self.goals if goal.dial.name in steerers]
        stated = _statements(request, guided, user_text(self.messages))
        told = {name: value for name, value in self._values.items() if name not in self._waiting}
        self.prompt = conditioner.prompt(with_instructions(self.messages, stated), told)

        context = min(manifest.context_length, MAX_TOKENS)
        room = context - len(self.prompt.ids)
        if room < min(request.max_tokens or _ROOM_TO_FINISH, _ROOM_TO_FINISH, context // 4):
            raise CtrlkitError(
                f"The prompt is too long: its {len(self.prompt.ids):,} tokens leave no room for an answer "
                f"within the limit of {context:,}. Shorten it."
            )
        longest = max([manifest.longest_answer, *(steerer.tokens_for(goal) for goal, steerer in guided)])
        usual, frozen = 2 * longest + _ROOM_TO_FINISH, manifest.method == GUIDE
        if not any(goal.dial.direction for goal in self.goals):
            usual = max(usual, _FROZEN_MODELS_ANSWER if frozen else _FREE_ANSWER)
        self._answer_limit = request.max_tokens or usual
        self.limit = min(request.max_tokens or self._answer_limit + _REASONING, room)
        # A count that is never reached mustn't cost the answer its ending, unless the user set the limit.
        spare = 0 if request.max_tokens else min(_ROOM_TO_FINISH, room // 4)
        hold_until = min(self._answer_limit, room) - spare

        measured = [goal for goal in self.goals if goal.dial.gauge]
        if request.decoding == "plain" and conditioner.method != "feedback":
            measured = [goal for goal, _ in guided]
        # With no dial set, a model's text is its own.
        mode = request.decoding if self.goals else "plain"
        repeats = request.presence_penalty, request.frequency_penalty
        self.policy = Policy(
            vocabulary, steerers, measured, user_text(self.messages), mode, hold_until, stated, repeats
        )
        self.searches = mode == "search" and bool(measured)

        self.tokens_generated = 0
        self.settled = 0
        """How many of the answer's tokens will never be taken back."""
        self.settled_text, self._reasoned = "", 0
        self.outcome: Result | Exception | None = None
        self.cancelled = False

    def root(self) -> Branch:
        seed = self.request.seed
        rng = random.Random(0 if seed is None and not self.request.temperature else seed)
        return Branch([], self.policy.start().prefixes, rng, self.request.temperature)

    def newest(self, branch: Branch) -> tuple[int, Signal]:
        """The branch's newest token, and the signal that goes with it."""
        end = branch.end
        signal = self.conditioner.silence(1)[0] if branch.tokens else self.prompt.signal[-1].copy()
        gaps = {
            goal.dial.name: tuned.gap(value, end.sentence_ended)
            for goal, value in zip(self.policy.goals, end.values, strict=True)
            if (tuned := self._tuned.get(goal.dial.name)) and self._feeds_back(tuned, value, branch)
        }
        self.conditioner.add_feedback(signal, self._values, gaps)
        return (branch.tokens or self.prompt.ids)[-1], signal

    def _feeds_back(self, goal: Goal, value: float | None, branch: Branch) -> bool:
        if goal.dial.name not in self._waiting:
            return not branch.end.reasoning
        return not branch.unguided and value is not None and (value - goal.middle) * goal.dial.direction >= 0

    def draw(self, branch: Branch) -> Draw:
        return Draw(self.request.temperature, self.request.top_p, branch.rng)

    def choose(self, branch: Branch, drawn: int | None, shortlist: Shortlist) -> int:
        """The next token. `drawn` was sampled from the logits that the policy edited."""
        if drawn is not None:
            token = drawn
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
            branch.finish_reason, branch.took_end_token = "stop", True
            return False
        self.policy.feed(branch, token)
        if branch.end.reasoning:
            self._reasoned = len(branch.tokens)
        length, policy = len(branch.tokens), self.policy
        if policy.capped and not policy.exceeds(branch.prefixes[-2]) and is_whole(branch, length - 1):
            branch.whole.append(length - 1)
        stops = self.request.stops
        if stops and (kept := before_stop(without_reasoning(branch.end.raw), stops)) is not None:
            branch.prefixes[-1] = policy.tracker.cut(branch.prefixes, kept)
            branch.finish_reason = "stop"
            return False
        if branch.is_trunk:
            safe = length - REWIND * self.searches
            if policy.capped:
                # A sentence that may not fit is held back.
                safe = min(safe, max([length - _LONGEST_HELD, *branch.whole[-1:]]))
            self.settled = max(self.settled, self._reasoned, safe)
            self.settled_text = without_begun_stop(branch.prefixes[self.settled].text, stops)
        if policy.exceeds(branch.end) and not branch.pause_past_target:
            branch.finish_reason = "stop"
            return False
        if len(branch.tokens) >= min(self.limit, self._reasoned + self._answer_limit):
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
        kept, complete = len(branch.tokens), branch.finish_reason == "stop"
        if cut := self.policy.exceeds(branch.end):
            complete = bool(branch.whole) and branch.whole[-1] >= self.settled
            kept = branch.whole[-1] if complete else last_word(branch, self.settled)
        end, prompt = branch.prefixes[kept], user_text(self.messages)
        text, reasoning = end.text, branch.tokens[: self._reasoned + 1]
        achieved = {
            dial.name: dial.gauge.measure(text, prompt, end.length) if dial.gauge else None
            for dial in self._dials
        }
        return Result(
            prompt=self.request.prompt,
            controls={goal.dial.name: goal.asked for goal in self.goals},
            text=text,
            achieved=achieved,
            missed=[g.dial.name for g in self.goals if g.dial.gauge and not g.met(achieved[g.dial.name])],
            decoding=self.request.decoding,
            finish_reason=("stop" if complete else "length") if cut else branch.finish_reason or "length",
            complete=complete and self.policy.ends_properly(branch, kept),
            tokens_generated=self.tokens_generated,
            tokens_kept=kept + (branch.took_end_token and not cut),
            prompt_tokens=len(self.prompt.ids),
            reasoning=self.conditioner.encoder.decode_reasoning(reasoning) if self._reasoned else None,
        )


def _statements(request: Request, guided: Sequence[tuple[Goal, Steerer]], prompt: str) -> list[str]:
    if request.decoding == "plain" or request.state_target is False:
        return []
    heeded = [
        (goal, each.calibration) for goal, each in guided if request.state_target or each.calibration.stated
    ]
    sentences = filter(None, (statement(goal, calibration, prompt) for goal, calibration in heeded))
    # An English sentence would pull the answer to another language's question into English.
    return [each for each in sentences if request.state_target or is_english(prompt) or not is_english(each)]
