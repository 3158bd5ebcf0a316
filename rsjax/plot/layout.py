"""Matplotlib alone: figures for print, text and legends that fit their room, and axes that can be read."""

import bisect
import contextlib
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import PlaceHolderLayoutEngine
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.transforms import Bbox, offset_copy

from rsjax.core import InputError, check_choice, check_number
from rsjax.io.files import replacing, writing

AnyAxes = Axes | Sequence[Axes] | np.ndarray | None

_FOR_PRINT: dict = {"pdf.fonttype": 42, "ps.fonttype": 42, "savefig.bbox": "standard"}
_SPACING = {"handlelength": 3, "handletextpad": 0.5, "columnspacing": 1.2, "borderpad": 0.2, "labelspacing": 0.35}
_GAP = 0.05  # Inches between the panels' text and the legend, and at the sides.
# A line may break after a space, before a name's settings or between them, but not in a formula or in "1 to 2".
_FORMULA = r"\\\$|\$(?:\\.|[^$\\])*\$|"
_BREAK = re.compile(r"(?<!\d to) (?!to [−\d])|,(?=[^\W\d])|\w(?=\[)")


class _PrintFigure(Figure):
    """A figure whose `savefig` embeds TrueType fonts and keeps its size, whatever the user's rcParams say."""

    def savefig(self, fname: Any, **options: Any) -> None:
        # A PdfPages writes its fonts when it closes. They would not match pages that were drawn for another type.
        with mpl.rc_context({} if hasattr(fname, "savefig") else _FOR_PRINT):
            super().savefig(fname, **options)


def new_figure(width: float, height: float) -> Figure:
    """An empty figure of this size in inches, which pyplot can show."""
    return plt.figure(figsize=(width, height), layout="constrained", FigureClass=_PrintFigure)


def save(picture: AnyAxes | Figure, path: str | os.PathLike[str], *, dpi: float = 300, overwrite: bool = False) -> None:
    """Write a figure at exactly its size. A PDF gets TrueType (Type 42) fonts, and rcParams stay as they were.

    Args:
        picture: What a function of `rsjax.plot` returned, or any axes or figure.
        path: A .png, .pdf or .svg file.
        dpi: The dots per inch of a PNG.
        overwrite: Whether to replace a file that exists.
    """
    holder = next(iter(np.ravel(np.array(picture, object))), None)
    if not isinstance(figure := getattr(getattr(holder, "figure", None), "figure", None), Figure):
        raise InputError(f"picture is a {type(picture).__name__}; give a figure, or the axes that a plot returned.")
    check_number("dpi", dpi, at_least=10, at_most=1200)
    with saving(path, overwrite) as target, replacing(target) as scratch, mpl.rc_context(_FOR_PRINT):
        figure.savefig(scratch, dpi=dpi)


