"""A prompt with its answer, whatever shape its file had."""

from dataclasses import dataclass, field
from typing import Any

from ctrlkit.core.messages import Messages


@dataclass(frozen=True, slots=True)
class Row:
    messages: Messages
    """The conversation up to the user's last turn. Empty only where no prompt was needed."""
    answer: str | None
    number: int = 0
    """Where a person would look for it: the line or row of its file, from 1."""
    labels: dict[str, float] = field(default_factory=dict)
    """Numbers read from the labelled columns that were asked for."""
    controls: dict[str, object] | None = None
    """The `controls` object of a request row, as written."""
    extras: dict[str, Any] = field(default_factory=dict)
    """If asked for, the other columns' cells. Where only prompts are needed, an answer's column is one."""


@dataclass(frozen=True)
class Columns:
    """Columns named by the user. Those left unnamed are found among the usual names."""

    prompt: str | None = None
    answer: str | None = None
    context: str | None = None
    labels: tuple[str, ...] = ()
