"""The search: go on while all is well, and otherwise rewind a little and try what the model nearly chose.

It knows attributes only by their measured values. Each strategy is a generator that yields branches, and is
resumed once the engine has run each of them to its next pause.
"""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

from ctrlkit.core.tidiness import json_opening, unclosed_json
from ctrlkit.core.tracker import Prefix
from ctrlkit.decoding.branch import Branch
from ctrlkit.decoding.endings import UNFINISHED, ending_costs
from ctrlkit.decoding.engine import Score
from ctrlkit.decoding.job import REWIND, Job

Strategy = Generator[list[Branch], None, Branch]


_MISSED_COUNT = 4.0
"""Worse than a doubtful ending, and better than an unfinished one."""
_WIDTHS = (2, 3, 4, 6)
_GUIDED_WIDTHS = (1, 1, 2, 2, 3)
"""Rivals in each round. A guide ranks its runners-up well, so fewer need trying at once."""
_MOST_REGRET, _MOST_GUIDED_REGRET = 5.0, 8.0
_SHORT_ANSWER = 64
"""A shorter answer gets the budget of one this long: an ending is no easier to find for being early."""
_PATIENCE = 12
_STEERING_SHARE = 0.5
_STEERING_TEMPERATURE = 0.6
_LONGEST_SENTENCE = 40
"""In tokens. Steering steps in here at the latest, while the sentence's start can still be rewound."""
_OFF_TARGET = 8.0
"""The cost of being a whole range off, for an attribute that isn't a count."""
_FORESIGHT = 2.5
_FULL_ENOUGH = 0.7
_GENTLE, _FIRMER = 0.25, 1.3
"""A guide at full strength lands at once, in odd words. With the budget to try again, it starts at this share
of its strength, which grows by that factor for each round that doesn't land."""
_TIGHT_BUDGET = 2


class _Turn(NamedTuple):
    priority: float
    branch: Branch
    position: int
    token: int
    regret: float