@contextlib.contextmanager
def saving(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """`writing`, for a file whose ending `save` knows."""
    with writing(path, overwrite) as target:
        check_choice("picture format", target.suffix.lower(), (".png", ".pdf", ".svg"))
        yield target


def write(axes: Axes | np.ndarray, path: Path, *, for_print: bool = False) -> None:
    """Save a picture for the command line, which has checked the path, and let pyplot forget it."""
    plt.close(np.ravel(np.array(axes, object))[0].figure)  # It can still be saved.
    save(axes, path, dpi=300 if for_print else 130, overwrite=True)


def inches(artist: Artist) -> np.ndarray:
    """The width and the height of an artist."""
    return np.array(artist.get_window_extent().size) / artist.figure.dpi


def wrap(text: Text, room: float, indent: str = "") -> None:
    """Break a text's lines so that each is at most `room` inches long. Lines that continue begin with `indent`."""
    along, lines = int(text.get_rotation() == 90), []

    def too_long(line: str) -> bool:
        text.set_text(line.rstrip())
        return inches(text)[along] > 0.96 * room  # Hinting makes a text's width depend a little on the resolution.

    for rest in text.get_text().split("\n"):
        start = ""
        while rest and too_long(start + rest):
            ends = [piece.end() for piece in re.finditer(_FORMULA * text.get_parse_math() + ".", rest)]
            ends = ends[: bisect.bisect(ends, False, key=lambda end: too_long(start + rest[:end])) or 1]
            if (end := max((end for end in ends if _BREAK.match(rest, end - 1)), default=ends[-1])) == len(rest):
                break
            lines.append(start + rest[:end])
            start, rest = indent, rest[end:]
        lines.append(start + rest)
    text.set_text("\n".join(map(str.rstrip, lines)))


def lay_out(figure: Figure) -> bool:
    """Fit the axes to their text now, by the figure's own engine or else by a tight layout, if Matplotlib can."""
    engine, on_grid = figure.get_layout_engine(), [ax.get_subplotspec() is not None for ax in figure.axes]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A figure that is still too small will grow.
        if engine is not None and not isinstance(engine, PlaceHolderLayoutEngine):
            engine.execute(figure)
            return all(placed or hasattr(ax, "_colorbar") for ax, placed in zip(figure.axes, on_grid, strict=True))
        if possible := all(on_grid) and not figure.subfigs:
            figure.tight_layout(pad=0.5)
    return possible


def plain_legend(holder: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> Legend:
    """A legend whose labels are shown as they are, even with dollar signs or a leading underscore."""
    legend = holder.legend(handles, ["-"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return legend


class Key(NamedTuple):
    """A legend that stands under the panels and fits their width, so that it never covers a curve."""

    entries: Sequence[tuple[Artist, str, bool]]  # Each handle and label, and whether it is in italics.
    title: str
    fontsize: float
    math: bool

    def under_figure(self, figure: Figure) -> Legend:
        """Add it to a figure whose constrained layout makes room for it."""
        return self._fitted(figure, figure.get_figwidth(), loc="outside lower center")

    def under_axes(self, figure: Figure, grid: Sequence[Axes]) -> None:
        """Add it under the caller's axes, in room that is taken from them. The figure grows rather than crush them."""
        ax, automatic = min(grid, key=lambda ax: round(ax.bbox.y0)), lay_out(figure)
        whole = Bbox.union([box for each in grid if (box := each.get_tightbbox(for_layout_only=True))])
        left, right, depth = max(whole.x0, 0), min(whole.x1, figure.bbox.x1), (ax.bbox.y0 - whole.y0) / figure.dpi
        anchor = {
            "bbox_to_anchor": (((left + right) / 2 - ax.bbox.x0) / ax.bbox.width, 0),
            "bbox_transform": offset_copy(ax.transAxes, figure, y=-depth - _GAP),
        }
        legend = self._fitted(ax, (right - left) / figure.dpi, loc="upper center", borderaxespad=0, **anchor)
        legend.get_tightbbox = partial(_room_under, ax, legend)  # type: ignore[method-assign]
        span = Bbox.union([each.bbox for each in grid]).height / figure.dpi
        needed = inches(legend)[1] + 2 * _GAP + (0 if automatic else depth)
        grown = max(span, needed + max(span / 2, min(span, 1.0)))
        figure.set_figheight(figure.get_figheight() * grown / span)
        top, kept = max(each.get_position().y1 for each in grid), 1 - needed / grown
        for each in () if lay_out(figure) else grid:  # The axes were placed by hand, so they are lifted by hand.
            x, y, width, height = each.get_position().bounds
            each.set_position((x, top - (top - y) * kept, width, height * kept))

    def _fitted(self, holder: Axes | Figure, room: float, **options: Any) -> Legend:
        """The legend with the fewest rows that fits into `room` inches."""
        options |= {"fontsize": self.fontsize, "title_fontsize": self.fontsize, "frameon": False, **_SPACING}
        handles, labels, italics = zip(*self.entries, strict=True)

        def build(labels: Sequence[str], title: str, columns: int) -> Legend:
            legend = plain_legend(holder, handles, labels, ncols=columns, title=title, **options)
            legend.get_title().set(parse_math=self.math, multialignment="center")
            for text, italic in zip(legend.get_texts(), italics, strict=True):
                text.set(parse_math=self.math, style="italic" if italic else "normal")
            return legend

        trial, em = build(labels, self.title, 1), self.fontsize / 72
        handle, between = em * (_SPACING["handlelength"] + _SPACING["handletextpad"]), em * _SPACING["columnspacing"]
        wrap(trial.get_title(), room := room - 2 * (_GAP + em * _SPACING["borderpad"]))
        for text in trial.get_texts():
            wrap(text, room - handle, "  ")
        widths = [1.04 * inches(text)[0] + handle + between for text in trial.get_texts()]
        trial.remove()
        counts = (math.ceil(len(widths) / rows) for rows in range(1, len(widths) + 1))
        columns = next((n for n in counts if sum(map(max, np.array_split(widths, n))) <= room + between), 1)
        return build([text.get_text() for text in trial.get_texts()], trial.get_title().get_text(), columns)


def _room_under(ax: Axes, legend: Legend, renderer: mpl.backend_bases.RendererBase | None = None) -> Bbox:
    """The height of a legend without its width, which would make a layout push the panels above it apart."""
    return Bbox.from_extents(ax.bbox.x0, legend.get_window_extent(renderer).y0, ax.bbox.x1, ax.bbox.y1)


def logarithmic(ax: Axes, name: str, **limits: tuple[float, float]) -> None:
    """Make the axis "x" or "y" logarithmic. Under two decades hold too few powers of ten, and get plain numbers."""
    ax.set(**{f"{name}scale": "log"}, **limits)
    axis = getattr(ax, f"{name}axis")
    low, high = sorted(axis.get_view_interval())
    axis.set_minor_formatter(ticker.NullFormatter())
    if high < 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high > 6 * low else ticker.MaxNLocator(4))
        axis.set_major_formatter("{x:g}")


def swept_x(ax: Axes, values: Sequence[float], log: bool) -> None:
    """Put the ticks at the swept values. On a logarithmic axis, 0 stands a little apart from the others."""
    points = np.unique(values)
    if log and points[0] > 0:
        logarithmic(ax, "x")
    elif log and points.any():
        sizes = np.unique(abs(points[points != 0]))
        step = np.log10(sizes[-1] / sizes[0]) / max(len(sizes) - 1, 1)
        ax.set_xscale("symlog", linthresh=sizes[0], linscale=1.2 * step or 1)
        if 0 in points:  # The axis is broken there.
            box = {"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 0}
            along = ax.get_xaxis_transform()
            ax.text(sizes[0] / 2, 0, "//", transform=along, ha="center", va="center", size=7, bbox=box, in_layout=False)
    ax.margins(x=0.08)
    if len(points) <= 12:
        ax.xaxis.set(major_locator=ticker.FixedLocator(points.tolist()), minor_locator=ticker.NullLocator())
        ax.xaxis.set_major_formatter("{x:g}")


def named_x(ax: Axes, names: Sequence[str], math: bool) -> None:
    """Put these texts at 1, 2 and so on."""
    ax.set_xticks(range(1, len(names) + 1), names, parse_math=math)
    ax.set_xlim(0.5, len(names) + 0.5)


def uncrowd_x(ax: Axes) -> None:
    """Once the panel has its width, turn texts upright or leave out numbers until no two labels touch."""
    low, high = sorted(ax.get_xlim())
    labels = [text for text in ax.get_xticklabels() if low <= text.get_position()[0] <= high and text.get_text()]
    boxes = [text.get_window_extent() for text in labels]

    def touch(step: int) -> bool:
        return any(a.x1 + 0.4 * a.height > b.x0 for a, b in zip(boxes[::step], boxes[step::step], strict=False))

    if touch(1) and isinstance(ax.xaxis.get_major_formatter(), ticker.FuncFormatter):  # As `named_x` leaves it.
        ax.tick_params(axis="x", labelrotation=90)
    elif touch(1):
        step = next(step for step in range(2, len(boxes) + 1) if not touch(step))
        ax.xaxis.set_major_locator(ticker.FixedLocator([text.get_position()[0] for text in labels[::step]]))
