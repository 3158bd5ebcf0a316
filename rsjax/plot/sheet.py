"""The panels of one picture of a sweep, with their lines, titles and notes, and their one legend."""

import dataclasses
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from rsjax.analysis.results import (
    REGRET,
    UNKNOWN,
    at_most,
    first_few,
    is_bracketed,
    quantity,
    rounding,
    texts,
    values_at,
)
from rsjax.analysis.samples import Cell, Runs, Series, bootstrap
from rsjax.core import InputError, RsjaxWarning
from rsjax.plot.layout import AnyAxes, Key, inches, lay_out, logarithmic, new_figure, uncrowd_x, wrap
from rsjax.plot.look import Keywords, Look, agent_styles, listed
from rsjax.sweep.arguments import bare
from rsjax.sweep.results_file import GAP, RUN_DTYPE

_MOST_PANELS, _MOST_LISTED, _MOST_SPELT_OUT = 36, 60, 10
_SMALL = 0.9  # The size of ticks, notes and the legend, relative to that of titles.
_OUTLINED: Keywords = {"facecolor": "none", "linewidth": 0.45}
# A sign means the same in every picture. Any other objective has "#". The dagger is left to the tables.
_SIGNS = {"optimises the mean": "‡", "optimises nothing": "§", UNKNOWN: "¶"}


@dataclasses.dataclass
class Panel:
    """One pair of axes, and what has been drawn on it."""

    ax: Axes
    problem: str
    risk: str
    problems: list[str]  # Those that its lines are from.
    lines: dict[Line2D, tuple[str, str]] = dataclasses.field(default_factory=dict)  # Their agents, and `mismatch`es.
    notes: list[str] = dataclasses.field(default_factory=list)
    error: float = 0.0  # The largest regret error that has a bound.


