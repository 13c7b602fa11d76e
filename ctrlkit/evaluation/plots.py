"""The paper's box plot of achieved against asked, and the heat map of interference."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ctrlkit.evaluation.metrics import Estimate

_MOST_BOXES = 12
_COLOURS = {"win": "#7fb3dc", "tie": "#d9d9d9", "loss": "#f0a868"}


def box_plots(samples: Sequence[Mapping[str, Any]], names: Sequence[str], title: str) -> Figure:
    figure = Figure(figsize=(5.5 * len(names), 4.8), layout="constrained")
    figure.suptitle(title)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        draw_boxes(axes, samples, name)
    return figure


def draw_boxes(axes: Any, samples: Sequence[Mapping[str, Any]], name: str) -> None:
    """A box for each target, or for each band of targets where there are many. Ranges are left out."""
    pairs = [(sample["controls"].get(name), sample["achieved"].get(name)) for sample in samples]
    points = np.array([pair for pair in pairs if all(isinstance(each, int | float) for each in pair)])
    axes.set(xlabel=f"{name} asked", ylabel=f"{name} achieved")
    if not len(points):
        return
    asked, achieved = points.T
    groups = asked
    if len(set(asked)) > _MOST_BOXES:
        groups = np.digitize(asked, np.linspace(asked.min(), asked.max(), 11)[1:-1])
        axes.set_xlabel(f"{name} asked (in ten bands)")
    members = [groups == group for group in np.unique(groups)]
    axes.boxplot(
        [achieved[each] for each in members],
        positions=[asked[each].mean() for each in members],
        widths=0.5 * (np.ptp(asked) or 1) / len(members),
        showmeans=True,
        manage_ticks=False,
    )
    axes.axline((asked.min(), asked.min()), slope=1, color="grey", linestyle=":", label="achieved = asked")
    axes.legend(loc="upper left")


def box_grid(panels: Mapping[str, Sequence[Mapping[str, Any]]], name: str) -> Figure:
    """One panel for each run, on the same axes."""
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4 * columns, 3.4 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes, (title, samples) in zip(grid, panels.items(), strict=False):
        draw_boxes(axes, samples, name)
        axes.set_title(textwrap.fill(title, 42), parse_math=False, fontsize=11)
    for axes in grid[len(panels) :]:
        axes.remove()
    return figure


def win_bars(rates: Sequence[tuple[str, Sequence[float]]]) -> Figure:
    """The paper's Figure 2. Each bar has a name, and its shares of wins, ties and losses."""
    figure = Figure(figsize=(10, 1.3 + 0.75 * len(rates)), layout="constrained")
    axes = figure.subplots()
    places, shares = range(len(rates)), 100 * np.array([each for _, each in rates])
    for index, (outcome, colour) in enumerate(_COLOURS.items()):
        widths = shares[:, index]
        bars = axes.barh(places, widths, 0.7, left=shares[:, :index].sum(1), color=colour, label=outcome)
        axes.bar_label(bars, [f"{width:.1f}%" if width >= 7 else "" for width in widths], label_type="center")
    axes.set_yticks(places, [name for name, _ in rates], parse_math=False)
    axes.set(xlim=(0, 100), ylim=(len(rates) - 0.5, -0.5), xlabel="% of readable verdicts")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def heat_map(moves: Mapping[str, Mapping[str, Estimate]], title: str) -> Figure:
    names = list(moves)
    grid = np.array([[moves[a][b].value for b in names] for a in names], dtype=float)
    figure = Figure(figsize=(3.5 + 1.1 * len(names), 2.2 + 0.8 * len(names)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(grid, cmap="RdBu", vmin=-1, vmax=1)
    for (row, column), value in np.ndenumerate(grid):
        colour = "white" if abs(value) > 0.6 else "black"
        axes.text(column, row, f"{value:+.0%}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(names)), names, rotation=20, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="attribute measured", ylabel="control swept", title=title)
    figure.colorbar(image, label="change, as a share of the tested range")
    return figure
