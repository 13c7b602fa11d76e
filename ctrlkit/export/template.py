"""The model's chat template, taught to take a `controls` variable.

It puts tokens or sentences where `Conditioner.prompt` does, in the Jinja that llama.cpp also reads.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ctrlkit.core.dial import Dial
from ctrlkit.export.grid import control_token, decimal, token_opening
from ctrlkit.model.conditioning import Conditioner, instruction

_OPENING = """\
{%- set ctrlkit = namespace(signal='', token='', text='', last=-1, turns=[]) -%}
{%- if controls is defined and controls is not none -%}
{%- if controls is not mapping -%}
{{- raise_exception('controls must be an object of names and numbers.') -}}
{%- endif -%}
{%- for name, value in controls.items() -%}
{%- if name not in NAMES -%}
{{- raise_exception('This model has no control ' ~ name ~ '. Its controls: ' ~ (NAMES | join(', ')) ~ '.') -}}
{%- endif -%}
{%- endfor -%}
"""
_RANGE = """\
{%- if NAME in controls -%}
{%- set ctrlkit_value = controls[NAME] -%}
{%- if ctrlkit_value is not number or not (ctrlkit_value >= LOWER and ctrlkit_value <= UPPER) -%}
{{- raise_exception(NAME ~ ' must be a number from LOWER to UPPER.') -}}
{%- endif -%}
"""
_TOKEN = """\
{%- for entry in TABLE -%}
{%- if ctrlkit_value >= entry[0] -%}{%- set ctrlkit.token = entry[1] -%}{%- endif -%}
{%- endfor -%}
{%- set ctrlkit.signal = ctrlkit.signal ~ ctrlkit.token -%}
{%- endif -%}
"""
_SENTENCE = """\
{%- set ctrlkit_value = (ctrlkit_value | int) if ctrlkit_value == (ctrlkit_value | int) else ctrlkit_value -%}
{%- set ctrlkit.signal = ctrlkit.signal ~ (PARTS | join(ctrlkit_value | string)) ~ ' ' -%}
{%- endif -%}
"""
# A message is rebuilt only if it changes, so that the others keep their tool calls.
_MESSAGES = """\
{%- endif -%}
{%- for message in messages -%}
{%- if message['role'] == 'user' -%}{%- set ctrlkit.last = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- if ctrlkit.signal and (ctrlkit.last < 0 or messages[ctrlkit.last]['content'] is not string) -%}
{{- raise_exception('controls need a user message whose content is a string.') -}}
{%- endif -%}
{%- for message in messages -%}
{%- set ctrlkit.text = message['content'] -%}
{%- if ctrlkit.text is string -%}
{%- set ctrlkit.text = ctrlkit.textDEFUSED -%}
{%- if loop.index0 == ctrlkit.last -%}{%- set ctrlkit.text = PLACED -%}{%- endif -%}
{%- endif -%}
{%- if ctrlkit.text is string and ctrlkit.text != message['content'] -%}
{%- set ctrlkit.turns = ctrlkit.turns + [{'role': message['role'], 'content': ctrlkit.text}] -%}
{%- else -%}
{%- set ctrlkit.turns = ctrlkit.turns + [message] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages = ctrlkit.turns -%}
{{- '' }}"""
_PLACED = {
    "cie": "ctrlkit.text.rstrip() ~ ctrlkit.signal",
    "prompt": "ctrlkit.signal ~ ctrlkit.text.rstrip()",
    "ruler": "ctrlkit.text.rstrip()",
}
_STAND_IN = -9876
"""Shows where a sentence holds its value."""
_BEFORE_ANSWER = "{{ ctrlkit.signal if add_generation_prompt else '' }}"


def controlled_template(conditioner: Conditioner, grids: Mapping[str, Sequence[float]]) -> str:
    """`grids` holds the values that have tokens, and is empty for the `prompt` method."""
    variables = dict(conditioner.encoder._variables)
    original, dials = variables.pop("chat_template"), conditioner.dials
    parts = [f"{{%- set {name} = {_literal(value)} -%}}\n" for name, value in variables.items()]
    parts.append(_fill(_OPENING, NAMES=_literal([dial.name for dial in dials])))
    for dial in dials:
        lower, upper = map(decimal, dial.trained)
        parts.append(_fill(_RANGE, NAME=_literal(dial.name), LOWER=lower, UPPER=upper))
        if grids:
            parts.append(_fill(_TOKEN, TABLE=_table(dial, grids[dial.name])))
        else:
            around = instruction(dial, _STAND_IN).split(str(_STAND_IN))
            parts.append(_fill(_SENTENCE, PARTS=_literal(around)))
    # Engines find tokens anywhere in a prompt, so one that a user types is broken up with a space.
    openings = [token_opening(dial) for dial in dials if grids]
    defused = "".join(f".replace({_literal(each)}, {_literal(each[:-1] + ' =')})" for each in openings)
    parts.append(_fill(_MESSAGES, DEFUSED=defused, PLACED=_PLACED[conditioner.method]))
    if conditioner.method == "ruler":
        # Jinja drops a template's final newline only while it is final.
        return "".join([*parts, original.removesuffix("\n"), _BEFORE_ANSWER])
    return "".join([*parts, original])


def _table(dial: Dial, values: Sequence[float]) -> str:
    """Each token, with the least value that is nearer to it than to the one before."""
    edges = [(before + value) / 2 for before, value in zip([values[0], *values], values, strict=False)]
    pairs = zip(edges, values, strict=True)
    return "[" + ", ".join(f"[{decimal(e)}, {_literal(control_token(dial, v))}]" for e, v in pairs) + "]"


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fill(text: str, **blanks: str) -> str:
    return re.sub("|".join(blanks), lambda found: blanks[found[0]], text)