class Sheet:
    """A picture while it is drawn.

    `panels` holds each panel that was not cropped, by its key: its problem, its risk measure, and whatever else tells
    it from the others. Without `keys` there is a panel for each pool and measure of the runs, and without `agents` a
    line for each of their agents.
    """

    def __init__(
        self, runs: Runs, axes: AnyAxes, look: Look, keys: Iterable[tuple[str, ...]] = (), agents: Iterable[str] = ()
    ) -> None:
        self.runs, self.look, self._ours, self._titles = runs, look, axes is None, listed("title", look.title)
        self._size = look.fontsize or (8 if look.width else None)  # Otherwise the rcParams decide.
        pools = runs.pools()
        keys = list(dict.fromkeys(keys)) or list(itertools.product(pools, values_at(runs.data.risk)))
        self._one_problem = len({key[0] for key in keys}) == 1
        if self._ours and len(keys) > _MOST_PANELS:
            size = f"this plot has {len(keys):,} panels, and the limit is {_MOST_PANELS}"
            advice = "select some problems or risk measures, or pool the problems"
            if not look.crop:
                raise InputError(f'{size}; {advice} with over="problem".')
            warnings.warn(f"{size}, so it shows the first; for the others, {advice}.", RsjaxWarning, stacklevel=3)
            keys = keys[:_MOST_PANELS]
        if len(self._titles) not in (0, len(keys), int(self._ours)):
            raise InputError(f"title holds {len(self._titles)} texts; this plot has {len(keys)} panels. Give as many.")
        grid = zip(keys, self._new_axes(keys) if axes is None else self._given_axes(axes, len(keys)), strict=True)
        self.panels = {key: Panel(ax, key[0], key[1], pools.get(key[0], [])) for key, ax in grid}
        self._styles = agent_styles(runs.results, list(agents) or values_at(runs.data.agent))
        self._counts, self._final = set[int](), False  # The numbers of samples, and whether `points` were drawn.
        self.more: dict[str, Artist] = {}  # The legend's entries after the agents.

    def _given_axes(self, axes: AnyAxes, count: int) -> list[Axes]:
        if len(given := list(np.ravel(np.array(axes, object)))) != count:
            raise InputError(f"axes holds {len(given)} axes; this plot has {count} panels, so give {count}.")
        if not all(isinstance(ax, Axes) for ax in given):
            raise InputError(f"axes holds a {type(given[0]).__name__}; give Matplotlib's axes, as from plt.subplots.")
        if self.look.width or self.look.height:
            raise InputError("width and height are those of a new figure; leave them out, or leave out axes.")
        return given

    def _new_axes(self, keys: Sequence[tuple[str, ...]]) -> list[Axes]:
        """A grid in which, as far as the width allows, each risk measure has a column."""
        count, risks = len(keys), len({key[1] for key in keys})
        columns = risks if count > risks and 1 < risks <= 6 else min(count, 4)
        width = self.look.width or max(3.1 * columns + 0.4, 5.5)
        most = max(1, int(width / (0.19 * (self._size or 10))))  # A panel needs 0.19 inches per point of type.
        if columns > most:
            columns = max(number for number in range(1, most + 1) if columns % number == 0 or number == most > 2)
        rows = math.ceil(count / columns)
        self._height = self.look.height or (min(max(0.55 * width / columns, 1.15), 2.4) if self.look.width else 2.4)
        figure = new_figure(width, rows * (self._height + 1.5))
        grid = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
        for ax in grid:
            ax.spines[["top", "right"]].set_visible(False)
        return grid

    def cells(self) -> Iterator[tuple[Panel, Cell]]:
        """Each cell of the runs that has a panel, with that panel."""
        return ((self.panels[cell[:2]], cell) for cell in self.runs.cells() if cell[:2] in self.panels)

    def renamed(self, name: str, default: str | None = None) -> str:
        """What is written for a name. An agent's or a problem's settings follow the label of its bare name."""
        labels = self.look.labels
        if name not in labels and (label := bare(name)) in labels:
            return labels[label] + self._plain(name.removeprefix(label))
        return labels.get(name, self._plain(default or name))

    def _plain(self, text: str) -> str:
        """Text that is not the user's label, safe to stand beside one that may hold mathematics."""
        return text.replace("$", r"\$") if self.look.math else text

    def style(self, agent: str) -> Keywords:
        """The keywords for an agent's line."""
        thin = {"linewidth": self._size / 7, "markersize": self._size / 2.3} if self._size else {}
        own = {**self.look.styles.get(bare(agent), {}), **self.look.styles.get(agent, {})}
        return self._styles[agent] | thin | mpl.cbook.normalize_kwargs(own, Line2D)

    def curve(self, panel: Panel, cell: Cell, style: Keywords | None = None) -> None:
        """Draw a cell's mean with its 95% band, and outline where the exact regret lies. That is never negative."""
        x, (mean, low, high), error = self.runs.episodes, self.runs.interval(cell), cell.errors.mean(0)
        style = (style or {}) | ({"markevery": None} if len(x) < 3 else {})
        colour = self._line(panel, cell, [cell], style, x, mean).get_color()
        panel.ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        if (error > 0).any():
            least = np.maximum(mean - error, np.minimum(mean, 0))
            panel.ax.fill_between(x, least, mean + error, edgecolor=colour, **_OUTLINED)
            self.more["± regret error (a proved bound)"] = Patch(edgecolor="0.4", **_OUTLINED)

    def points(self, panel: Panel, series: Series) -> Line2D:
        """Draw the mean of each cell as a point, with a bar for its 95% interval."""
        mean, low, high = np.hstack([bootstrap(cell.samples) for cell in series.cells])
        line = self._line(panel, series, series.cells, {"markevery": None}, series.x, mean)
        panel.ax.vlines(series.x, low, high, color=line.get_color(), linewidth=0.8)
        self._final = True
        return line

    def _line(self, panel: Panel, of: Cell | Series, cells: Sequence[Cell], style: Keywords, *xy: ArrayLike) -> Line2D:
        (line,) = panel.ax.plot(*xy, **self.style(of.agent) | style)
        panel.lines[line], panel.problems = (of.agent, of.note), list(dict.fromkeys(panel.problems + of.problems))
        panel.error = np.nanmax([panel.error, *(error for cell in cells for error in cell.errors.mean(0))])
        self._counts.update(len(cell.samples) for cell in cells)
        return line

    def note(self, panel: Panel, agent: str, words: str) -> None:
        """Say something of an agent under a panel, where it hides no curve."""
        panel.notes.append(f"{self.renamed(agent)}: {self._plain(words)}")

    def noise(self, agent: str = "") -> np.ndarray:
        """At each episode, the regret that rounding alone can give an optimal policy of this agent, or of any."""
        results, regret = self.runs.results, self.runs.name in (REGRET, "cumulative_class_regret")
        ends = np.concatenate([np.ravel(results.get(name, 0)) for name in ("optimum_lower", "optimum_upper")])
        dtypes = texts(results, RUN_DTYPE, **{"agent": agent} if agent in values_at(results.agent) else {})
        precision = float(np.finfo("float32" if "float32" in str(dtypes or results.attrs.get("dtype")) else float).eps)
        return 4 * precision * (np.nanmax(np.abs([0, *ends])) or 1) * self.runs.episodes * regret

    def scale_y(self, panel: Panel, log: bool, *, noted: bool = True) -> None:
        """Scale the vertical axis so that noise never fills it. If `noted`, name the agents that it cannot show."""
        ax, noise = panel.ax, self.noise()
        heights = {line: np.asarray(line.get_ydata(), float) for line in ax.lines}
        floors = {line: self.noise(panel.lines[line][0]) if line in panel.lines else noise for line in heights}
        floors = {line: own if own.shape == heights[line].shape else own.max() for line, own in floors.items()}
        seen = np.concatenate([[], *(y[y > floors[line]] for line, y in heights.items())])
        if not log or not len(seen):
            if noise.any() and not any((abs(y) > floors[line]).any() for line, y in heights.items()):
                ax.set_ylim(-0.05, 1)
            return
        for line, y in heights.items():
            line.set_ydata(np.where(shown := y > floors[line], y, np.nan))
            if noted and line in panel.lines and (y <= floors[line]).any():
                where = "where it is not drawn" if shown.any() else "everywhere"
                self.note(panel, panel.lines[line][0], f"0 or less {where}")
        # An interval may reach 0, so the axis ends a little under the lowest mean.
        low, high = np.clip(ax.dataLim.minposy, seen.min() / 3, seen.min()), max(seen.max(), ax.dataLim.y1)
        margin = max(high / low, 2) ** 0.06
        logarithmic(ax, "y", ylim=(low / margin, high * margin))

    def label(self, panel: Panel, x: str = "episode", y: str | None = None, caveat: str = "") -> None:
        """Give a panel its title, with a line for each thing that qualifies it, and name its axes.

        `x` is renamed. By default `y` is the variable, in words.
        """
        ax, look, results = panel.ax, self.look, self.runs.results
        title = ", ".join(map(self.renamed, [panel.problem, panel.risk][self._one_problem :]))
        if len(self._titles) == len(self.panels):
            title = self._titles[list(self.panels.values()).index(panel)]
        error = f"regret error ≤ {at_most(panel.error)}" if panel.error else ""
        loose = any(values_at(is_bracketed(results), problem=panel.problems, risk=panel.risk))
        caveats = "optimum only bracketed" if loose else "", caveat, rounding(results, panel.problems), error
        lines = filter(None, [title, *(f"({self._plain(words)})" for words in caveats if words)])
        font: Keywords = {"parse_math": look.math, "fontsize": self._size or mpl.rcParams["axes.labelsize"]}
        ax.set_title("\n".join(lines), parse_math=look.math, fontsize=self._size or "medium")
        ax.set_xlabel(self.renamed(x) if look.xlabel is None else look.xlabel, **font)
        if (spec := ax.get_subplotspec()) is None or spec.is_first_col():
            ax.set_ylabel((y or self._quantity()) if look.ylabel is None else look.ylabel, **font)
        if self._size:
            ax.tick_params(which="both", labelsize=_SMALL * self._size)
            for axis in (ax.xaxis, ax.yaxis):
                axis.get_offset_text().set_fontsize(_SMALL * self._size)

    def _quantity(self) -> str:
        name, words = self.runs.name, quantity(self.runs.name)
        if name == GAP:
            words = f"gap of {'the last' if self._final else 'that'} episode's policy\n(optimum − Monte Carlo value)"
        elif self._final:
            words = f"final {'regret' if name == REGRET else words}"
        return self.renamed(name, words)

    def _caption(self, unit: str) -> str:
        """What the lines and their intervals are, such as "mean and 95% band over 16 seeds"."""
        least, most = min(self._counts, default=1), max(self._counts, default=1)
        count = f"{least:,} to {most:,}" if least < most else f"{most:,}"
        interval, when = ("interval", f", after {self.runs.episodes[-1]:,} episodes") if self._final else ("band", "")
        return (f"mean and 95% {interval} over {count} {unit}s" if most > 1 else f"one {unit}") + when

    def finish(self, unit: str | None = None, remark: str = "") -> np.ndarray:
        """Fit the text to the panels, add the legend, and return the axes. `unit` is another word for one sample."""
        remark += f'; preset "{preset}"' if (preset := self.runs.results.attrs.get("preset")) else ""
        key, signs = self._key(self._caption(unit or self.runs.unit) + remark)
        grid = [panel.ax for panel in self.panels.values()]
        figure = grid[0].figure.figure  # The axes may lie in a subfigure.
        for ax in grid:
            wrap(ax.yaxis.label, self._height + 0.3 if self._ours else inches(ax)[1])
        lay_out(figure)
        for panel in self.panels.values():
            self._fit_text(panel)
            _draw_signs(panel.ax, signs, 1.15 * key.fontsize, self._height if self._ours else inches(panel.ax)[1])
        if self._ours:
            self._fit_height(figure, key)
        elif key.entries:
            key.under_axes(figure, grid)
            for ax in grid:
                wrap(ax.yaxis.label, inches(ax)[1] + 0.3)
            lay_out(figure)
        return np.array(grid)

    def _key(self, caption: str) -> tuple[Key, dict[Line2D, str]]:
        """The legend, and the sign of each line whose agent did not optimise its panel's measure.

        The words on an agent's objective follow its name. In a long legend they stand in the title, and a further
        meaning of a sign repeats it.
        """
        look, lines, marked = self.look, dict[str, Artist](), dict[tuple[str, str], dict[Line2D, str]]()
        for panel in self.panels.values():
            for line, (agent, words) in panel.lines.items():
                lines[agent] = line
                if words:
                    marked.setdefault((agent, words), {})[line] = panel.risk
        long, uses = len(lines) > _MOST_SPELT_OUT, Counter[str]()
        meanings, signs, marks = dict[str, str](), dict[Line2D, str](), dict[str, list[str]]()
        for (agent, words), risks in marked.items():
            text, sign = self._plain(words), _SIGNS.get(words, "#")
            if set(risks.values()) != {panel.risk for panel in self.panels.values()}:
                text = f"under {', '.join(map(self.renamed, dict.fromkeys(risks.values())))}: {text}"
            uses[sign] += text not in meanings
            sign = meanings.setdefault(text, sign * (uses[sign] if long else 1))
            marks.setdefault(agent, []).append(sign if long else f"{sign} {text}")
            signs |= dict.fromkeys(risks, sign)
        after = {agent: f" {' '.join(own)}" if long else f" ({'; '.join(own)})" for agent, own in marks.items()}
        agents = [agent for agent in self._styles if agent in lines][:_MOST_LISTED]
        entries = [(lines[agent], self.renamed(agent) + after.get(agent, ""), agent in marks) for agent in agents]
        if len(lines) > _MOST_LISTED:
            entries.append((Line2D([], [], linestyle=""), f"and {len(lines) - _MOST_LISTED:,} more", False))
        entries += [(handle, label, False) for label, handle in self.more.items()]
        title = [self._plain(caption) if look.legend_title is None else look.legend_title]
        title += [f"{sign} {text}" for text, sign in meanings.items() if long]
        size = self._size or FontProperties(size=mpl.rcParams["legend.fontsize"]).get_size_in_points()
        return Key(entries, "\n".join(filter(None, title)), _SMALL * size, look.math), signs

    def _fit_text(self, panel: Panel) -> None:
        """Fit a panel's title, ticks and notes to its width."""
        ax, width = panel.ax, inches(panel.ax)[0]
        uncrowd_x(ax)
        for text in (ax.title, ax.xaxis.label):
            wrap(text, width + 0.08)
        if notes := first_few(panel.notes, _MOST_LISTED, "\n"):
            corner: Keywords = {"xycoords": (ax.yaxis.get_tightbbox, ax.xaxis.label), "textcoords": "offset points"}
            font: Keywords = {"fontsize": _SMALL * (self._size or 10), "parse_math": self.look.math, "va": "top"}
            wrap(ax.annotate(notes, (0, 0), (0, -4), **corner, **font), width + 0.2, "    ")

    def _fit_height(self, figure: Figure, key: Key) -> None:
        """Add the heading and the legend, and make the figure as high as they and the panels need."""
        height = 0.1 + (inches(key.under_figure(figure))[1] + 0.1 if key.entries else 0)
        if len(self._titles) == 1 < len(self.panels):
            heading = figure.suptitle(self._titles[0], parse_math=self.look.math, fontsize=1.15 * (self._size or 10))
            wrap(heading, figure.get_figwidth() - 0.1)
            height += inches(heading)[1] + 0.1
        for _, row in itertools.groupby(figure.axes, lambda ax: round(ax.bbox.y0)):
            boxes = [(ax.bbox, ax.get_tightbbox(for_layout_only=True)) for ax in row]
            margins = [abs(outer.intervaly - inner.intervaly) for inner, outer in boxes if outer]
            height += self._height + np.max(margins, 0).sum() / figure.dpi + 0.08
        figure.get_layout_engine().set(hspace=0)  # type: ignore[union-attr, call-arg]
        figure.set_figheight(height)
        if self.look.width and height > 11:
            message = f"this figure is {height:.0f} inches high, which is more than a page; select fewer panels."
            warnings.warn(message, RsjaxWarning, stacklevel=4)


def _draw_signs(ax: Axes, signs: Mapping[Line2D, str], size: float, height: float) -> None:
    """Write signs after the curves of a panel so many inches high. Those that would overlap stand side by side."""
    placed: list[tuple[float, float]] = []  # The height of each sign, and where it ends, in points.
    ax.autoscale_view()
    clear = 1 + max((line.get_markersize() for line in ax.lines), default=0) / 2  # A ring may be around the point.
    for line in filter(signs.__contains__, ax.lines):
        for end in (points := np.asarray(line.get_xydata()))[np.isfinite(points).all(1)][-1:]:
            y = 72 * height * (ax.transScale + ax.transLimits).transform(end)[1]
            start = max((right for other, right in placed if abs(other - y) < size), default=0)
            if start < 3 * size:  # In a crowd of more than five, the legend alone has the sign.
                placed.append((y, start + 0.6 * size * len(signs[line])))
                font: Keywords = {"color": line.get_color(), "fontsize": size, "fontweight": "bold", "va": "center"}
                ax.annotate(signs[line], tuple(end), (clear + start, 0), textcoords="offset points", **font)
