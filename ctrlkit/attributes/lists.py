"""The items of bulleted and numbered lists."""

import re
from typing import NamedTuple

from ctrlkit.attributes.protocol import BaseAttribute

# Chinese and Japanese put no space after an item's number.
LIST_MARKER = r"(?:[-*+•](?!\S)|(?:\*\*)?\d{1,3}(?:[.)](?![!-)+-~])|[、．）](?!\d)))"
_RULE = r"(?:[-*][ \t]*){3,}\r?$"
_LINE = re.compile(rf"^(?P<indent>[ \t]*)(?:(?P<fence>```|~~~)|(?!{_RULE}){LIST_MARKER})", re.MULTILINE)
_OUTERMOST = re.compile(rf"^(?!{_RULE}){LIST_MARKER}", re.MULTILINE)


class _Progress(NamedTuple):
    end: int = 0
    items: int = 0
    indent: int | None = None
    """Of the least indented item so far."""
    in_code: bool = False


def _read(text: str, state: _Progress, stop: int) -> _Progress:
    end, items, indent, in_code = state
    for line in _LINE.finditer(text, end, stop):
        depth = len(line["indent"].expandtabs(4))
        if line["fence"]:
            in_code = not in_code
        elif not in_code and (indent is None or depth <= indent + 1):
            items, indent = items + 1, depth if indent is None else min(indent, depth)
    return _Progress(stop, items, indent, in_code)


class ListItemCount(BaseAttribute):
    """Top-level items of bulleted and numbered lists."""

    name = "list_item_count"
    bounds = (1, 20)
    wide_bounds = (1, 200)
    grows = True
    instructions = ("Respond to the following with a list of exactly {value} items.",)

    def measure(self, text: str) -> int:
        return _read(text, _Progress(), len(text)).items

    def next_line(self, text: str) -> str:
        markers = _OUTERMOST.findall(text) or ["0."]
        return re.sub(r"\d+", lambda number: str(int(number[0]) + 1), markers[-1])

    def measure_incremental(self, text: str, state: _Progress | None) -> tuple[int, _Progress]:
        state = state or _Progress()
        if whole_lines := text.rfind("\n", state.end) + 1:
            state = _read(text, state, whole_lines)
        opens_item = _LINE.match(text, state.end)
        return (_read(text, state, len(text)) if opens_item else state).items, state
