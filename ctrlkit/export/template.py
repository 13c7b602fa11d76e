"""The model's chat template, taught to take a `controls` variable.

It puts tokens or sentences where `Conditioner.prompt` does, in the Jinja that llama.cpp also reads.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial

from jinja2 import Environment, PackageLoader

from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial
from ctrlkit.export.grid import control_token, decimal, token_opening
from ctrlkit.model.conditioning import Conditioner, instruction

_STAND_IN = -9876
"""Shows where a sentence holds its value."""
_literal = partial(json.dumps, ensure_ascii=False)


def controlled_template(conditioner: Conditioner, grids: Mapping[str, Sequence[float]]) -> str:
    """`grids` holds the values that have tokens, and is empty for the `prompt` method."""
    loader = PackageLoader("ctrlkit", "export")
    jinja = Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True, loader=loader)
    jinja.filters |= {"literal": _literal, "decimal": decimal}
    template = jinja.get_template("controls.jinja", globals={"token_table": _table, "around_value": _around})
    typed = _typed_tokens(conditioner.encoder, conditioner.dials if grids else ())
    return template.render(
        vars(conditioner), variables=conditioner.encoder._variables, grids=grids, typed_tokens=typed
    )


def _typed_tokens(encoder: ChatEncoder, dials: Sequence[Dial]) -> list[tuple[str, str, int]]:
    """The two halves of each token, and 1 if it is special.

    None is written whole, since engines guess a model's chat format from the tokens in its template.
    """
    added = encoder.tokenizer.added_tokens_decoder
    chat = [
        (text[0], text[1:], int(added[i].special)) for i, text in encoder._chat_tokens.items() if text[1:]
    ]
    return [*chat, *((token_opening(dial)[:-1], "=", 1) for dial in dials)]


def _table(dial: Dial, values: Sequence[float]) -> str:
    """Each token, with the least value that is nearer to it than to the one before."""
    edges = [(before + value) / 2 for before, value in zip([values[0], *values], values, strict=False)]
    pairs = zip(edges, values, strict=True)
    return "[" + ", ".join(f"[{decimal(e)}, {_literal(control_token(dial, v))}]" for e, v in pairs) + "]"


def _around(dial: Dial) -> list[str]:
    return instruction(dial, _STAND_IN).split(str(_STAND_IN))
