"""Checked access to an attribute: the one place that calls a plugin's code and knows its optional members."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from ctrlkit.errors import CtrlkitError, PluginError, first_line

BATCH_SIZE = 64
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


def is_number(value: object) -> bool:
    # The usual types come first, since asking an abstract class takes several times as long.
    return isinstance(value, (int, float, Real)) and not isinstance(value, bool) and math.isfinite(value)


def check_bounds(bounds: Any, owner: str) -> tuple[float, float]:
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(is_number, bounds))):
        raise CtrlkitError(f"{owner} has bounds {bounds!r}. Give two finite numbers, lower then upper.")
    if bounds[0] >= bounds[1]:
        raise CtrlkitError(f"{owner} has reversed or empty bounds {bounds!r}. Put the lower one first.")
    return float(bounds[0]), float(bounds[1])


def check_new_bounds(bounds: Mapping[str, Any], names: Sequence[str]) -> None:
    for name, ends in bounds.items():
        if name not in names:
            raise CtrlkitError(f"There are bounds for '{name}', which isn't in use. Use {', '.join(names)}.")
        check_bounds(ends, f"'{name}'")


@dataclass(frozen=True)
class Gauge:
    """An attribute and where it came from. Whatever its code does wrong becomes an error that names both."""

    attribute: Any
    package: str | None = None
    version: str | None = None
    tokenize: Callable[[str], Sized] | None = field(default=None, compare=False, repr=False)
    """By the model in use, if there is one."""

    def __post_init__(self) -> None:
        name = getattr(self.attribute, "name", None)
        if isinstance(self.attribute, type):
            raise CtrlkitError(f"{self.attribute.__name__} is a class. Pass an instance of it.")
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise CtrlkitError(
                f"{type(self.attribute).__name__} has the name {name!r}. "
                "Give it a `name` of letters, digits and underscores."
            )
        for member in ("measure", "clamp"):
            if not callable(getattr(self.attribute, member, None)):
                raise CtrlkitError(f"{self} has no `{member}` method. Add one: see ctrlkit.Attribute.")
        check_bounds(getattr(self.attribute, "bounds", None), str(self))
        # Read now, so that a fault shows before training and can't break the listing of other attributes.
        with self._blame("description"):
            str(self.description)
        with self._blame("settings"):
            json.dumps(self.settings, allow_nan=False)
        if type(self.revision) is not int or self.revision < 0:
            raise CtrlkitError(f"{self} has the revision {self.revision!r}. Give a whole number, 0 or more.")

    def __str__(self) -> str:
        return f"Attribute '{self.name}'" + (f" (from {self.package})" if self.package else "")

    @property
    def name(self) -> str:
        return self.attribute.name

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.attribute.bounds[0]), float(self.attribute.bounds[1])

    @property
    def wide_bounds(self) -> tuple[float, float] | None:
        declared = getattr(self.attribute, "wide_bounds", None)
        if declared is None:
            return None
        lower, upper = check_bounds(declared, f"{self}, in `wide_bounds`,")
        return min(lower, self.bounds[0]), max(upper, self.bounds[1])

    @property
    def description(self) -> str:
        text = getattr(self.attribute, "description", None) or type(self.attribute).__doc__ or ""
        return str(text).strip().partition("\n")[0]

    @property
    def slow(self) -> bool:
        return bool(getattr(self.attribute, "slow", hasattr(self.attribute, "measure_batch")))

    @property
    def grows(self) -> bool | None:
        return getattr(self.attribute, "grows", None)

    @property
    def uses_tokens(self) -> bool:
        return bool(getattr(self.attribute, "uses_tokens", False))

    @property
    def revision(self) -> int:
        return getattr(self.attribute, "revision", 0)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(getattr(self.attribute, "settings", {}))

    @property
    def instructions(self) -> Sequence[str]:
        default = f"Respond to the following with a {self.name.replace('_', ' ')} of {{value}}."
        declared = getattr(self.attribute, "instructions", None) or default
        return (declared,) if isinstance(declared, str) else declared

    @property
    def has_lines(self) -> bool:
        return hasattr(self.attribute, "next_line")

    def next_line(self, text: str) -> str:
        return str(self._call("next_line", text))

    def in_words(self, value: float) -> str | None:
        return str(self._call("in_words", value)) if hasattr(self.attribute, "in_words") else None

    def tolerance(self, target: float) -> float | None:
        declared = getattr(self.attribute, "tolerance", None)
        value = self._call("tolerance", target) if callable(declared) else declared
        if value is not None and not (is_number(value) and value >= 0):
            raise CtrlkitError(f"{self} has a tolerance of {value!r} at {target}. Give a number, 0 or more.")
        return value

    def clamp(self, value: float) -> float:
        clamped = self._call("clamp", value)
        if not is_number(clamped):
            raise CtrlkitError(f"{self} clamped {value} to {clamped!r}. Make `clamp` return a finite number.")
        return clamped

    def configured(self, settings: Mapping[str, Any]) -> Gauge:
        wanted = {**self.settings, **settings}
        if unknown := sorted(wanted.keys() - self.settings.keys()):
            known = ", ".join(self.settings) or "none"
            raise CtrlkitError(f"{self} has no setting '{unknown[0]}'. Its settings: {known}.")
        return self if wanted == self.settings else self.rebuilt(wanted)

    def rebuilt(self, settings: Mapping[str, Any]) -> Gauge:
        new = self._call("configure", **settings)
        if getattr(new, "name", None) != self.name:
            raise CtrlkitError(f"{self} got {new!r} from `configure`. Return an attribute of the same name.")
        return replace(self, attribute=new)

    def with_tokenizer(self, tokenize: Callable[[str], Sized]) -> Gauge:
        return replace(self, tokenize=tokenize) if self.uses_tokens else self

    def measure(self, text: str, prompt: str = "", tokens: int | None = None) -> float | None:
        """`tokens` is how many the text was generated in, which may be more than it encodes to."""
        sight = self._sight(prompt=prompt) | self._length(text, tokens)
        return self._checked(self._call("measure", text, **sight), text)

    def measure_all(self, texts: Sequence[str], prompts: Sequence[str]) -> list[float | None]:
        if self.uses_tokens or not hasattr(self.attribute, "measure_batch"):
            return [self.measure(text, prompt) for text, prompt in zip(texts, prompts, strict=True)]
        values: list[float | None] = []
        for start in range(0, len(texts), BATCH_SIZE):
            batch = list(texts[start : start + BATCH_SIZE])
            sight = self._sight(prompts=list(prompts[start : start + BATCH_SIZE]))
            with self._blame("measure_batch"):
                found = list(self.attribute.measure_batch(batch, **sight))
            if len(found) != len(batch):
                raise CtrlkitError(f"{self} gave {len(found)} values for {len(batch)} texts. Fix the plugin.")
            values += map(self._checked, found, batch, strict=True)
        return values

    def measure_prefix(
        self, text: str, prompt: str, state: Any, tokens: int | None = None
    ) -> tuple[float | None, Any]:
        """The value of an unfinished text, and the state for the next call.

        A ratio over a word or two often divides by zero or gives NaN. Here that only means "no value yet".
        """
        sight = self._sight(prompt=prompt) | self._length(text, tokens)
        incremental = hasattr(self.attribute, "measure_incremental")
        try:
            if incremental:
                value, state = self.attribute.measure_incremental(text, state, **sight)
            else:
                value = self.attribute.measure(text, **sight)
        except Exception as error:
            too_short = isinstance(error, ArithmeticError | LookupError | ValueError)
            if too_short and not isinstance(error, CtrlkitError):
                return None, state
            raise self._failure("measure_incremental" if incremental else "measure", error) from error
        return (float(value) if isinstance(value, bool) or is_number(value) else None), state

    def _sight(self, **prompt: Any) -> dict[str, Any]:
        return prompt if getattr(self.attribute, "uses_prompt", False) else {}

    def _length(self, text: str, tokens: int | None) -> dict[str, int | None]:
        if not self.uses_tokens:
            return {}
        return {"tokens": len(self.tokenize(text)) if tokens is None and self.tokenize else tokens}

    def _call(self, member: str, *args: Any, **kwargs: Any) -> Any:
        with self._blame(member):
            return getattr(self.attribute, member)(*args, **kwargs)

    @contextmanager
    def _blame(self, member: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise self._failure(member, error) from error

    def _failure(self, member: str, error: BaseException) -> CtrlkitError:
        if isinstance(error, CtrlkitError):
            return PluginError(f"{self}: {error}")
        return PluginError(f"{self} failed in `{member}` ({first_line(error)}). Fix it or its settings.")

    def _checked(self, value: Any, text: str) -> float | None:
        if value is None:
            return None
        if isinstance(value, bool) or is_number(value):
            return int(value) if value == int(value) else float(value)
        raise CtrlkitError(
            f"{self} returned {value!r} for {text[:40]!r}. "
            "`measure` must return a finite number, or None for text that is too short."
        )
