"""Whether a text leaves anything open: a bracket, a quotation, code or a list."""

import re

_FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)
_CODE = re.compile(r"^[ \t]*```.*?^[ \t]*```|`[^`\n]+`", re.MULTILINE | re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_NOT_A_QUOTE = re.compile(r'(?<=\d)"|[:;]-?\(')
"""Inches, and a sad face."""
_BARE_MARKER = re.compile(r"(?:^|\n)[ \t]*(?:[-*•+]|#+|\**\d{1,3}[.)]\**)$")
_JSON = re.compile(r'(?:\A|:[ \t]*\n)\s*(?P<fence>```(?:json)?\s*)?(?=\{|\[\s*[\[{"\d])')
_INTRODUCTION = 400
"""In characters. JSON may follow a line that introduces it."""
_JSON_MARK = re.compile(rf'{_STRING.pattern}|".*|```|[][{{}}]')
_PAIRS = ("()", "[]", "{}", "“”", "«»", "（）", "「」", "『』", "【】", "《》")


def inside_code(text: str) -> bool:
    return "```" in text and len(_FENCE.findall(text)) % 2 == 1


def is_laid_out(text: str) -> bool:
    """Whether it stops inside a block of code or a table's row, where repeats and marks belong."""
    return inside_code(text) or text.rpartition("\n")[2].lstrip().startswith("|")


def is_open(text: str) -> bool:
    text = text.rstrip()
    if inside_code(text) or text.endswith((",", ":", ";", "，", "：", "、")):
        return True
    # A lone number with a full stop is an answer, and after other lines it is an empty item.
    if (marker := _BARE_MARKER.search(text[-16:])) and (marker[0][0] == "\n" or not text[:1].isdigit()):
        return marker[0][0] == "\n" or len(text) <= 16
    prose = _NOT_A_QUOTE.sub("", _STRING.sub("", _CODE.sub("", text)))
    paragraph = prose.rpartition("\n\n")[2]
    # A list's "1)" closes nothing, so a spare closing mark counts only in JSON.
    unclosed = any(prose.count(pair[0]) > prose.count(pair[1]) for pair in _PAIRS)
    if json_opening(text):
        unclosed |= any(prose.count(pair[0]) < prose.count(pair[1]) for pair in ("[]", "{}"))
    return unclosed or any(paragraph.count(mark) % 2 for mark in ('"', "**", "`"))


def json_opening(text: str) -> re.Match[str] | None:
    return _JSON.search(text, 0, _INTRODUCTION)


def unclosed_json(text: str) -> list[str]:
    """If the text is unfinished JSON, the marks that would close it, innermost first."""
    if not (opening := json_opening(text)):
        return []
    owed = ["```"] * bool(opening["fence"])
    for mark in _JSON_MARK.findall(text, opening.end()):
        if mark in ("{", "["):
            owed.append("}" if mark == "{" else "]")
        elif mark[0] == '"' and not _STRING.fullmatch(mark):
            owed.append('"')
        elif owed[-1:] == [mark]:
            owed.pop()
        if not owed:
            break
    return owed[::-1]
