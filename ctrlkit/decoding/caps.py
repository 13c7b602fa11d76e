"""Where an answer stops when it can't land inside its cap."""

from ctrlkit.attributes.sentences import ends_on_list_item
from ctrlkit.core.tidiness import is_open
from ctrlkit.decoding.policy import Draft
from ctrlkit.decoding.vocabulary import ends_inside_word


def is_whole(draft: Draft, length: int) -> bool:
    """Whether the first `length` tokens end a sentence or a list's item, as the next token shows."""
    here, after = draft.prefixes[length : length + 2]
    following = after.raw[len(here.raw) :][:1] if here.raw[-1:].strip() else here.raw[-1:]
    if here.sentence_ended:
        return bool(following) and not ends_inside_word(following) and not is_open(here.text)
    return following == "\n" and ends_on_list_item(here.text) and not is_open(here.text)


def last_word(draft: Draft, least: int) -> int:
    """The most tokens, short of the last one and at least `least`, that stop on a whole word."""
    for length in range(len(draft.tokens) - 1, least, -1):
        here, after = draft.prefixes[length : length + 2]
        joined = ends_inside_word(here.raw) and (
            after.pending or ends_inside_word(after.raw[len(here.raw) :][:1])
        )
        if not (here.pending or joined):
            return length
    return least