class Search:
    def __init__(self, job: Job, score: Score) -> None:
        self._job, self._policy, self._score = job, job.policy, score
        self._steers = any(not goal.dial.direction for goal in job.policy.goals)
        """A count can be put right at the very end. Anything else has to be steered, sentence by sentence."""
        self._foresees = self._steers and not any(
            goal.dial.gauge and goal.dial.gauge.slow for goal in job.policy.goals
        )

    def run(self, prompt_memory: object) -> Strategy:
        trunk = self._job.root()
        trunk.memory, prompt_memory = prompt_memory, None
        if not self._job.searches:
            yield [trunk]
            return trunk
        if all(goal.is_cap for goal in self._policy.goals):
            # Under caps alone, the model goes first. It is steered only from the sentence that didn't fit.
            trunk.unguided = trunk.pause_past_target = True
            yield [trunk]
            if trunk.finish_reason or self._job.request.budget == 1:
                return trunk
            trunk = yield from self._held_to_json(trunk)
            if trunk.finish_reason or self._fills_its_cap(trunk):
                return trunk
            trunk = trunk.rewound(max([self._job.settled, *trunk.whole[-1:]]))
            del trunk.alternatives[len(trunk.tokens) :]
        elif self._policy.minds_strain and self._job.request.budget > _TIGHT_BUDGET:
            trunk.force = _GENTLE
        while True:
            start = len(trunk.tokens)
            trunk.is_trunk, trunk.pause_at_sentence, trunk.pause_past_target = True, self._steers, True
            trunk.regret, trunk.temperature = 0.0, self._job.request.temperature
            trunk.pause_at_length = start + _LONGEST_SENTENCE if self._steers else None
            yield [trunk]
            if not self._is_over(trunk):
                trunk = yield from self._improve(trunk, start, ending=False)
            if self._is_over(trunk):
                return (yield from self._finish(trunk))

    def _held_to_json(self, trunk: Branch) -> Strategy:
        """JSON that doesn't fit loses any line that introduces it, and is never traded for prose."""
        job, text = self._job, trunk.end.text
        opening = json_opening(text)
        if job.settled or not (opening and unclosed_json(text)):
            return trunk
        job.settled = 1
        if not opening.start():
            return trunk
        bracket, *_ = self._policy.vocabulary.encoder.encode_text(text[opening.end() :])
        bare = trunk.rewound(0)
        bare.is_trunk = bare.unguided = bare.pause_past_target = True
        bare.alternatives = [[]]
        if job.append(bare, bracket):
            yield [bare]
        return bare

    def _fills_its_cap(self, branch: Branch) -> bool:
        """Whether its whole sentences use enough of the room to be the answer."""
        return bool(branch.whole) and branch.whole[-1] >= max(
            _FULL_ENOUGH * len(branch.tokens), self._job.settled
        )

    def _is_over(self, branch: Branch) -> bool:
        return branch.finish_reason is not None or 1 in self._policy.progress(branch.end)

    def _finish(self, trunk: Branch) -> Strategy:
        if trunk.finish_reason == "length" or self._policy.gives_up(trunk):
            return trunk
        best = yield from self._improve(trunk, 0, ending=True)
        if best.finish_reason is None and not self._policy.exceeds(best.end):
            # Every candidate ran past its target. The nearest is allowed to finish its sentence.
            best.pause_past_target, best.pause_at_length = False, None
            yield [best]
        return best

    def _improve(self, trunk: Branch, start: int, ending: bool) -> Strategy:
        """The best of `trunk` and its rivals, which share its tokens up to at least `start`."""
        job, start = self._job, max(start, self._job.settled)
        costs = dict(zip([trunk], self._costs([trunk], ending), strict=True))
        turns: list[_Turn] = []
        widths = _GUIDED_WIDTHS if self._policy.guided else _WIDTHS
        begun, unexplored, force = job.tokens_generated, [(trunk, start)], trunk.force
        for attempt in itertools.count():
            if not self._worth_more(*min(costs.values(), key=sum), len(trunk.tokens), begun):
                break
            turns += [turn for branch, first in unexplored for turn in self._turns(branch, first, ending)]
            rivals = self._rivals(turns, widths[min(attempt, len(widths) - 1)])
            if not rivals:
                break
            lands = min(hard for hard, _ in costs.values()) < _MISSED_COUNT
            force = force if lands else min(force * _FIRMER, 1.0)
            running, unexplored = [], [(rival, len(rival.tokens) + 1) for rival, _ in rivals]
            for rival, token in rivals:
                rival.force = force
                rival.pause_at_sentence, rival.pause_past_target = not ending, True
                rival.pause_at_length = len(trunk.tokens) + REWIND if ending else trunk.pause_at_length
                if job.append(rival, token):
                    running.append(rival)
            yield running
            branches = [rival for rival, _ in rivals]
            costs.update(zip(branches, self._costs(branches, ending), strict=True))
        return min(costs, key=lambda branch: sum(costs[branch]))

    def _worth_more(self, hard: float, soft: float, length: int, begun: int) -> bool:
        """Effort follows the fault: a missed count gets the whole budget, and a doubtful ending a little."""
        spent, spare = self._job.tokens_generated, self._job.request.budget - 1
        if not spare or spent >= (1 + spare) * max(length, _SHORT_ANSWER):
            return False
        return (
            hard >= _MISSED_COUNT
            or spent - begun < hard * _PATIENCE * spare
            or (soft > 0 and spent < length * (1 + spare * _STEERING_SHARE))
        )

    def _costs(self, branches: list[Branch], ending: bool) -> list[tuple[float, float]]:
        """For each branch: what is wrong with its counts and its ending, and how far off the rest are."""
        stopped = [branch for branch in branches if branch.finish_reason == "stop"]
        endings = dict(zip(stopped, ending_costs(self._job, stopped, self._score), strict=True))
        costs = []
        for branch in branches:
            is_last = ending or self._is_over(branch)
            hard = endings.get(branch, UNFINISHED if is_last else 0.0)
            if is_last:
                hard += sum(_MISSED_COUNT * (1 + error) for error in self._misses(branch.end, counts=True))
            costs.append((hard, _OFF_TARGET * sum(self._misses(branch.end, counts=False))))
        return costs

    def _misses(self, prefix: Prefix, counts: bool) -> Iterator[float]:
        """The error of each missed target of one kind, as a share of its range."""
        for goal, value in zip(self._policy.goals, prefix.values, strict=True):
            if bool(goal.dial.direction) == counts and not goal.met(value):
                yield 1.0 if value is None else abs(goal.error(value)) / goal.dial.span

    def _rivals(self, turns: list[_Turn], width: int) -> list[tuple[Branch, int]]:
        """Takes the best turns off the list, each as a rewound branch and the token to take there."""
        rivals: dict[int, tuple[Branch, int]] = {}
        untried = []
        for turn in sorted(turns, key=lambda turn: turn.priority):
            if len(rivals) == width or turn.position in rivals:
                untried.append(turn)
                continue
            rival = turn.branch.rewound(turn.position)
            rival.regret += turn.regret
            if self._steers:
                rival.temperature = rival.temperature or _STEERING_TEMPERATURE
            rivals[turn.position] = rival, turn.token
        turns[:] = untried
        return list(rivals.values())

    def _turns(self, branch: Branch, start: int, ending: bool) -> Iterator[_Turn]:
        """Where the branch could have gone another way from `start` on, short of breaking a word."""
        text = self._policy.vocabulary.text
        most = _MOST_GUIDED_REGRET if self._policy.minds_strain else _MOST_REGRET
        for position in range(start, len(branch.alternatives)):
            prefix, taken = branch.prefixes[position], branch.tokens[position : position + 1]
            inside_word = prefix.raw[-1:].isalnum()
            if prefix.pending or (inside_word and any(text(token)[:1].isalnum() for token in taken)):
                continue
            distance = len(branch.tokens) - position
            # A late turn is cheap but has little room to change anything.
            place = 0.05 * distance + 3 / (1 + distance) if ending else 6 / (1 + distance)
            for token, regret in branch.alternatives[position]:
                if regret < most and not (inside_word and text(token)[:1].isalnum()):
                    priority = branch.regret + regret + place + self._foresight(branch, position, token)
                    yield _Turn(
                        priority + branch.strain(token, length=position), branch, position, token, regret
                    )

    def _foresight(self, branch: Branch, position: int, token: int) -> float:
        """What the other word would do to the cost if all else stayed. Measuring is cheaper than sampling."""
        if not self._foresees or position == len(branch.tokens):
            return 0.0
        other = self._policy.tracker.extend(branch.prefixes[position], [token])[0]
        readings = zip(branch.end.values, branch.prefixes[position + 1].values, other.values, strict=True)
        # An early word's effect on a ratio is diluted by the text that follows it.
        weight = (position + 1) / len(branch.tokens)
        shifted = tuple(
            end if end is None or old is None or new is None else end + weight * (new - old)
            for end, old, new in readings
        )
        before, after = (
            sum(self._misses(replace(branch.end, values=v), False)) for v in (branch.end.values, shifted)
        )
        return _FORESIGHT * _OFF_TARGET * (after - before)
