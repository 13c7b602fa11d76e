"""The built-in attributes. They load through the same hook as any plugin's."""

from collections.abc import Callable

from ctrlkit.attributes.counts import CharacterCount, PlainWordCount, SentenceCount, WordCount
from ctrlkit.attributes.hookspecs import hookimpl
from ctrlkit.attributes.lists import ListItemCount
from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.tokens import TokenCount


@hookimpl
def register_attributes(register: Callable[[Attribute], None]) -> None:
    for count in (WordCount, PlainWordCount, SentenceCount, CharacterCount, ListItemCount, TokenCount):
        register(count())
