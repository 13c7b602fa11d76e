"""Guides on answers that another library samples. Nothing can be taken back there, so it is one pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ctrlkit.core.dial import Goal
from ctrlkit.decoding.editing import edit_logits
from ctrlkit.decoding.policy import Draft, Policy, Shortlist
from ctrlkit.decoding.steering import Reading, Steerer
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.engines.json_form import MARKS, JsonForm
from ctrlkit.errors import CtrlkitError
from ctrlkit.model.transfer import send

_TIER = 200.0
"""In nats. A token this far below another is sampled only if that one is masked."""
_LAST_RESORT = 50 * _TIER
_SHORT_SENTENCE = 10
"""In tokens."""
_RARE_CHARACTER = " \u9f98"
"""It stands in for one whose first bytes a token holds."""


class Guides:
    """What all the answers of one model share."""

    def __init__(self, vocabulary: Vocabulary, steerers: Mapping[str, Steerer], size: int) -> None:
        """`size` is the length of a row of logits."""
        self.vocabulary, self.steerers, self.size = vocabulary, steerers, size
        encoder = vocabulary.encoder
        self.stops = [i for i in dict.fromkeys([encoder.terminator, *encoder.stop_ids]) if i < size]
        self.marks = {mark: encoder.encode_text(f"\n{mark}")[-1] for mark in MARKS}

    def read_prompt(self, prompt: Sequence[int]) -> tuple[str, str]:
        """The user's last turn and what follows it. With no chat template, the whole prompt and nothing."""
        decode, (opening, closing) = self.vocabulary.encoder.decode, self._round_a_turn
        _, found, turn = decode(prompt, special=True).rpartition(opening)
        words, closed, rest = turn.partition(closing)
        return (words.strip(), rest) if found and closed else (decode(prompt), "")

    @cached_property
    def _round_a_turn(self) -> tuple[str, str]:
        encoder, mark = self.vocabulary.encoder, "ctrlkitmark"
        chat = [{"role": role, "content": mark} for role in ("user", "assistant", "user")]
        first, _, later, after = encoder.decode(encoder.encode_prompt(chat).ids, special=True).split(mark)
        # What follows the first token can depend on the caller's settings, such as for reasoning.
        closing = encoder.decode(encoder.encode_markup(after.strip())[:1], special=True)
        opening = next((later[i:] for i in range(len(later)) if first.endswith(later[i:])), later)
        return opening or "\n", closing or "\n"


