"""What a user asks for, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ctrlkit.attributes.gauge import is_number
from ctrlkit.core.dial import Target, number_text
from ctrlkit.core.messages import Prompt
from ctrlkit.errors import CtrlkitError

MODES = ("search", "single-pass", "plain")
_MOST_STOPS, _LONGEST_STOP = 16, 256


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    controls: Mapping[str, Target] = field(default_factory=dict)
    decoding: str = "search"
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int | None = None
    """Makes sampling repeatable. Greedy decoding is repeatable without one."""
    max_tokens: int | None = None
    """A hard limit on the answer's tokens, which wins over any target."""
    budget: float = 6.0
    """The search stops trying once it has sampled this many tokens for each one in the answer."""
    clamp: bool = False
    """Move a target outside the trained range to the nearest value inside it, as the paper does."""
    state_target: bool | None = None
    """Whether a guide's target is also put in the prompt. By default, if training found that it helps."""
    stop: str | Sequence[str] | None = None
    """The answer ends before the first of these strings."""
    presence_penalty: float = 0.0
    """Taken off the logit of any token that the answer already holds."""
    frequency_penalty: float = 0.0
    """Taken off it once for each time that the answer holds it."""

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    def __post_init__(self) -> None:
        rules = {
            "controls": (isinstance(self.controls, Mapping), "an object of attribute names and targets"),
            "decoding": (self.decoding in MODES, f"one of {', '.join(MODES)}"),
            "temperature": (is_number(self.temperature) and self.temperature >= 0, "a number, 0 or more"),
            "top_p": (is_number(self.top_p) and 0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (self.seed is None or isinstance(self.seed, int), "a whole number"),
            "max_tokens": (
                self.max_tokens is None or (isinstance(self.max_tokens, int) and self.max_tokens > 0),
                "a whole number, 1 or more",
            ),
            "state_target": (self.state_target in (None, True, False), "true or false"),
            "budget": (is_number(self.budget) and 1 <= self.budget <= 100, "a number from 1 to 100"),
            "stop": (
                isinstance(self.stops, list | tuple)
                and len(self.stops) <= _MOST_STOPS
                and all(isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP for each in self.stops),
                f"text of 1 to {_LONGEST_STOP} characters, or a list of up to {_MOST_STOPS} such",
            ),
        }
        for name in ("presence_penalty", "frequency_penalty"):
            penalty = getattr(self, name)
            rules[name] = (is_number(penalty) and -2 <= penalty <= 2, "a number from -2 to 2")
        for name, (good, wanted) in rules.items():
            if not good:
                raise CtrlkitError(f"{name} is {getattr(self, name)!r}, but must be {wanted}.")


@dataclass(frozen=True)
class Result:
    prompt: Prompt
    controls: dict[str, Any]
    """The targets, after any clamping: a number, or `[lower, upper]` with None for an open end."""
    text: str
    achieved: dict[str, float | None]
    """Every attribute of the checkpoint, measured on `text`. None where it can't be measured."""
    missed: list[str]
    """The targets that `text` doesn't meet."""
    decoding: str
    finish_reason: str
    """`stop` if the model or a stop string ended the answer, `length` if a token limit did, or `error`."""
    tokens_generated: int
    """Every token sampled, those that the search discarded too."""
    tokens_kept: int
    prompt_tokens: int
    error: str | None = None
    complete: bool = False
    """Whether the answer ended properly: not cut short, with nothing left open and no forced full stop."""
    reasoning: str | None = None
    """What a reasoning model wrote before its answer."""

    def to_dict(self) -> dict[str, Any]:
        return {
            key: value for key, value in asdict(self).items() if value or key not in ("error", "reasoning")
        }

    def summary(self) -> str:
        """One line for people: each attribute's value beside what was asked."""
        parts = []
        for name, value in self.achieved.items():
            part = f"{name}: {'not measured' if value is None else number_text(value, 4)}"
            if name in self.controls:
                target = self.controls[name]
                ends = target if isinstance(target, list) else [target]
                asked = ":".join("" if end is None else number_text(end) for end in ends)
                part += f" (asked {asked}{', missed' if name in self.missed else ''})"
            parts.append(part)
        note = "cut short by a limit" if self.finish_reason == "length" else "its ending is incomplete"
        return "; ".join(parts + [note] * (not self.complete))
