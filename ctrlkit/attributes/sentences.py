"""Where sentences, list items and reasoning blocks end."""

import re

CLOSERS = "\"'”’»)]*_"
MARKS = ".!?。！？"
_FINAL_MARK = re.compile(rf"[{MARKS}]+[{re.escape(CLOSERS)}]*$")
_ABBREVIATIONS = (
    r"Mr|Mrs|Ms|Dr|Prof|Rev|Gen|Gov|Sen|Capt|Lt|Sgt|St|Mt|Fig|vs|cf|[Ee]\.g|[Ii]\.e|approx"
    r"|Jan|Feb|Aug|Sept|Oct|Nov|Dec"
)
_NOT_AN_END = re.compile(
    rf"(?:(?:^|\n)[ \t#*_>]*\d{{1,3}}|(?:^|[\s(.])[A-HJ-Z]|\b(?:{_ABBREVIATIONS}))\.\**$"
)
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d{1,3}[.)])\s+\S")
_TAIL = 24


def final_mark(text: str) -> int | None:
    """The index of the punctuation that closes `text`, before any closing quotes or brackets."""
    text = text.rstrip()
    found = _FINAL_MARK.search(text, max(0, len(text) - _TAIL))
    return found.start() if found else None


def ends_sentence(text: str) -> bool:
    """Whether `text` stops right at the end of a sentence, rather than at an initial or a list's number."""
    if text[-1:].isspace() or final_mark(text) is None:
        return False
    return not _NOT_AN_END.search(text, max(0, len(text) - _TAIL))


def ends_on_list_item(text: str) -> bool:
    return bool(_LIST_ITEM.match(text.rstrip().rpartition("\n")[2]))


def without_reasoning(text: str) -> str:
    """The answer that follows a leading `<think>` block, or nothing while that block is still open."""
    text = text.lstrip()
    return text.partition("</think>")[2].lstrip() if text.startswith("<think>") else text
