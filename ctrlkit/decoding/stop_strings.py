"""Strings that end an answer, and are left out of it."""

from collections.abc import Sequence


def before_stop(text: str, stops: Sequence[str]) -> str | None:
    """What comes before the first of them, or None if the text has none."""
    places = [place for stop in stops if (place := text.find(stop)) >= 0]
    return text[: min(places)].rstrip() if places else None


def without_begun_stop(text: str, stops: Sequence[str]) -> str:
    """The part of an unfinished text that no stop string can take back, however it goes on."""
    for start in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start].rstrip()
    return text
