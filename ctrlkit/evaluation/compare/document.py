"""A report's parts, and their two forms. Every string here is text, never markup."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, select_autoescape

from ctrlkit.core.markdown import literal

_LOADER = PackageLoader("ctrlkit.evaluation", "compare")
_JINJA = Environment(loader=_LOADER, trim_blocks=True, autoescape=select_autoescape(["html.jinja"]))
_JINJA.filters["literal"] = literal


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Cell:
    text: str
    notes: Sequence[str] = ()
    strong: bool = False


@dataclass(frozen=True)
class Grid:
    labels: Sequence[str]
    """The headings of the columns that name a row."""
    groups: dict[str, Sequence[str]]
    """The other columns' headings, under a heading for each group. It may be empty."""
    rows: Sequence[Sequence[Cell]]
    prose: bool = False
    """Whether the last column holds running text."""


@dataclass(frozen=True)
class Image:
    filename: str
    description: str
    png: bytes


Part = Heading | Grid | Image | str


def to_markdown(parts: Sequence[Part]) -> str:
    return _JINJA.get_template("report.md.jinja").render(parts=parts)


def to_html(parts: Sequence[Part], title: str) -> str:
    return _JINJA.get_template("report.html.jinja").render(parts=parts, title=title, b64encode=b64encode)
