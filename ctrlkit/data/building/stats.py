"""The paper's Table 5 and a histogram, for any attribute."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.attributes.registry import get_gauges
from ctrlkit.core.dial import number_text, plain_number
from ctrlkit.core.terminal import format_table, progress
from ctrlkit.data.building.bins import DEFAULT_BINS, MAX_BINS, Bins
from ctrlkit.data.building.folder import read_manifest
from ctrlkit.data.building.meter import Meter
from ctrlkit.data.building.sources import RowSource
from ctrlkit.data.reading import Source, batched
from ctrlkit.data.rows import Columns, Row
from ctrlkit.errors import CtrlkitError, check_count
from ctrlkit.libraries import Library

figures = Library("matplotlib.figure")
logger = logging.getLogger(__name__)

_BAR = 40


@dataclass(frozen=True)
class SetStats:
    name: str
    rows: int
    """Those that have a value. The figures are theirs."""
    no_value: int
    mean: float
    min: float
    max: float
    std: float
    histogram: dict[str, int]


@dataclass(frozen=True)
class Stats:
    attribute: str
    sets: list[SetStats]

    def __str__(self) -> str:
        show = partial(number_text, digits=6)
        header = ("Dataset", "Rows", "Mean", "Min", "Max", "Std. Dev.", "No value")
        rows = [
            (s.name, f"{s.rows:,}", f"{s.mean:.2f}", show(s.min), show(s.max), f"{s.std:.2f}", s.no_value)
            for s in self.sets
        ]
        parts = [format_table(header, rows)]
        for each in self.sets:
            tallest = max(each.histogram.values())
            bars = [(key, f"{n:,}", "#" * -(-n * _BAR // tallest)) for key, n in each.histogram.items()]
            parts.append(format_table((self.attribute, "Rows", each.name), bars))
        return "\n\n".join(parts)

    def figure(self) -> Any:
        height = sum(0.9 + 0.22 * len(each.histogram) for each in self.sets)
        figure = figures.Figure(figsize=(7, height), layout="constrained")
        for axes, each in zip(figure.subplots(len(self.sets), squeeze=False)[:, 0], self.sets, strict=True):
            axes.bar_label(axes.barh(list(each.histogram), list(each.histogram.values())), padding=2)
            axes.set_title(each.name, parse_math=False)
            axes.set(xlabel="rows", ylabel=self.attribute, xmargin=0.1)
            axes.invert_yaxis()
        return figure


def stats(
    data: Sequence[Source],
    attribute: str | Attribute | None = None,
    *,
    bins: int | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    attribute_settings: Mapping[str, Mapping[str, Any]] | None = None,
    columns: Columns | None = None,
    split: str | None = None,
    workers: int | None = None,
) -> Stats:
    """A built folder stands for its files, and supplies its attribute, bounds and bins as defaults."""
    if not data or isinstance(data, str | os.PathLike):
        raise CtrlkitError("Give a list of files, built folders or Hub ids to describe.")
    sources, built = [], None
    for each in data:
        folder = Path(each).expanduser() if isinstance(each, str | os.PathLike) else None
        if folder and (manifest := read_manifest(folder)):
            built = built or manifest
            sources += [RowSource(folder / name, need="prompt") for name in manifest["files"]]
        else:
            sources.append(RowSource(each, columns, split, need="answer"))
    if built and getattr(attribute, "name", attribute) in (None, name := built["attribute"]["name"]):
        attribute, bins = attribute or name, built["options"]["bins"] if bins is None else bins
        bounds, given = bounds or {name: built["attribute"]["bounds"]}, attribute_settings or {}
        attribute_settings = {**given, name: {**built["attribute"]["settings"], **given.get(name, {})}}
    [gauge] = get_gauges([attribute or "word_count"], attribute_settings)
    check_count("make {} bins", bins, 1, MAX_BINS)
    meter = Meter(gauge, bounds, workers)
    described = [(source.name, _describe(source, meter, bins or DEFAULT_BINS)) for source in sources]
    lacking = ", ".join(name for name, found in described if found is None)
    if not (sets := [found for _, found in described if found]):
        raise CtrlkitError(f"No row of {lacking} has a value of {gauge.name}. Choose other data.")
    if lacking:
        logger.warning("No row of %s has a value of %s.", lacking, gauge.name)
    return Stats(gauge.name, sets)


def _describe(source: RowSource, meter: Meter, bins: int) -> SetStats | None:
    items = progress(source, f"Measuring {Path(source.name).name}", 0, "row", delay=1)
    batches = batched((item for item in items if isinstance(item, Row)), meter.round)
    asked = np.fromiter(chain.from_iterable(map(meter.asked, batches)), float)  # None becomes NaN.
    if not len(values := asked[~np.isnan(asked)]):
        return None
    grid = Bins.over((meter.lower, meter.upper), bins, values)
    below, above = int((values < grid.lower).sum()), int((values > grid.upper).sum())
    histogram = {f"under {number_text(grid.lower)}": below} if below else {}
    histogram |= dict(zip(grid.labels, grid.counts(values), strict=True))
    histogram |= {f"over {number_text(grid.upper)}": above} if above else {}
    mean, spread = float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else 0.0
    least, most = plain_number(float(values.min())), plain_number(float(values.max()))
    return SetStats(source.name, len(values), len(asked) - len(values), mean, least, most, spread, histogram)
