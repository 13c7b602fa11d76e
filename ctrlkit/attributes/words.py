"""Words as a reader counts them, in any script."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

import regex

from ctrlkit.libraries import Library

breakers = Library("icu4py.breakers")

_ONE_CHARACTER = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]&&[\p{L}\p{Nl}]]"
_TWO_CHARACTERS = regex.compile(f"{_ONE_CHARACTER}{{2}}", regex.VERSION1)
_UNSPACED = r"\p{Line_Break=Complex_Context}"
"""Thai, Lao, Khmer and Burmese, whose words only a dictionary can find."""
_ADDRESS = r"\]\([^\s)]*"
_DIVIDER = r"[\s|—…[\p{P}&&[\u3000-\u30ff\uff00-\uff65]]]"
_WORD = regex.compile(
    rf"""
    # Markdown that holds letters: a code block's language, a link's address, a ticked box.
    (?: ```[\w+-]+ | {_ADDRESS} | (?<=[-*]\ )\[[xX](?=\]|\Z) ) (*SKIP)(*FAIL)
    |
    # An item's number is one with the item's first word, so that the count doesn't fall when that comes.
    (?: (?=\d) (?<=^[ \t\#>*_]*) \d{{1,3}} [.)、．）] [^\p{{L}}\p{{N}}\n]* )?
    (?:
        {_ONE_CHARACTER}
        | (?P<unspaced> {_UNSPACED}{{1,1000}} )
        | [\p{{L}}\p{{N}}] (?: {_ADDRESS} | [^{_DIVIDER}{_ONE_CHARACTER}{_UNSPACED}] )*+
    )
    """,
    regex.VERBOSE | regex.MULTILINE | regex.VERSION1,
)


def word_runs(text: str, start: int = 0) -> Iterator[tuple[int, int]]:
    """Where each run of letters starts, and how many words it holds. Only the last can change."""
    for run in _WORD.finditer(text, start):
        yield run.start(), len(_split(run["unspaced"])) if run["unspaced"] else 1


def words(text: str) -> list[str]:
    """Each word as it is written, with any punctuation that follows it."""
    runs = _WORD.finditer(text)
    return [word for run in runs for word in (_split(run["unspaced"]) if run["unspaced"] else [run[0]])]


def is_unmarked_boundary(before: str, after: str) -> bool:
    """Whether a Chinese or Japanese word of the dictionary ends between them, and more of the script follows.

    A name that it doesn't know falls apart into single characters, so those don't count.
    """
    if not _TWO_CHARACTERS.fullmatch(before[-1:] + after[:1]):
        return False
    lengths = list(map(len, _split(before + after)))
    return dict(zip(accumulate(lengths), lengths, strict=True)).get(len(before), 0) > 1


@lru_cache(maxsize=2**10)
def _split(run: str) -> tuple[str, ...]:
    # ICU picks its dictionary by the script, whatever the locale.
    return tuple(breakers.WordBreaker(run, "th"))
