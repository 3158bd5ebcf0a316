"""Axes that can be read: logarithmic ones beside values of 0, swept values, and ticks that do not collide."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes

_MOST_TICKS = 12
_PLAIN = "{x:g}"


def rounding_noise(results: xr.Dataset, variable: Any, episodes: Any) -> Any:
    """The cumulative regret that rounding alone can give an optimal policy. It is 0 for any other variable."""
    ends = [np.ravel(results[name]) for name in ("optimum_lower", "optimum_upper") if name in results]
    size = np.nanmax(np.abs(np.concatenate([[0], *ends]))) or 1
    precision = float(np.finfo(results.attrs.get("dtype", "float64")).eps)
    return 4 * precision * size * np.asarray(episodes) * (variable in ("cumulative_regret", "cumulative_class_regret"))


def log_x(ax: Axes) -> None:
    """Make the horizontal axis logarithmic."""
    ax.set_xscale("log")
    _plain_if_short(ax.xaxis)


def scale_y(ax: Axes, log: bool, noise: Any) -> list[Any]:
    """Scale the vertical axis, so that rounding noise never fills it. Return the lines that it cannot show whole.

    `noise` is one number, or one for each point of the lines.
    """
    heights = {line: np.asarray(line.get_ydata(), float) for line in ax.lines}
    floors = {line: noise if np.shape(noise) == y.shape else np.max(noise) for line, y in heights.items()}
    seen = np.concatenate([[], *(y[y > floors[line]] for line, y in heights.items())])
    if not log or not len(seen):
        if np.max(noise) and not any((abs(y) > floors[line]).any() for line, y in heights.items()):
            ax.set_ylim(-0.05, 1)
        return []
    lost = [line for line, y in heights.items() if (y <= floors[line]).any()]
    for line in lost:
        line.set_ydata(np.where(heights[line] > floors[line], heights[line], np.nan))
    low, high = seen.min(), max(seen.max(), ax.dataLim.y1)
    low = max(min(low, ax.dataLim.minposy), low / 3)  # An interval may reach 0.
    margin = max(high / low, 2) ** 0.06
    ax.set_yscale("log")
    ax.set_ylim(low / margin, high * margin)
    _plain_if_short(ax.yaxis)
    return lost


def swept_x(ax: Axes, values: Sequence[float], log: bool) -> None:
    """Put the ticks at the swept values. On a logarithmic axis, 0 stands a little apart from the others."""
    points = np.unique(values)
    if log and points[0] > 0:
        log_x(ax)
    elif log and points.any():
        sizes = np.unique(abs(points[points != 0]))
        step = np.log10(sizes[-1] / sizes[0]) / max(len(sizes) - 1, 1)
        ax.set_xscale("symlog", linthresh=sizes[0], linscale=1.2 * step or 1)
        if 0 in points:  # The axis is broken there.
            place: dict[str, Any] = {"xycoords": ("data", "axes fraction"), "ha": "center", "va": "center"}
            box = {"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 0}
            ax.annotate("//", (sizes[0] / 2, 0), fontsize=7, bbox=box, **place).set_in_layout(False)
    ax.margins(x=0.08)
    if len(points) <= _MOST_TICKS:
        ax.xaxis.set(major_locator=ticker.FixedLocator(points.tolist()), minor_locator=ticker.NullLocator())
        ax.xaxis.set_major_formatter(_PLAIN)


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


def _plain_if_short(axis: Any) -> None:
    """Under two decades hold too few powers of ten, and Matplotlib's labels between them are long."""
    low, high = sorted(axis.get_view_interval())
    axis.set_minor_formatter(ticker.NullFormatter())
    if high < 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high > 6 * low else ticker.MaxNLocator(4))
        axis.set_major_formatter(_PLAIN)
