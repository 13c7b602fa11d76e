"""One cell's value as text, a number, a conversation or a request's controls."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ctrlkit.core.messages import ROLES, Messages
from ctrlkit.errors import CtrlkitError

ROLE_NAMES = {role: role for role in ROLES} | {"developer": "system", "human": "user", "prompter": "user"}
ROLE_NAMES |= dict.fromkeys(("gpt", "model", "bot"), "assistant")
# "1,234" is left out: it could as well be a thousand and more.
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+")


class _Spelled(float):
    """A JSON number that prints as it was written, so that the answer 1.50 keeps its zero."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def parse_float(spelling: str) -> float:
    return plain if str(plain := float(spelling)) == spelling else _Spelled(spelling)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple):
        return not value
    # pandas marks a missing value with NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    if not isinstance(value, str) and isinstance(value, Mapping | list | tuple | bytes) and value:
        kind = (
            "an object" if isinstance(value, Mapping) else "bytes" if isinstance(value, bytes) else "a list"
        )
        raise CtrlkitError(f"it holds {kind} where text should be. Write it as one string.")
    if is_blank(value) or value in ({}, b""):
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CtrlkitError("it holds half of a character (a lone surrogate). Remove it.") from None
    return text


def as_number(value: object) -> float:
    text = as_text(value).strip()
    plain = {"true": "1", "false": "0"}.get(text.lower(), text).replace("\N{MINUS SIGN}", "-")
    with suppress(ValueError):
        number = float(plain.replace(",", ".") if _DECIMAL_COMMA.fullmatch(plain) else plain)
        if math.isfinite(number):
            return number
    raise CtrlkitError(f"{text[:40]!r} is not a plain number. Write it like 1234.5, or leave the cell empty.")


def from_json(value: object, example: str) -> Any:
    """A nested value, which a CSV file can only hold as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        raise CtrlkitError(f"it is not valid JSON. Write it like {example}.") from None


def as_json(value: object) -> Any:
    """The value in JSON's own types: a date becomes text, and NaN null."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def as_controls(value: object) -> dict[str, object]:
    example = '{"word_count": 50}'
    if not isinstance(controls := from_json(value, example), Mapping):
        raise CtrlkitError(f"it is not an object of names and values. Write it like {example}.")
    return dict(controls)


def as_turns(value: object) -> Messages:
    """A conversation in the chat or the ShareGPT form."""
    example = '[{"role": "user", "content": "..."}]'
    turns = from_json(value, example)
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise CtrlkitError(f"it is not a list of messages. Write it like {example}.")
    return [_turn(turn, number) for number, turn in enumerate(turns, 1)]


def _turn(turn: Mapping[str, Any], number: int) -> dict[str, str]:
    role = turn.get("role") or turn.get("from")
    if role is None or not turn.keys() & {"content", "value"}:
        raise CtrlkitError(f"message {number} needs a 'role' and a 'content'. Add them.")
    if (known := ROLE_NAMES.get(str(role).strip().lower())) is None:
        raise CtrlkitError(f"message {number} has the role {role!r}. Use {', '.join(ROLES)}.")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise CtrlkitError(f"message {number} has a part that is not text, such as an image. Remove it.")
        content = "\n".join(map(str, parts))
    weight = {"weight": "0"} if turn.get("weight") in (0, "0") else {}
    return {"role": known, "content": as_text(content), **weight}
