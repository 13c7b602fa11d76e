"""Where sentences and reasoning blocks end, in any script.

yasbd decides whether a mark ends a sentence. It is shown only the words round that mark, so that a growing
text is never read again, and a verdict never changes once the next word is whole.
"""

import re
from functools import cache, lru_cache
from typing import Any

from ctrlkit.attributes.lists import LIST_MARKER
from ctrlkit.libraries import Library

yasbd = Library("yasbd")

CLOSERS = "\"'”’“»«)]*_」』）】》"
MARKS = ".!?。！？．｡।॥؟۔։።፧။‼⁈⁉"
_QUOTES = frozenset("\"'”’“»«」』")
_WRAPPING = str.maketrans("", "", '"“”„«»()[]*_#>「」『』（）【】《》')
_LANGUAGES = {"ja": re.compile("[ぁ-ヿ]"), "ru": re.compile("[Ѐ-ӿ]")}
# yasbd takes these for abbreviations in any letter case, and "(F)." without its brackets for an initial.
_ORDINARY_END = re.compile(r"""(?:\b(?:pen|min|ms|sec|rep|spec|med|gen|rev|dir)|[)\]"”#])(?=\.$)""")
_BLOCK = re.compile(rf"[ \t]*(?:[#|>]|```|---|[a-z][.)](?!\S)|{LIST_MARKER})")
_LIST_ITEM = re.compile(rf"\s*{LIST_MARKER}\s*\S")
_TAIL = 24
_FULL_LINE = 40
"""A line of prose this long may have been wrapped."""


def final_mark(text: str) -> int | None:
    """The index of the punctuation that closes `text`, before any closing quotes or brackets."""
    text = text.rstrip()
    tail = text[-_TAIL:]
    marked = tail.rstrip(CLOSERS)
    words = marked.rstrip(MARKS)
    return len(text) - len(tail) + len(words) if words != marked else None


def ends_sentence(text: str) -> bool:
    """Whether `text` stops right at the end of a sentence, rather than at an initial or a list's number."""
    tail = text[-_TAIL:]
    marked = tail.rstrip(CLOSERS)
    if not marked or marked[-1] not in MARKS:
        return False
    # The next word is unknown, so assume one that an initial or an abbreviation would run on into.
    return marked[-1] != "." or marked.endswith(" I.") or _breaks(tail, " ", "Army")


def starts_sentence(text: str, end: int, start: int, word: str) -> bool:
    """Whether a sentence ends between a word that stops at `end` and the next, `word`, at `start`."""
    tail, gap = text[max(0, end - _TAIL) : end], text[end:start]
    if "\n" in gap:
        line = text[text.rfind("\n", 0, end) + 1 : end]
        return gap.count("\n") > 1 or not _is_wrapped(line, word)
    return final_mark(tail) is not None and _breaks(tail, gap[:1], word)


def _is_wrapped(line: str, next_word: str) -> bool:
    if _BLOCK.match(next_word) or line.lstrip().startswith(("#", "|", "```")):
        return False
    if next_word[0].islower():
        return not ends_sentence(line)
    stops_short = line[-1:].isalnum() and len(line) >= _FULL_LINE and not _BLOCK.match(line)
    return line.endswith((",", "，", "、")) or (stops_short and next_word[0].isalnum() and ":" not in line)


@cache
def _detector(language: str) -> Any:
    return yasbd.BoundaryDetector(language)


@lru_cache(maxsize=2**14)
def _breaks(tail: str, gap: str, word: str) -> bool:
    # So few words hold only halves of pairs of quotes and brackets, which yasbd would match up wrongly.
    line = tail.rpartition("\n")[2]
    marked = line.rstrip(CLOSERS)
    before = _ORDINARY_END.sub("word", marked).translate(_WRAPPING)
    if _QUOTES.intersection(line[len(marked) :]):
        before = f"“{before}”"
    # An opening quote or bracket on its own stands for the word that will follow it.
    sample = before + gap + (word.translate(_WRAPPING) or "The")
    language = next((name for name, letters in _LANGUAGES.items() if letters.search(sample)), "en")
    return any(len(before) <= end <= len(before + gap) for end in _detector(language).detect(sample))


def ends_on_list_item(text: str) -> bool:
    return bool(_LIST_ITEM.match(text.rstrip().rpartition("\n")[2]))


def without_reasoning(text: str) -> str:
    """The answer that follows a leading `<think>` block, or nothing while that block is still open."""
    text = text.lstrip()
    return text.partition("</think>")[2].lstrip() if text.startswith("<think>") else text
