"""Options and value parsing that several commands share."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from ctrlkit.core.request import MODES
from ctrlkit.data.rows import Columns
from ctrlkit.errors import CtrlkitError

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


column_options = together(
    click.option("--prompt-column", metavar="NAME", help="The column of prompts, if it has an unusual name."),
    click.option("--answer-column", metavar="NAME", help="The column of answers, likewise."),
    click.option("--context-column", metavar="NAME", help="A column of text to add after each prompt."),
    click.option("--split", help="The split of a Hub data set.  [default: train]"),
)
setting_option = click.option(
    "--setting", "settings", multiple=True, metavar="NAME.KEY=VALUE", help="A setting of an attribute."
)
bounds_option = click.option(
    "--bounds", multiple=True, metavar="NAME=LO:HI", help="Replace an attribute's bounds."
)
set_option = click.option(
    "--set", "targets", multiple=True, metavar="NAME=VALUE", help="A value (50) or a range (40:60 or :100)."
)
hardware_options = together(
    click.option("--device", help="cpu, cuda, cuda:1 or mps.  [default: the best at hand]"),
    click.option("--dtype", help="float32 or bfloat16.  [default: chosen for the device]"),
)
model_options = together(
    hardware_options, click.option("--batch-size", type=int, help="Answers decoded at once.  [default: 32]")
)
decoding_options = together(
    click.option("--decoding", type=click.Choice(MODES), help="[default: search]"),
    click.option("--temperature", type=float, help="[default: 0, which is greedy]"),
    click.option("--top-p", type=float, help="[default: 1]"),
    click.option("--max-tokens", type=int, help="A hard limit, which wins over any target."),
    click.option("--budget", type=float, help="Most tokens to sample for each one kept.  [default: 6]"),
    click.option("--clamp", is_flag=True, help="Move a target outside the trained range to its nearest end."),
)


def only_given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drops options that weren't typed, so that each default is written once, in the Python interface."""
    typed = {k: v for k, v in values.items() if v is not None and v is not False and v not in ((), {})}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in typed.items()}


def take_columns(given: dict[str, Any]) -> Columns:
    return Columns(*(given.pop(f"{kind}_column") for kind in ("prompt", "answer", "context")))


def take_attribute_options(given: dict[str, Any]) -> dict[str, Any]:
    settings = attribute_settings(given.pop("settings"))
    return {"bounds": bounds(given.pop("bounds")), "attribute_settings": settings}


def take_model_options(given: dict[str, Any]) -> dict[str, Any]:
    return only_given({key: given.pop(key) for key in ("device", "dtype", "batch_size")})


def reference_model(name: str) -> str | None:
    return None if name.lower() == "none" else name


def bounds(items: Iterable[str]) -> dict[str, tuple[float, ...]]:
    return numbers(items, "NAME=LO:HI")


def assignments(items: Iterable[str], form: str) -> dict[str, str]:
    """`NAME=VALUE` pairs as a dict. `form` shows the user what was expected."""
    found: dict[str, str] = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise CtrlkitError(f"Can't read '{item}'. Write it as {form}.")
        if name in found:
            raise CtrlkitError(f"'{name}' is given twice. Keep one.")
        found[name] = value
    return found


def numbers(items: Iterable[str], form: str) -> dict[str, tuple[float, ...]]:
    """Pairs whose values are numbers between colons, as many as `form` shows."""
    found = {}
    for name, value in assignments(items, form).items():
        try:
            found[name] = tuple(map(float, value.split(":")))
        except ValueError:
            found[name] = ()
        if len(found[name]) != form.count(":") + 1:
            raise CtrlkitError(f"Can't read '{name}={value}'. Write it as {form}.")
    return found


def attribute_settings(items: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Settings by attribute. A value is JSON where it can be, and text otherwise."""
    found: dict[str, dict[str, Any]] = {}
    for path, value in assignments(items, "--setting NAME.KEY=VALUE").items():
        name, _, key = path.partition(".")
        try:
            found.setdefault(name, {})[key] = json.loads(value)
        except ValueError:
            found[name][key] = value
    return found


def echo_json(record: object) -> None:
    click.echo(json.dumps(record, ensure_ascii=False))
