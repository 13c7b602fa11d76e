"""Stops a frozen model's loops, and leaves alone what is rightly repeated: names, copies, code and tables."""

from collections.abc import Sequence

from ctrlkit.attributes.words import is_unmarked_boundary
from ctrlkit.core.tidiness import is_laid_out
from ctrlkit.decoding.vocabulary import Vocabulary

_LOOK_BACK = 1024
_FREE_REPEAT = 5
"""In tokens. A phrase up to this long may come back any number of times."""
_FREE_UNDER_PRESSURE = 1
"""A model that is kept from ending, or pushed to a style, falls back on its own phrases much sooner."""
_LONGEST_MATCH = 64
_PENALTY = 0.8
_STUCK = 24
"""A short pattern that has gone on for this many tokens is a loop, whatever it is made of."""
_LONGEST_PATTERN = 6
_LONGEST_ADDRESS = 256
_CLAUSE_ENDS = tuple("，、。；：！？")
_AROUND = 15
"""In tokens. Chinese and Japanese put no space between words, so this much on each side is looked up."""


def runaway_penalties(
    tokens: Sequence[int], text: str, prompt: str, vocabulary: Vocabulary, pressed: bool = False
) -> dict[int, float]:
    """For each token that would go on repeating a long phrase, a penalty that grows with its length."""
    tokens, last = list(tokens[-_LOOK_BACK:]), min(len(tokens), _LOOK_BACK) - 1
    repeats: dict[int, list[int]] = {}
    sequels: dict[int, list[int]] = {}
    stuck, free = None, _FREE_UNDER_PRESSURE if pressed else _FREE_REPEAT
    for earlier in [
        i for i in range(1, last) if tokens[i] == tokens[last] and tokens[i - 1] == tokens[last - 1]
    ]:
        length, longest = 2, min(earlier + 1, _LONGEST_MATCH)
        while length < longest and tokens[earlier - length] == tokens[last - length]:
            length += 1
        if length > free:
            repeats.setdefault(tokens[earlier + 1], []).append(length)
            sequels[tokens[earlier + 1]] = tokens[earlier + 1 : earlier + 1 + _AROUND]
        # A word or two that have come three times running need no longer to show it.
        pattern = tokens[earlier + 1 :] if last - earlier <= _LONGEST_PATTERN else []
        stutters = length >= 2 * len(pattern) and any(map(vocabulary.starts_word, pattern))
        if pattern and (
            length >= _STUCK or (stutters and vocabulary.encoder.decode(pattern * 2).strip() not in prompt)
        ):
            stuck = tokens[earlier + 1], length
    if not (repeats or stuck):
        return {}
    laid_out = is_laid_out(text)
    if stuck and (stuck[1] == _LONGEST_MATCH or not laid_out):
        return {stuck[0]: _PENALTY * max(stuck[1], _STUCK)}
    penalties, before = {}, vocabulary.encoder.decode(tokens[-_AROUND:])
    latest = before[-1:]
    starts_clause, inside_word = latest in _CLAUSE_ENDS, latest.isalnum() or latest == "\ufffd"
    for token, lengths in repeats.items():
        phrase = [*tokens[-min(max(lengths), _FREE_REPEAT) :], token]
        spared = is_spared(phrase, max(1, len(lengths) - (not pressed)), text, prompt, vocabulary)
        # Inside a word there is no other way to go on. After a mark there is, if the repeat is very long.
        at_a_boundary = starts_clause or vocabulary.starts_word(token)
        if not (at_a_boundary or latest.isascii()) and max(lengths) > _FREE_REPEAT:
            after = vocabulary.encoder.decode(sequels[token])
            at_a_boundary = is_unmarked_boundary(before, after) and before[-2:] + after[:1] not in prompt
        avoidable = at_a_boundary or (pressed and not inside_word and sum(lengths) >= 2 * _STUCK)
        if avoidable and not (laid_out or spared):
            penalties[token] = _PENALTY * sum(length - free for length in lengths)
    return penalties


def is_spared(phrase: Sequence[int], uses: int, text: str, prompt: str, vocabulary: Vocabulary) -> bool:
    """Whether a phrase ends inside a name or an address, or the prompt holds it `uses` times."""
    word, following = text[-_LONGEST_ADDRESS:].rpartition(" ")[2], vocabulary.text(phrase[-1])
    in_a_name = following[1:2].isupper() and word.istitle() and word[-1:].isalpha()
    in_an_address = "://" in word + following and not following[:1].isspace()
    return in_a_name or in_an_address or prompt.count(vocabulary.encoder.decode(phrase).strip()) >= uses