class Follower:
    """One answer. What its attributes raise is kept in `error`, so that the rest of a batch goes on."""

    def __init__(
        self,
        guides: Guides,
        goals: Sequence[Goal],
        prompt: Sequence[int],
        schema: Any = None,
        on_error: Sequence[int] = (),
    ) -> None:
        """A grammar holds it to `schema`, if it has one. After an error it ends on a token of `on_error`."""
        self._guides, self._goals, self._on_error = guides, goals, on_error
        self._form: JsonForm | None = None
        self._owed: tuple[str, ...] = ()
        self._full = False
        """Whether a cap has left no room for what the model wanted to say."""
        self._stops = guides.stops
        self.ended = False
        self.error: Exception | None = None
        with self._fence():
            self._form = None if schema is None else JsonForm(schema)
            self._prompt, rest = guides.read_prompt(prompt)
            self.policy = self._policy(goals)
            # The caller chose whether the model reasons first, and its prompt shows how.
            self.draft = Draft([], [self.policy.tracker.start(from_prompt="</think>" not in rest)])
            if rest.rstrip().endswith("<think>") and not self.draft.end.reasoning:
                for token in guides.vocabulary.encoder.encode_markup("<think>"):
                    self.policy.feed(self.draft, token)
            self._make_room()

    def feed(self, token: int) -> None:
        if token in self._stops:
            # If the sampler goes on, this one isn't among its end tokens, but another may be.
            self.ended, self._stops = True, sorted(self._stops, key=token.__eq__)
        if self.ended:
            return
        with self._fence():
            if self._form and (self.error or not self.draft.end.reasoning):
                self._form.read(self._guides.vocabulary.text(token))
            if not self.error:
                self.policy.feed(self.draft, token)
                self._make_room()

    def recall(self, earlier: Follower) -> None:
        """Takes from an earlier reading of the same answer what only its logits showed."""
        if not (self.error or earlier.error):
            self.draft.refused = [each for each in earlier.draft.refused if each < len(self.draft.tokens)]

    def allowed(self, shortlist: Shortlist | CtrlkitError) -> dict[int, float] | None:
        """Near a cap or after an error, the only tokens that may come next, with their logits."""
        with self._fence():
            if isinstance(shortlist, CtrlkitError):
                raise shortlist
            fitting = self._fitting([each for each in shortlist if math.isfinite(each[1])])
            return None if fitting is None else self.ways_out() | {t: -regret for t, regret in fitting}
        return self.ways_out()

    def ways_out(self) -> dict[int, float]:
        """The tokens that end the answer soonest, each preferred to all after it."""
        tokens = [*(self._on_error if self.error else ()), *self._stops]
        if self._form:
            tokens += [self._guides.marks[mark] for mark in ('"' if self._form.in_string else MARKS)]
        return {token: -_TIER * rank for rank, token in enumerate(tokens, 1)}

    def _policy(self, goals: Sequence[Goal]) -> Policy:
        return Policy(self._guides.vocabulary, self._guides.steerers, goals, self._prompt, "single-pass")

    def _make_room(self) -> None:
        """Under a grammar, guides act only on prose, and aim short by what it will add."""
        if not self._form:
            return
        self.draft.unguided = not self._form.in_prose
        if (owed := self._form.owed) != self._owed:
            text, tokens = (
                "".join(owed),
                sum(map(len, map(self._guides.vocabulary.encoder.encode_text, owed))),
            )
            self._owed, self.policy = owed, self._policy([self._less(g, text, tokens) for g in self._goals])

    def _less(self, goal: Goal, text: str, tokens: int) -> Goal:
        if not (goal.dial.direction and goal.dial.gauge) or goal.lower == goal.upper:
            return goal
        measure = goal.dial.gauge.measure_prefix
        after, before = (measure(t, self._prompt, None, n)[0] or 0 for t, n in ((text, tokens), ("", 0)))
        return replace(goal, lower=goal.lower - after + before, upper=goal.upper - after + before)

    def _fitting(self, shortlist: Shortlist) -> Shortlist | None:
        policy, end, form = self.policy, self.draft.end, self._form
        if not policy.capped or end.reasoning:
            return None
        self._full |= policy.exceeds(end)
        if form and not form.in_string:
            # Half a number would be another number.
            text = self._guides.vocabulary.text
            digits = [each for each in shortlist[:1] if form.continues_number(text(each[0]))]
            return digits if self._full else None
        if self._full:
            return []
        near = [
            (steerer, policy.goals[index], end.values[index])
            for steerer, index in policy.guided.items()
            if steerer.dial.direction
            and math.isfinite(policy.goals[index].far)
            and steerer.is_active(Reading(policy.goals[index], end, policy.tracker, index))
        ]
        if not near:
            return None
        if form and end.sentence_ended and min(_tokens_left(*each) for each in near) < _SHORT_SENTENCE:
            # A guide would end the answer here. Inside a string, that takes a quotation mark.
            return []
        room = min(_steps_left(goal, value) for _, goal, value in near)
        room -= len(end.raw) - len(end.text) + len(end.pending)
        fitting = [each for each in shortlist if self._fits(each[0], room)]
        if fitting[:1] == shortlist[:1]:
            return fitting
        # Any other token that fits would only put off the end, with a comma or a part of a word.
        self._full, marks = True, self._guides.vocabulary.encoder.mark_ids
        return [] if self.draft.unguided else [each for each in fitting if each[0] in marks][:1]

    def _fits(self, token: int, room: float) -> bool:
        vocabulary, end, extend = self._guides.vocabulary, self.draft.end, self.policy.tracker.extend
        if token in vocabulary.stops or len(vocabulary.text(token).encode()) < room:
            return True
        after = extend(end, [token])[0]
        if after.pending and not end.pending:
            after = extend(end, vocabulary.encoder.encode_text(_RARE_CHARACTER))[-1]
        return not self.policy.exceeds(after)

    @contextmanager
    def _fence(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error


def _tokens_left(steerer: Steerer, goal: Goal, value: float | None) -> float:
    return abs(goal.far - (value or 0)) / steerer.calibration.unit * steerer.calibration.typical


def _steps_left(goal: Goal, value: float | None) -> float:
    """A built-in count takes at most one step for each byte. Of any other, nothing can be assumed."""
    dial = goal.dial
    known = dial.gauge and dial.gauge.package == "ctrlkit"
    return (goal.far - value) / dial.step if known and dial.step and value is not None else 0.0


def steer(logits: Tensor, followers: Mapping[int, Follower]) -> None:
    """Edits in place the row of each follower. A token that was masked stays so."""
    if not followers:
        return
    going = {row: each for row, each in followers.items() if not (each.ended or each.error)}
    over = {row: each for row, each in followers.items() if row not in going}
    rows = send([*going, *over], logits.device)
    own = logits.index_select(0, rows).float()
    edited, pairs = own.clone(), [(each.policy, each.draft) for each in going.values()]
    shortlists = edit_logits(edited[: len(going)], pairs) if going else []
    choices = [
        *map(Follower.allowed, going.values(), shortlists, strict=True),
        *map(Follower.ways_out, over.values()),
    ]
    keep_only(edited, {row: tokens for row, tokens in enumerate(choices) if tokens})
    # A grammar may mask all that the policy allows. Then the model chooses among the rest.
    edited = torch.fmax(edited, own - _LAST_RESORT).masked_fill_(own.isneginf(), -torch.inf)
    logits.index_copy_(0, rows, edited.to(logits.dtype))


def keep_only(logits: Tensor, choices: Mapping[int, Mapping[int, float]]) -> None:
    """Leaves some rows only the given tokens, with the given logits."""
    if entries := [(row, *entry) for row, tokens in choices.items() for entry in tokens.items()]:
        rows, tokens, values = (send(each, logits.device) for each in zip(*entries, strict=True))
        logits.index_fill_(0, send(list(choices), logits.device), -torch.inf)
        logits.index_put_((rows, tokens), values)
