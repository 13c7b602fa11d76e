"""Every rule about which token may come next. A policy is fed tokens and edits logits, on any engine."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ctrlkit.attributes.sentences import ends_on_list_item, ends_sentence
from ctrlkit.core.dial import Goal
from ctrlkit.core.tidiness import is_laid_out, is_open, json_opening
from ctrlkit.core.tracker import Prefix, Tracker
from ctrlkit.decoding.candidates import Place
from ctrlkit.decoding.closing import Closing
from ctrlkit.decoding.freshness import RECENT, is_circling, worn_penalties
from ctrlkit.decoding.loops import loop_penalties
from ctrlkit.decoding.pacing import Pacing
from ctrlkit.decoding.runaways import runaway_penalties
from ctrlkit.decoding.sections import Sections, is_exhausted
from ctrlkit.decoding.statement import Echoes
from ctrlkit.decoding.steering import Reading, Steerer
from ctrlkit.decoding.vocabulary import Vocabulary, ends_inside_word

PHRASE = 10
"""An answer of up to this many tokens may be a bare word or phrase."""
_TAIL = 200
_REMEMBERED = 256
_FRAGMENT = 4
_STALLED = 5
_HOPELESS = 24
_BREAK = 0.75
_INSISTING = 2.0
"""Both as shares of the reach."""
_SECTION = 120
"""In tokens. With this many still to write, an answer that would end gets a new section."""
_TOO_FAR = 400
"""With this many, one that has nothing left to say may end."""
_BLOCK_ENDS = ("\n```", "}", '"]', "\n]")
_CLOSERS = 5
_DESPERATE = 0.002
"""A single pass runs on, rather than take a mark that is this much less likely than a rare one."""
Shortlist = list[tuple[int, float]]
"""The best tokens at a position, each with its regret: how far its logit falls short of the first's."""


@dataclass(eq=False)
class Draft:
    """An answer so far. It holds all of a policy's state, so one policy can follow many."""

    tokens: list[int]
    prefixes: list[Prefix]
    """The answer before each token, then after the last."""
    unguided: bool = field(default=False, kw_only=True)
    """Whether the model is let go its own way, to see if that fits."""
    closing: dict[int, float] = field(default_factory=dict, kw_only=True)
    """At each position where a count steered, the model's own probability of ending the sentence or line."""
    refused: list[int] = field(default_factory=list, kw_only=True)
    """The positions where the model would have ended, had its count not been short."""

    force: float = field(default=1.0, kw_only=True)
    """The share of their strength that guides use."""
    regrets: dict[int, dict[int, float]] = field(default_factory=dict, kw_only=True)
    """For the search, at each position where a count steered: each candidate's regret, by the model alone."""

    @property
    def end(self) -> Prefix:
        return self.prefixes[-1]

    @property
    def may_end_unmarked(self) -> bool:
        """Whether it stops on a phrase, a list item, code or JSON, which need no full stop."""
        text = self.end.text[-_TAIL * 4 :]
        is_phrase = self.end.length <= PHRASE and not any(
            p.sentence_ended for p in self.prefixes[-PHRASE - 1 :]
        )
        return text[-1:] not in ",:;-" and (
            is_phrase or ends_on_list_item(text) or text.endswith(_BLOCK_ENDS)
        )

    @property
    def takes_a_mark(self) -> bool:
        """Whether a full stop would end a sentence here, and not follow a space, an initial or a number."""
        if self.end.sentence_ended or self.end.raw[-1:] in " \n,:;-(":
            return False
        tail = self.end.raw[-_TAIL:]
        # A word ends a sentence or not whatever came before it, so its verdict is often remembered.
        word = tail.rpartition(" ")[2]
        return ends_sentence(f"and {word}." if word.isalpha() else f"{tail}.")


