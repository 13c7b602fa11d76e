"""Keeps a fine-tuned model from repeating itself, which its training makes it quicker to do."""

from collections.abc import Sequence

from ctrlkit.core.tidiness import is_laid_out
from ctrlkit.decoding.runaways import is_spared, runaway_penalties
from ctrlkit.decoding.vocabulary import Vocabulary

_REPEAT_PENALTY = 0.8
_LONGEST_REPEAT = 12
_LOOK_BACK = 512
_STUTTER_PENALTY = 2.0
_STUTTER_TOKENS = 4
_COPIED = 3


def loop_penalties(
    tokens: Sequence[int], written: str, prompt: str, vocabulary: Vocabulary
) -> dict[int, float]:
    """Penalties for words that would go on repeating a phrase, rising with its length and its past uses.

    A flat repetition penalty also hits "the" and ".", which is what turns full stops into exclamation marks.
    This one spares punctuation and the inside of a word, unless they are all that a loop is made of.
    """
    if is_laid_out(written):
        return runaway_penalties(tokens, written, prompt, vocabulary)
    tokens, text = tokens[-_LOOK_BACK:], vocabulary.text
    # "catchy tunes and catchy lyrics". Short words, such as "the" and "to", do come back this soon.
    penalties = {
        t: _STUTTER_PENALTY
        for t in tokens[-_STUTTER_TOKENS:]
        if vocabulary.starts_word(t) and len(text(t)) > 4
    }
    runaway = len(tokens) > 2 * _LONGEST_REPEAT and not any(
        map(vocabulary.starts_word, tokens[: -2 * _LONGEST_REPEAT : -1])
    )
    last = len(tokens) - 1
    for earlier in [i for i in range(last) if tokens[i] == tokens[last]]:
        length = 1
        while (
            length < min(earlier + 1, _LONGEST_REPEAT) and tokens[earlier - length] == tokens[last - length]
        ):
            length += 1
        follower = tokens[earlier + 1]
        if length > 1 and (runaway or length == _LONGEST_REPEAT or vocabulary.starts_word(follower)):
            penalties[follower] = penalties.get(follower, 0.0) + _REPEAT_PENALTY * (length - 1)
    # What is spared can still run away, which the milder rule then stops.
    return runaway_penalties(tokens, written, prompt, vocabulary) | {
        token: penalty
        for token, penalty in penalties.items()
        if not is_spared([*tokens[-_COPIED:], token], 1, written, prompt, vocabulary)
    }
