"""What a measurable attribute of text has to provide."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class Attribute(Protocol):
    """A name, a range, and a function from text to a number.

    Optional members add speed or reach:

    - `description`: one line for `ctrlkit attributes`.
    - `measure_batch(texts)`: many values at once. It also marks the attribute as slow, unless
      `slow = False`, and decoding measures a slow attribute only at the ends of sentences.
    - `measure_incremental(text, state)`: returns `(value, state)`. `state` is None, or what an earlier
      call returned for a prefix of `text`. A state may be used many times, so never change one.
    - `tolerance`: the error that still counts as a hit: a number, or a function of the target.
    - `grows`: whether the value only rises as text is added. Training works it out when it is absent.
    - `settings` and `configure(**settings)`: a JSON-ready dict, saved with the checkpoint, and a method
      that returns an attribute with those settings.
    - `uses_prompt = True`: the measuring methods also get `prompt=` (`prompts=` for a batch).
    - `uses_tokens = True`: `measure` and `measure_incremental` also get `tokens=`, the text's length in
      tokens of the model in use, or None where there is no model.
    - `instructions`: sentences with `{value}` in them that ask for the attribute in words.
    - `in_words(value)`: a sentence that describes such a text, where a model makes little of the number.
      A guide states its target with it.
    - `next_line(text)`: for a count whose units each start a line, how the next one starts, such as "4.".
    - `wide_bounds`: for a count, the range that a guide may be asked for, beyond what it was trained on.
    - `revision`: a whole number, 0 if absent. Raise it when `measure` is corrected, and checkpoints that
      were trained on a lower one still open.

    `measure` returns None for text that is too short to have a value.
    """

    @property
    def name(self) -> str: ...

    @property
    def bounds(self) -> tuple[float, float]: ...

    def measure(self, text: str) -> float | None: ...

    def clamp(self, value: float) -> float: ...


class BaseAttribute:
    """Supplies `clamp`. A subclass sets `name` and `bounds` and writes `measure`."""

    name: str
    bounds: tuple[float, float]

    def clamp(self, value: float) -> float:
        lower, upper = self.bounds
        return min(max(value, lower), upper)
