"""A report's parts, and their two forms. Every string here is text, never markup."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ctrlkit.core.markdown import literal

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; margin: 2rem auto;
  max-width: 78rem; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
p { max-width: 55rem; white-space: pre-wrap; overflow-wrap: anywhere }
div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #d0d7de; text-align: left; vertical-align: top;
  white-space: pre }
th { background: #f3f5f7; white-space: normal; vertical-align: bottom }
th[colspan] { text-align: center; border-left: 3px solid #fff }
.prose td:last-child { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 18rem }
small { display: block; color: #57606a }
img { max-width: 100% }
"""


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
    return "\n\n".join(map(_markdown, parts)) + "\n"


def to_html(parts: Sequence[Part], title: str) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n" + "\n".join(map(_html, parts)) + "\n"
    )


def _markdown(part: Part) -> str:
    if isinstance(part, Heading):
        return f"{'#' * part.level} {literal(part.text)}"
    if isinstance(part, Image):
        return f"![{literal(part.description)}]({part.filename})"
    if isinstance(part, str):
        return literal(part)
    grouped = [f"{group}\n{name}".strip() for group, names in part.groups.items() for name in names]
    header = [literal(name) for name in (*part.labels, *grouped)]
    lines = [header, ["---"] * len(header), *([_markdown_cell(cell) for cell in row] for row in part.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _markdown_cell(cell: Cell) -> str:
    text = f"**{literal(cell.text)}**" if cell.strong else literal(cell.text)
    return "<br>".join([text, *map(literal, cell.notes)])


def _html(part: Part) -> str:
    if isinstance(part, Heading):
        return f"<h{part.level}>{escape(part.text)}</h{part.level}>"
    if isinstance(part, Image):
        source = "data:image/png;base64," + base64.b64encode(part.png).decode()
        return f'<img alt="{escape(part.description)}" src="{source}">'
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    names = [*part.labels, *(name for names in part.groups.values() for name in names)]
    lines = ["".join(f"<th>{escape(name)}</th>" for name in names)]
    if any(part.groups):
        spans = [("", part.labels), *part.groups.items()]
        lines.insert(0, "".join(f'<th colspan="{len(under)}">{escape(top)}</th>' for top, under in spans))
    lines += ["".join(map(_html_cell, row)) for row in part.rows]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div><table class="{"prose" if part.prose else "figures"}">\n{body}\n</table></div>'


def _html_cell(cell: Cell) -> str:
    text = f"<b>{escape(cell.text)}</b>" if cell.strong else escape(cell.text)
    return f"<td>{text}{''.join(f'<small>{escape(note)}</small>' for note in cell.notes)}</td>"
