"""Progress bars and tables for the terminal."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, title: str, total: int, unit: str, **options: Any) -> Any:
    """On stderr, and sparse when that is a log file."""
    pause = 0.2 if sys.stderr.isatty() else 15
    options.setdefault("disable", logging.getLogger("ctrlkit").level > logging.INFO)
    return tqdm(items, title, total, unit=unit, smoothing=0.02, mininterval=pause, maxinterval=60, **options)


def format_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)
