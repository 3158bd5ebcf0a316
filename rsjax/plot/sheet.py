"""The panels of one picture of a sweep, with their titles, their notes and their one legend."""

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rsjax.analysis.accuracy import at_most
from rsjax.analysis.notes import quantity
from rsjax.core import InputError, RsjaxWarning
from rsjax.plot.files import new_figure
from rsjax.plot.legends import Key, lay_out, root, under_axes, under_figure
from rsjax.plot.look import Look, listed, plain, renamed
from rsjax.plot.scales import uncrowd_x
from rsjax.plot.signs import Signs
from rsjax.plot.style import agent_styles
from rsjax.plot.text import inches, wrap
from rsjax.sweep.names import GAP
from rsjax.sweep.request.grid import bare

Panel = tuple[str, ...]  # Its problem, its risk measure, and whatever else tells it from the others.

MOST_PANELS, MOST_LISTED = 36, 60
_COLUMNS, _MOST_SPELT_OUT = 4, 10
_PRINT_SIZE, _SMALL = 8, 0.9
_PAGE = 11  # Inches.
_LEAST_INCHES_PER_POINT = 0.19  # The width that a panel needs, for each point of its type.
_OUTLINED: dict[str, Any] = {"facecolor": "none", "linewidth": 0.45}


class Sheet:
    """A picture while it is drawn. `axes` holds the axes of each panel, and lacks those that were cropped."""

    def __init__(
        self, results: xr.Dataset, panels: Iterable[Panel], agents: Iterable[str], axes: Any, look: Look
    ) -> None:
        self.look, self._ours = look, axes is None
        self._size = look.fontsize or (_PRINT_SIZE if look.width else None)
        shown = list(dict.fromkeys(panels))
        self._problems = len({panel[0] for panel in shown})
        shown = self._within_limit(shown) if self._ours else shown
        self._titles = listed("title", look.title)
        if len(self._titles) not in (0, len(shown), int(self._ours)):
            raise InputError(
                f"title holds {len(self._titles)} texts; this plot has {len(shown)} panels, so give as many."
            )
        self.axes = dict(zip(shown, self._new(shown) if self._ours else self._given(axes, len(shown)), strict=True))
        self._styles = agent_styles(results, agents)
        self._agents: dict[Line2D, str] = {}
        self._signs = Signs()
        self._notes: dict[Axes, list[str]] = {}
        self._counts: set[int] = set()
        self._errors: dict[Panel, float] = {}
        self._outlined = False

    def label(self, panel: Panel, x: str, y: str, *caveats: str) -> None:
        """Give a panel its title, with a line for each caveat and for its error, and the labels of its axes."""
        if panel in self._errors:
            caveats = (*caveats, f"regret error ≤ {at_most(self._errors[panel])}")
        ax, look = self.axes[panel], self.look
        size: dict[str, Any] = {"fontsize": self._size} if self._size else {}
        title = ", ".join(renamed(look, name) for name in panel[self._problems == 1 : 2])
        if len(self._titles) == len(self.axes):
            title = self._titles[list(self.axes).index(panel)]
        lines = filter(None, [title, *(f"({plain(look, caveat)})" for caveat in caveats if caveat)])
        ax.set_title("\n".join(lines), parse_math=look.math, fontsize=self._size or "medium")
        ax.set_xlabel(x if look.xlabel is None else look.xlabel, parse_math=look.math, **size)
        if (spec := ax.get_subplotspec()) is None or spec.is_first_col():
            ax.set_ylabel(y if look.ylabel is None else look.ylabel, parse_math=look.math, **size)
        if self._size:
            ax.tick_params(which="both", labelsize=_SMALL * self._size)
            for axis in (ax.xaxis, ax.yaxis):
                axis.get_offset_text().set_fontsize(_SMALL * self._size)

    def quantity(self, variable: Any, *, final: bool = False) -> str:
        """The label of an axis that shows this variable, or its value at the last episode."""
        words = quantity(str(variable))
        if variable == GAP:
            words = f"gap of {'the last' if final else 'that'} episode's policy\n(optimum − Monte Carlo value)"
        elif final:
            words = f"final {words.removeprefix('cumulative ') if variable == 'cumulative_regret' else words}"
        return renamed(self.look, str(variable), words)

    def style(self, agent: str) -> dict[str, Any]:
        """The keywords for an agent's line."""
        thin = {"linewidth": self._size / 7, "markersize": self._size / 2.3} if self._size else {}
        own = {**self.look.styles.get(bare(agent), {}), **self.look.styles.get(agent, {})}
        return self._styles[agent] | thin | mpl.cbook.normalize_kwargs(own, Line2D)

    def enter(self, panel: Panel, agent: str, line: Line2D, mismatch: str, samples: Iterable[int]) -> None:
        """Note an agent's line for the legend, with what it optimised if not the panel's risk, and its sample sizes."""
        self._agents[line] = agent
        self._counts.update(samples)
        if mismatch:
            self._signs.add(agent, panel[1], mismatch, line)

    def enter_errors(self, panel: Panel, errors: Iterable[float]) -> None:
        """Note the most by which a line's points can be off. The panel's title gives the largest that is not 0."""
        if known := [error for error in errors if error > 0]:
            self._errors[panel] = max(*known, self._errors.get(panel, 0))

    def outline(self, panel: Panel, line: Line2D, errors: np.ndarray) -> None:
        """`enter_errors`, and outline the band in which the line of the exact regret lies. That is never negative."""
        self.enter_errors(panel, errors)
        if (errors > 0).any():
            x, mean = np.asarray(line.get_xydata()).T
            low, self._outlined = np.maximum(mean - errors, np.minimum(mean, 0)), True
            self.axes[panel].fill_between(x, low, mean + errors, edgecolor=line.get_color(), **_OUTLINED)

    def note(self, panel: Panel, agent: str | None, words: str) -> None:
        """Say something, of an agent or of none, under a panel, where it hides no curve."""
        name = "" if agent is None else f"{renamed(self.look, agent)}: "
        self._notes.setdefault(self.axes[panel], []).append(name + plain(self.look, words))

    def note_unseen(self, panel: Panel, lines: Iterable[Line2D]) -> None:
        """Name the agents whose lines a logarithmic axis cannot show whole."""
        for line in (line for line in lines if line in self._agents):
            where = "everywhere" if np.isnan(line.get_ydata()).all() else "where it is not drawn"
            self.note(panel, self._agents[line], f"0 or less {where}")

    def caption(self, interval: str, unit: str) -> str:
        """What the lines and their intervals are, such as "mean and 95% band over 16 seeds"."""
        least, most = min(self._counts, default=1), max(self._counts, default=1)
        count = f"{least:,} to {most:,}" if least < most else f"{most:,}"
        return f"mean and 95% {interval} over {count} {unit}s" if most > 1 else f"one {unit}"

    def finish(self, caption: str, more: Mapping[str, Any] | None = None) -> np.ndarray:
        """Fit the text to the panels, add the legend with these further entries, and return the axes."""
        grid = list(self.axes.values())
        outlined = {"± regret error (a proved bound)": Patch(edgecolor="0.4", **_OUTLINED)} if self._outlined else {}
        figure, key = root(grid[0]), self._key(caption, {**(more or {}), **outlined})
        for ax in grid:
            wrap(ax.yaxis.label, self._height + 0.3 if self._ours else inches(ax)[1])
        lay_out(figure)
        for ax in grid:
            self._fit_text(ax)
        if self._ours:
            self._fit_height(grid, key)
        elif key.handles:
            lay_out(figure)
            under_axes(grid, key)
            for ax in grid:
                wrap(ax.yaxis.label, inches(ax)[1] + 0.3)
            lay_out(figure)
        return np.array(grid)

    def _within_limit(self, panels: list[Panel]) -> list[Panel]:
        if len(panels) > MOST_PANELS:
            size = f"this plot has {len(panels):,} panels, and the limit is {MOST_PANELS}"
            advice = "select some problems or risk measures, or pool the problems"
            if not self.look.crop:
                raise InputError(f'{size}; {advice} with over="problem".')
            warnings.warn(f"{size}, so it shows the first; for the others, {advice}.", RsjaxWarning, stacklevel=4)
        return panels[:MOST_PANELS]

    def _given(self, axes: Any, count: int) -> list[Axes]:
        if len(given := list(np.ravel(axes))) != count:
            raise InputError(f"axes holds {len(given)} axes; this plot has {count} panels, so give {count}.")
        if not all(isinstance(ax, Axes) for ax in given):
            raise InputError(f"axes holds a {type(given[0]).__name__}; give Matplotlib's axes, as from plt.subplots.")
        if self.look.width or self.look.height:
            raise InputError("width and height are those of a new figure; leave them out, or leave out axes.")
        return given

    def _new(self, panels: Sequence[Panel]) -> list[Axes]:
        """A grid in which, as far as the width allows, each risk measure has a column."""
        count, risks = len(panels), len({panel[1] for panel in panels})
        columns = risks if count > risks and 1 < risks <= 6 else min(count, _COLUMNS)
        width = self.look.width or max(3.1 * columns + 0.4, 5.5)
        most = max(1, int(width / (_LEAST_INCHES_PER_POINT * (self._size or 10))))
        if columns > most:
            columns = max(number for number in range(1, most + 1) if columns % number == 0 or number == most > 2)
        rows = math.ceil(count / columns)
        self._height = self.look.height or (min(max(0.55 * width / columns, 1.15), 2.4) if self.look.width else 2.4)
        grid = new_figure(width, rows * (self._height + 1.5)).subplots(rows, columns, squeeze=False).ravel()
        for spare in grid[count:]:
            spare.remove()
        for ax in grid[:count]:
            ax.spines[["top", "right"]].set_visible(False)
        return list(grid[:count])

    def _key(self, caption: str, more: Mapping[str, Any]) -> Key:
        """The legend. Its words on an agent's objective follow the name, or in a long legend stand in its title."""
        look, lines = self.look, {agent: line for line, agent in self._agents.items()}
        agents = [agent for agent in self._styles if agent in lines]
        long = len(agents) > _MOST_SPELT_OUT
        marks = self._signs.assign(look, {panel[1] for panel in self.axes}, distinct=long)
        shown, labels = agents[:MOST_LISTED], []
        for agent in shown:
            signs = [sign if long else f"{sign} {words}" for sign, words in marks.get(agent, ())]
            after = f" {' '.join(signs)}" if long else f" ({'; '.join(signs)})"
            labels.append(renamed(look, agent) + after * bool(signs))
        title = [plain(look, caption) if look.legend_title is None else look.legend_title]
        if long:
            title += dict.fromkeys(f"{sign} {words}" for own in marks.values() for sign, words in own)
        if len(agents) > MOST_LISTED:
            more = {f"and {len(agents) - MOST_LISTED:,} more": Line2D([], [], linestyle=""), **more}
        handles = [*(lines[agent] for agent in shown), *more.values()]
        marked = [agent in marks for agent in shown] + [False] * len(more)
        return Key(handles, [*labels, *more], marked, "\n".join(filter(None, title)), self._small(), look.math)

    def _fit_text(self, ax: Axes) -> None:
        """Fit to a panel's width its title, ticks and notes, and the signs of its curves."""
        uncrowd_x(ax)
        width = inches(ax)[0]
        for text in (ax.title, ax.xaxis.label):
            wrap(text, width + 0.08)
        if notes := self._notes.get(ax):
            rest = [f"and {len(notes) - MOST_LISTED:,} more"] * (len(notes) > MOST_LISTED)
            place: dict[str, Any] = {
                "xycoords": (ax.yaxis.get_tightbbox, ax.xaxis.label),
                "textcoords": "offset points",
            }
            font: dict[str, Any] = {"fontsize": _SMALL * (self._size or 10), "parse_math": self.look.math}
            under = ax.annotate("\n".join(notes[:MOST_LISTED] + rest), (0, 0), (0, -4), va="top", **font, **place)
            wrap(under, width + 0.2, "    ")
        self._signs.draw(ax, 1.15 * self._small(), self._height if self._ours else inches(ax)[1])

    def _fit_height(self, grid: list[Axes], key: Key) -> None:
        """Add the heading and the legend, and make the figure as high as they and the panels need."""
        figure, height = root(grid[0]), 0.1
        if len(self._titles) == 1 < len(grid):
            heading = figure.suptitle(self._titles[0], parse_math=self.look.math, fontsize=1.15 * (self._size or 10))
            wrap(heading, figure.get_figwidth() - 0.1)
            height += inches(heading)[1] + 0.1
        if key.handles:
            height += inches(under_figure(figure, key))[1] + 0.1
        for _, row in itertools.groupby(grid, lambda ax: round(ax.bbox.y0)):
            margins = [
                (box.y1 - ax.bbox.y1, ax.bbox.y0 - box.y0)
                for ax in row
                if (box := ax.get_tightbbox(for_layout_only=True))
            ]
            height += self._height + np.max(margins, 0).sum() / figure.dpi + 0.08
        figure.get_layout_engine().set(hspace=0)  # type: ignore[union-attr, call-arg]
        figure.set_figheight(height)
        if self.look.width and height > _PAGE:
            message = f"this figure is {height:.0f} inches high, which is more than a page; select fewer panels."
            warnings.warn(message, RsjaxWarning, stacklevel=4)

    def _small(self) -> float:
        """The size of the legend's type in points."""
        usual = FontProperties(size=mpl.rcParams["legend.fontsize"]).get_size_in_points()
        return _SMALL * self._size if self._size else _SMALL * usual
