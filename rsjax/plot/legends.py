"""Legends that stand under the panels and fit their width, so that they never cover a curve."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import PlaceHolderLayoutEngine
from matplotlib.legend import Legend
from matplotlib.transforms import Bbox, offset_copy

from rsjax.plot.text import inches, wrap

_SPACING = {"handlelength": 3, "handletextpad": 0.5, "columnspacing": 1.2, "borderpad": 0.2, "labelspacing": 0.35}
_GAP = 0.05  # Inches between the panels' text and the legend, and at the sides.


class Key(NamedTuple):
    """What a legend shows."""

    handles: Sequence[Any]
    labels: Sequence[str]
    marked: Sequence[bool]
    title: str
    fontsize: float
    math: bool


def plain_legend(holder: Any, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> Legend:
    """A legend whose labels are shown as they are, even with dollar signs or a leading underscore."""
    legend = holder.legend(handles, ["-"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return legend


def under_figure(figure: Figure, key: Key) -> Legend:
    """A legend for which the figure's constrained layout makes room."""
    return _fitted(figure, key, figure.get_figwidth() - 2 * _GAP, loc="outside lower center")


def under_axes(grid: Sequence[Axes], key: Key) -> None:
    """A legend under the caller's axes, in room that is taken from them. If they would be crushed, the figure grows."""
    figure, ax = root(grid[0]), min(grid, key=lambda ax: round(ax.bbox.y0))
    whole = Bbox.union([box for each in grid if (box := each.get_tightbbox(for_layout_only=True))])
    left, right = max(whole.x0, 0), min(whole.x1, figure.bbox.x1)
    below = offset_copy(ax.transAxes, figure, y=(whole.y0 - ax.bbox.y0) / figure.dpi - _GAP)
    anchor = {"bbox_to_anchor": (((left + right) / 2 - ax.bbox.x0) / ax.bbox.width, 0), "bbox_transform": below}
    legend = _fitted(ax, key, (right - left) / figure.dpi - 2 * _GAP, loc="upper center", borderaxespad=0, **anchor)
    legend.set_in_layout(False)
    ax.add_artist(_Room(legend))
    span, needed = Bbox.union([each.bbox for each in grid]).height / figure.dpi, inches(legend)[1] + 2 * _GAP
    if not can_lay_out(figure):  # Nothing else will make room for the text under the axes either.
        needed += (ax.bbox.y0 - whole.y0) / figure.dpi
    lacking = max(0.0, needed + max(span / 2, min(span, 1.0)) - span)
    while lacking > 0.01:  # Other rows of the figure share what is added.
        figure.set_figheight(figure.get_figheight() + lacking)
        legend.set_visible(False)
        lay_out(figure)
        legend.set_visible(True)
        grown = Bbox.union([each.bbox for each in grid]).height / figure.dpi - span
        span, lacking = span + grown, (lacking - grown) * (grown > 0.01)
    if can_lay_out(figure):
        lay_out(figure)
    else:
        _lift(grid, needed / span)


def root(ax: Axes) -> Figure:
    """The figure of some axes, which may lie in a subfigure."""
    return ax.figure.figure


def can_lay_out(figure: Figure) -> bool:
    """Whether Matplotlib can fit the figure's axes to their text."""
    engine = figure.get_layout_engine()
    if engine is not None and not isinstance(engine, PlaceHolderLayoutEngine):
        return all(ax.get_subplotspec() is not None or hasattr(ax, "_colorbar") for ax in figure.axes)
    return not figure.subfigs and all(ax.get_subplotspec() is not None for ax in figure.axes)


def lay_out(figure: Figure) -> None:
    """Fit the axes to their text now, by the figure's own engine or else by a tight layout."""
    engine = figure.get_layout_engine()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A figure that is still too small will grow.
        if engine is not None and not isinstance(engine, PlaceHolderLayoutEngine):
            engine.execute(figure)
        elif can_lay_out(figure):
            figure.tight_layout(pad=0.5)


class _Room(Artist):
    """The height of a legend without its width, which would make a layout push the panels above it apart."""

    def __init__(self, legend: Legend) -> None:
        super().__init__()
        self.set_clip_on(False)
        self._legend = legend

    def get_window_extent(self, renderer: Any = None) -> Bbox:
        ax: Any = self.axes
        shown = ax.get_legend() is self._legend and self._legend.get_visible()
        bottom = self._legend.get_window_extent(renderer).y0 if shown else ax.bbox.y0
        return Bbox.from_extents(ax.bbox.x0, bottom, ax.bbox.x1, ax.bbox.y1)


def _lift(grid: Sequence[Axes], share: float) -> None:
    """Free this share of the axes' joint height, at the bottom."""
    top = max(ax.get_position().y1 for ax in grid)
    for ax in grid:
        x, y, width, height = ax.get_position().bounds
        ax.set_position((x, top - (top - y) * (1 - share), width, height * (1 - share)))


def _fitted(holder: Any, key: Key, room: float, **place: Any) -> Legend:
    """The legend with the fewest rows that is at most `room` inches wide."""

    def build(labels: Sequence[str], title: str, columns: int) -> Legend:
        sizes = {"fontsize": key.fontsize, "title_fontsize": key.fontsize}
        legend = plain_legend(holder, key.handles, labels, ncols=columns, frameon=False, **sizes, **_SPACING, **place)
        legend.set_title(title)
        legend.get_title().set(parse_math=key.math, multialignment="center")
        for text, marked in zip(legend.get_texts(), key.marked, strict=True):
            text.set(parse_math=key.math, style="italic" if marked else "normal")
        return legend

    trial, em = build(key.labels, key.title, 1), key.fontsize / 72
    handle, room = em * (_SPACING["handlelength"] + _SPACING["handletextpad"]), room - 2 * em * _SPACING["borderpad"]
    wrap(trial.get_title(), room)
    for text in trial.get_texts():
        wrap(text, room - handle, "  ")
    widths = np.array([1.04 * inches(text)[0] + handle for text in trial.get_texts()])
    labels, title = [text.get_text() for text in trial.get_texts()], trial.get_title().get_text()
    trial.remove()

    def width(columns: int) -> float:
        return sum(map(max, np.array_split(widths, columns))) + em * _SPACING["columnspacing"] * (columns - 1)

    counts = (math.ceil(len(widths) / rows) for rows in range(1, len(widths) + 1))
    return build(labels, title, next((count for count in counts if width(count) <= room), 1))