class Policy:
    def __init__(
        self,
        vocabulary: Vocabulary,
        steerers: Mapping[str, Steerer],
        goals: Sequence[Goal],
        prompt: str,
        mode: str,
        hold_until: float = math.inf,
        stated: Sequence[str] = (),
        repeats: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        """In `plain` mode only guides act. From `hold_until` tokens on, the answer may always end.

        `stated` holds the sentences that put the targets in the prompt.
        `repeats` holds a request's presence penalty and its frequency penalty.
        """
        self.vocabulary, self.goals, self._hold_until = vocabulary, goals, hold_until
        self.tracker = Tracker(vocabulary.encoder, [g.dial.gauge for g in goals if g.dial.gauge], prompt)
        self.guided = {steerers[g.dial.name]: i for i, g in enumerate(goals) if g.dial.name in steerers}
        """Each guide that is in use, with its goal's index."""
        self.restrains = mode != "plain"
        self.acts = self.restrains or bool(self.guided) or any(repeats)
        self._presence, self._frequency = repeats
        self._prompt = prompt
        self._caps = [
            (i, g) for i, g in enumerate(goals) if g.dial.direction and g.lower != g.upper and self.restrains
        ]
        self.capped = any(math.isfinite(goal.far) for _, goal in self._caps)
        self._echoes = Echoes(stated, prompt, vocabulary)
        self._leans = self.restrains and any(not steerer.dial.direction for steerer in self.guided)
        calibrations = [steerer.calibration for steerer in self.guided]
        self._reach = min((each.reach for each in calibrations), default=0.0)
        self._rare_closing = min((each.rare_closing for each in calibrations), default=0.0)
        # The search judges every ending for itself, and would rather have a doubtful one than none.
        self._least_closing = 0.0 if mode == "search" else self._rare_closing * _DESPERATE
        self.usual_closing = min((each.usual_closing for each in calibrations), default=None)
        lined = [i for each, i in self.guided.items() if each.dial.gauge and each.dial.gauge.has_lines]
        self._pacing = (
            Pacing(goals, lined[0], vocabulary, _INSISTING * self._reach)
            if lined and self.restrains
            else None
        )
        self._sections = Sections(vocabulary, prompt, _INSISTING * self._reach)
        self.minds_strain = mode == "search" and bool(self.guided) and not (self._leans or self._pacing)
        """Whether only a landing has reason to leave the model's own wording."""

    def start(self) -> Draft:
        return Draft([], [self.tracker.start(from_prompt=True)])

    def feed(self, draft: Draft, token: int) -> None:
        draft.prefixes += self.tracker.extend(draft.end, [token])
        draft.tokens.append(token)
        if len(draft.prefixes) > _REMEMBERED:
            # Each holds the text so far, so keeping them all would take memory in the square of its length.
            draft.prefixes[-_REMEMBERED] = draft.prefixes[0]

    def progress(self, prefix: Prefix) -> list[int]:
        return [goal.progress(value) for goal, value in zip(self.goals, prefix.values, strict=True)]

    def exceeds(self, prefix: Prefix) -> bool:
        """Whether a count is past the end of its range, which no answer may be."""
        return any(goal.progress(prefix.values[index]) > 0 for index, goal in self._caps)

    def ends_properly(self, draft: Draft, length: int) -> bool:
        """Whether the first `length` tokens leave nothing open, and their ending wasn't forced."""
        end = draft.prefixes[length]
        if end.text.endswith(_BLOCK_ENDS):
            # What counts in JSON is how its last string ended.
            closers = range(length, max(length - _CLOSERS, 0), -1)
            length = next((i for i in closers if draft.prefixes[i].sentence_ended), length)
        mark = next((i for i in range(length, 0, -1) if not draft.prefixes[i].sentence_ended), 0)
        forced = draft.closing.get(mark, 1.0) < self._rare_closing
        return bool(end.text) and not forced and not is_open(end.text)

    def stalls(self, draft: Draft, tokens: int) -> bool:
        """Whether a guided answer's last `tokens` tokens hold no letter or digit, outside code and tables."""
        recent = draft.tokens[-tokens:]
        wordless = len(recent) == tokens and not any(map(self.vocabulary.is_wordy, reversed(recent)))
        return bool(self.guided) and wordless and not is_laid_out(draft.end.raw)

    def gives_up(self, draft: Draft) -> bool:
        """Whether a count could only be met with a long run of farewells."""
        return is_exhausted(draft.tokens, draft.refused) and self._is_far_short(draft.end, _TOO_FAR)

    def holds_back_end(self, draft: Draft) -> bool:
        """While a count is short, unless another is past: more text would trade one miss for another."""
        if draft.end.length >= self._hold_until or self.stalls(draft, _HOPELESS) or self.gives_up(draft):
            return False
        progress = self.progress(draft.end)
        return not draft.end.text or (-1 in progress and 1 not in progress)

    def penalties(self, draft: Draft) -> dict[int, float]:
        held = self.holds_back_end(draft)
        penalties = self._repeat_penalties(draft, held) if self.restrains else {}
        if self._presence or self._frequency:
            for token, count in Counter(draft.tokens[len(draft.tokens) - draft.end.length :]).items():
                penalties[token] = penalties.get(token, 0.0) + self._presence + count * self._frequency
        penalties |= dict.fromkeys(self._echoes.forbidden(draft.end.raw), math.inf)
        if self.restrains and self.guided and not draft.unguided:
            penalties |= self._shape_penalties(draft, held)
        if held:
            penalties |= dict.fromkeys(self.vocabulary.stops, math.inf)
            # A model that may not stop would otherwise fill the gap with more marks.
            if self.guided and draft.end.sentence_ended:
                penalties |= dict.fromkeys(self.vocabulary.encoder.mark_ids, math.inf)
        return penalties

    def _repeat_penalties(self, draft: Draft, held: bool) -> dict[int, float]:
        tokens, text, vocabulary = draft.tokens, draft.end.raw, self.vocabulary
        if not (self.guided or draft.unguided):
            return loop_penalties(tokens, text, self._prompt, vocabulary)
        strained = held and (bool(draft.refused) or draft.end.length > RECENT)
        penalties = runaway_penalties(tokens, text, self._prompt, vocabulary, self._leans or strained)
        is_long = bool(self.guided) and not draft.unguided and draft.end.length > RECENT
        if (strained or is_long) and not is_laid_out(text):
            for token, penalty in worn_penalties(tokens, draft.prefixes, vocabulary).items():
                penalties[token] = penalties.get(token, 0.0) + penalty
        return penalties

    def _shape_penalties(self, draft: Draft, held: bool) -> dict[int, float]:
        """Where a guided answer's sentences, sections, items and brackets may end."""
        end, vocabulary = draft.end, self.vocabulary
        penalties: dict[int, float] = {}
        if self._leans and any(p.sentence_ended for p in draft.prefixes[-_FRAGMENT:]) and draft.takes_a_mark:
            # Sentences of a word or two would move many attributes, and ruin the text.
            penalties |= dict.fromkeys(vocabulary.encoder.mark_ids, self._reach / 2)
        # A miss that the search can rewind is better than a page of marks, and an end better than a loop.
        if self.stalls(draft, _HOPELESS) or (end.sentence_ended and not held and self._is_spent(draft)):
            penalties |= dict.fromkeys(vocabulary.stops, -3 * self._reach)
        if self._pacing:
            penalties |= self._pacing.penalties(draft.prefixes, bool(draft.refused))
        elif held and draft.refused and self._is_far_short(end) and not is_laid_out(end.raw):
            penalties |= self._sections.penalties(draft.tokens, end.raw, draft.refused)
        for steerer, closing in self._closings(draft).items():
            penalties |= closing.penalties(steerer.tokens_a_unit, _BREAK * self._reach)
        return penalties

    def _is_spent(self, draft: Draft) -> bool:
        return is_circling(draft.tokens) and not is_open(draft.end.text)

    def _is_far_short(self, end: Prefix, tokens: int = _SECTION) -> bool:
        return any(
            -self.goals[i].error(end.values[i] or 0) * steerer.dial.direction * steerer.tokens_a_unit > tokens
            for steerer, i in self.guided.items()
        )

    def paragraph_bonus(self, draft: Draft) -> float:
        """For a new paragraph, if the model would end here but may not.

        On the same line it would go on with farewells and emoji. After a break it finds more to say.
        """
        end = draft.end
        between = end.text and not (
            end.pending or ends_inside_word(end.raw) or end.raw.endswith(("\n\n", "#"))
        )
        if not (self.guided and between and self.holds_back_end(draft)):
            return 0.0
        insists = self._pacing.is_short(end) if self._pacing else self._is_far_short(end)
        return self._reach * (_INSISTING if insists else _BREAK)

    def place(self, draft: Draft, readings: Mapping[Steerer, Reading]) -> Place:
        end, counting = draft.end, any(steerer.dial.direction for steerer in readings)
        # Where an item is due to end, the answer isn't.
        could_end = counting and not (self._pacing and self._pacing.is_short(end))
        return Place(
            ends_inside_word(end.raw),
            bool(end.pending),
            draft.takes_a_mark,
            end.sentence_ended and could_end and not is_open(end.text),
            could_end and draft.may_end_unmarked and not is_open(end.text[-4 * _TAIL :]),
            not self.holds_back_end(draft),
            counting,
            self._reach,
            # Only a count has reason to end a sentence where the model hardly would.
            self._least_closing if counting else (self.usual_closing or 0) / 2,
        )

    def readings(self, draft: Draft) -> dict[Steerer, Reading]:
        """For each guide that has something to say here."""
        # Marks and spaces never overshoot, so a guide would go on with them for ever.
        if draft.unguided or self.stalls(draft, _STALLED):
            return {}
        closings, found = self._closings(draft), {}
        for steerer, index in self.guided.items():
            aim = self._pacing.aim(draft.prefixes, index) if self._pacing else self.goals[index]
            if steered := closings[steerer].aim if steerer in closings else aim:
                found[steerer] = Reading(steered, draft.end, self.tracker, index, draft.tokens)
        return {steerer: reading for steerer, reading in found.items() if steerer.is_active(reading)}

    def _closings(self, draft: Draft) -> dict[Steerer, Closing]:
        """For each guided cap that JSON is nearing."""
        if not self.capped or draft.unguided or not json_opening(draft.end.text):
            return {}
        return {
            steerer: Closing(goal, index, draft.end, self.tracker, self.vocabulary)
            for steerer, index in self.guided.items()
            if (goal := self.goals[index]).is_cap
            and steerer.is_active(Reading(goal, draft.end, self.tracker, index))
        }
