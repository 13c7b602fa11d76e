"""Text that stays text inside Markdown."""

import re

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")


def literal(text: str) -> str:
    return "<br>".join(_MARKUP.sub(r"\\\g<0>", text).splitlines())
