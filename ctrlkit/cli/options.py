"""Options that several commands share. Each is parsed here, so a command receives plain values."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import click

from ctrlkit.core.request import MODES
from ctrlkit.data.rows import Columns
from ctrlkit.engines.choice import ENGINES
from ctrlkit.errors import CtrlkitError

Decorator = Callable[[Any], Any]
SOURCE = "FILE_OR_HUB_ID"
FOR_MODEL = ("device", "device_map", "dtype", "batch_size", "engine", "gguf", "engine_options")


def option(names: str, value: Any, help: str | None = None, **more: Any) -> Decorator:
    """`value` is a type, `bool` for a flag, or for text the word that stands for it in the help."""
    more |= {"metavar": value} if isinstance(value, str) else {"type": value, "is_flag": value is bool}
    return click.option(*names.split(), help=help, **more)


def pairs(names: str, form: str, help: str, parse: Callable[..., Any] | None = None) -> Decorator:
    """A repeated `NAME=VALUE` option. `parse` gets the pairs as a dict, and `form` to show in a message."""

    def callback(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> Any:
        found: dict[str, str] = {}
        for item in items:
            name, equals, value = (part.strip() for part in item.partition("="))
            if not (name and equals and value):
                raise CtrlkitError(f"Can't read '{item}'. Write it as {parameter.opts[0]} {form}.")
            if name in found:
                raise CtrlkitError(f"'{name}' is given twice. Keep one.")
            found[name] = value
        return parse(found, form) if parse else found

    return option(names, form, help, multiple=True, callback=callback)


def numbers(given: dict[str, str], form: str) -> dict[str, tuple[float, ...]]:
    """Values that are numbers between colons, as many as `form` shows."""
    found = {}
    for name, value in given.items():
        with suppress(ValueError):
            found[name] = tuple(map(float, value.split(":")))
        if len(found.get(name, ())) != form.count(":") + 1:
            raise CtrlkitError(f"Can't read '{name}={value}'. Write it as {form}.")
    return found


def _values(given: dict[str, str], form: str) -> dict[str, Any]:
    """A value is JSON where it can be, and text otherwise."""
    found: dict[str, Any] = dict(given)
    for name, value in given.items():
        with suppress(ValueError):
            found[name] = json.loads(value)
    return found


def _settings(given: dict[str, str], form: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for path, value in _values(given, form).items():
        name, _, key = path.partition(".")
        found.setdefault(name, {})[key] = value
    return found


def together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


seed = option("--seed", int, "[default: 0]")
attributes = option("--attribute attributes", "NAME", "Repeat for several.", multiple=True, required=True)
settings = pairs("--setting attribute_settings", "NAME.KEY=VALUE", "A setting of an attribute.", _settings)
bounds = pairs("--bounds", "NAME=LO:HI", "Replace an attribute's bounds.", numbers)
controls = pairs("--set controls", "NAME=VALUE", "A value (50) or a range (40:60 or :100).")
others = option(
    "--with others", "DIR", "Add the guides of another checkpoint. Repeat for several.", multiple=True
)
columns = together(
    option("--prompt-column", "NAME", "The column of prompts, if it has an unusual name."),
    option("--answer-column", "NAME", "The column of answers, likewise."),
    option("--context-column", "NAME", "A column of text to add after each prompt."),
    option("--split", str, "The split of a Hub data set.  [default: train]"),
)
measuring = together(bounds, settings, columns)
hardware = together(
    option("--device", str, "cpu, cuda, cuda:1 or mps.  [default: the best at hand]"),
    option("--device-map", "MAP", "auto, or JSON, to spread a model over GPUs and memory."),
    option("--dtype", str, "float32, bfloat16 or float16.  [default: chosen for the device]"),
)
model = together(hardware, option("--batch-size", int, "Answers decoded at once.  [default: 32]"))
engine = together(
    option("--engine", click.Choice(ENGINES), "What runs the model.  [default: local]"),
    option("--gguf", "FILE", "The model's weights, for --engine llama.cpp."),
    pairs("--engine-option engine_options", "NAME=VALUE", "An option of vLLM or llama.cpp.", _values),
)
decoding = together(
    option("--decoding", click.Choice(MODES), "[default: search]"),
    option("--temperature", float, "[default: 0, which is greedy]"),
    option("--top-p", float, "[default: 1]"),
    option("--max-tokens", int, "A hard limit, which wins over any target."),
    option("--budget", float, "Most tokens to sample for each one kept.  [default: 6]"),
    option(
        "--state-target/--no-state-target",
        bool,
        "Also put a guide's target in the prompt.  [default: if it helps]",
        default=None,
    ),
    option("--clamp", bool, "Move a target outside the trained range to its nearest end."),
)


def only_given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops options that weren't typed, so that each default is written once, in the Python interface."""
    # A flag is False when it isn't typed, unless it has a --no- form.
    typed = {
        k: v for k, v in values.items() if v not in (None, (), {}) and (v is not False or k == "state_target")
    }
    return {key: list(value) if isinstance(value, tuple) else value for key, value in typed.items()}


def take(given: dict[str, Any], *keys: str) -> dict[str, Any]:
    return only_given({key: given.pop(key) for key in keys})


def take_columns(given: dict[str, Any]) -> Columns:
    return Columns(*(given.pop(f"{kind}_column") for kind in ("prompt", "answer", "context")))


def echo_json(record: object) -> None:
    click.echo(json.dumps(record, ensure_ascii=False))
