"""Keeps a fine-tuned model from repeating itself, which its training makes it quicker to do."""

from collections.abc import Sequence

from ctrlkit.decoding.vocabulary import Vocabulary

_REPEAT_PENALTY = 0.8
_LONGEST_REPEAT = 12
_LOOK_BACK = 512
_STUTTER_PENALTY = 2.0
_STUTTER_TOKENS = 4


def loop_penalties(tokens: Sequence[int], vocabulary: Vocabulary) -> dict[int, float]:
    """Penalties for words that would go on repeating a phrase, rising with its length and its past uses.

    A flat repetition penalty also hits "the" and ".", which is what turns full stops into exclamation marks.
    This one spares punctuation and the inside of a word, unless they are all that a loop is made of.
    """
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
    return penalties
