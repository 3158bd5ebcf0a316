"""Lines that differ in greyscale, confidence bands, and grids of panels."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from rsjax.analysis.samples import bootstrap, samples
from rsjax.core import InputError

# Okabe and Ito's colours, in an order that alternates dark and light.
_COLOURS = ["#000000", "#D55E00", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9"]
_DASHES = ["-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))]
_MARKERS = ["o", "s", "^", "D", "v", "P", "X", "*"]
_MOST_POINTS, MOST_PANELS, _COLUMNS = 200, 36, 4


def line_styles() -> Iterator[dict[str, Any]]:
    """Keyword arguments for successive lines. Colour, dashes and marker all change."""
    for colour, dashes, marker in zip(cycle(_COLOURS), cycle(_DASHES), cycle(_MARKERS), strict=False):
        yield {"color": colour, "linestyle": dashes, "marker": marker, "markevery": (0.1, 0.25), "markersize": 4}


def thinned(values: xr.DataArray) -> xr.DataArray:
    """At most 200 of the recorded episodes."""
    count = values.sizes["episode"]
    return values.isel(episode=np.unique(np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)))


def band(ax: Axes, episodes: Any, rows: np.ndarray, interval: Any = None, **style: Any) -> Any:
    """Draw the mean of `rows` [samples, episodes] with its 95% bootstrap band, or `interval`. Return the line."""
    mean, low, high = bootstrap(rows) if interval is None else (rows.mean(0), *interval)
    if len(mean) < 3:
        style["markevery"] = None
    (line,) = ax.plot(episodes, mean, **style)
    ax.fill_between(episodes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def panels(problems: int, risks: int, axes: Any = None) -> np.ndarray:
    """Axes for each problem and risk measure, as a flat array: the caller's, or those of a new figure."""
    count = problems * risks
    if axes is not None:
        if len(given := np.ravel(axes)) != count:
            raise InputError(f"axes holds {len(given)} axes; this plot has {count} panels, so give {count}.")
        return given
    if count > MOST_PANELS:
        advice = 'select some with .sel(), or pass over="problem"'
        raise InputError(f"this plot has {count} panels, and the limit is {MOST_PANELS}; {advice}.")
    columns = risks if problems > 1 and 1 < risks <= 6 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    size = (max(3.1 * columns + 0.4, 5.5), 2.9 * rows + 0.8)
    figure, grid = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for spare in grid.flat[count:]:
        figure.delaxes(spare)
    for ax in grid.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return grid.ravel()[:count]


def curves_by_panel(
    values: xr.DataArray, grid: np.ndarray, quantity: str, over: str = "seed"
) -> Iterator[tuple[Axes, dict[str, str], np.ndarray, dict[str, Any]]]:
    """For each (problem, risk, agent): its labelled axes, its labels, its [samples, episodes] values and its style."""
    styles = dict(zip(values.agent.values, line_styles(), strict=False))
    for index, (labels, rows) in enumerate(samples(values, over)):
        ax = grid[index // len(styles)]
        title = labels["risk"] if len(grid) == values.sizes["risk"] else f"{labels['problem']}, {labels['risk']}"
        ax.set_title(title, parse_math=False, fontsize="medium")
        ax.set_xlabel("episode")
        if (spec := ax.get_subplotspec()) is None or spec.is_first_col():
            ax.set_ylabel(quantity, parse_math=False)
        yield ax, labels, rows, styles[labels["agent"]]


def legend(axes: np.ndarray, lines: dict[str, Any], *, outside: bool, title: str | None = None) -> None:
    """One legend for all panels: under a figure that is ours, else in the first panel."""
    columns = max(1, min(len(lines), int(axes[0].figure.get_figwidth() * 11 / (max(map(len, lines)) + 8))))
    holder, place = (axes[0].figure, {"loc": "outside lower center", "ncols": columns}) if outside else (axes[0], {})
    plain_legend(holder, list(lines.values()), list(lines), frameon=False, title=title, handlelength=3, **place)


def plain_legend(holder: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """A legend whose labels are shown as they are, even with dollar signs or a leading underscore."""
    legend = holder.legend(handles, ["-"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
