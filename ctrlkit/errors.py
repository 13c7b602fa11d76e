"""The error that users are meant to see."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class CtrlkitError(ValueError):
    """Bad input. The message names the cause and the remedy, so the command line prints it alone."""


class PluginError(CtrlkitError):
    """An attribute's own code raised. The message quotes it, so a server keeps it from its clients."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


@contextmanager
def explaining(failure: str, remedy: str, *kinds: type[Exception], by_cause: bool = False) -> Iterator[None]:
    """Turns other code's errors into ours. `by_cause` is for a library that wraps the telling error.

    With no `kinds` it takes them all, since a library's errors seldom share a base class.
    """
    try:
        yield
    except CtrlkitError:
        raise
    except Exception as error:
        if kinds and not isinstance(error, kinds):
            raise
        cause = first_line((error.__cause__ if by_cause else None) or error)
        raise CtrlkitError(f"{failure} ({cause}). {remedy}") from error


@contextmanager
def at(place: str) -> Iterator[None]:
    """Says where an error is."""
    try:
        yield
    except CtrlkitError as error:
        raise CtrlkitError(f"{place}: {error}") from error


def at_row(number: int) -> AbstractContextManager[None]:
    return at(f"Row {number}")


def check_count(action: str, count: int | None, least: int, most: int) -> None:
    """`action` has a place for the count, as in "make {} bins". None stands for the default."""
    if count is not None and not least <= count <= most:
        raise CtrlkitError(f"Can't {action.format(f'{count:,}')}. Choose from {least} to {most:,}.")
