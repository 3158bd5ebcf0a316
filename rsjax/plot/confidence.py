"""Pictures of the confidence-set agents' diagnostics."""

import collections
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rsjax.analysis import RegretBound
from rsjax.analysis.samples import select
from rsjax.analysis.sweep_theorems import SweepTheorems
from rsjax.core import InputError
from rsjax.plot import theorems
from rsjax.plot.style import band, curves_by_panel, legend, panels, thinned
from rsjax.plot.theorems import BOUND, CURVES, ERRORS, RATE, REGRET, WIDTHS
from rsjax.sweep.request.arguments import Agents, Problems, Risks

_SUMS = {ERRORS: "cumulative_cdf_error", WIDTHS: "cumulative_width"}
_INCHES_PER_NOTE, _INCHES_OF_KEY = 0.35, 0.6


def bound(
    results: xr.Dataset,
    *,
    axes: Any = None,
    problem: Problems | None = None,
    agents: Agents | None = None,
    risks: Risks | None = None,
) -> np.ndarray:
    """The regret of the confidence-set agents under their bounds, in one panel for each problem and risk measure.

    Where the results have them, it draws the Lipschitz constant L times two of the runs' own sums. That of the CDF
    errors is the bound of Theorems 6.4 and 7.4. That of the set's widths needs no truth, and is what Theorems 6.5 and
    7.5 bound. For RS-DisRL-V the regret is within its policy class. A measure with no Lipschitz constant gets no bound.

    Given `problem` and `agents`, it also draws `rsjax.analysis.regret_bound` for each LSR agent and `regret_rate` for
    each MLE agent. A note under the panel says where a bound is vacuous, or why no theorem applies.

    Args:
        results: What `rsjax.run` returned, or a selection of it.
        axes: One for each panel. By default, those of a new figure.
        problem: The problem or problems that `rsjax.run` was given.
        agents: The agent or agents that it was given.
        risks: The measures that it was given. They are needed only if one of them holds a function of your own.

    Returns:
        The axes, as a flat array.
    """
    names = _diagnostic(results, *_SUMS.values(), "truth_in_set").agent
    if (problem is None) != (agents is None):
        raise InputError("the theorems need both problem and agents; give those that rsjax.run was given.")
    known = None if problem is None or agents is None else SweepTheorems(results, problem, agents, risks)
    regret = select(results, "cumulative_regret")
    if "cumulative_class_regret" in results:
        regret = select(results, "cumulative_class_regret").fillna(regret)
    regret, constants = thinned(regret).sel(agent=names), results.lipschitz.broadcast_like(regret[0, :, :, 0, 0])
    sums = {curve: thinned(select(results, name)) for curve, name in _SUMS.items() if name in results}
    grid, episodes = panels(regret.sizes["problem"], regret.sizes["risk"], axes), regret.episode.values
    lines, drawn, trivial, notes = {}, {REGRET}, {}, collections.defaultdict(list)
    for ax, labels, rows, style in curves_by_panel(regret, grid, "regret, and its bounds"):
        lines[labels["agent"]] = band(ax, episodes, rows, **style | CURVES[REGRET])
        constant = float(constants.sel(problem=labels["problem"], risk=labels["risk"]))
        if not np.isfinite(constant):
            ax.set_title(f"{ax.get_title()}\n(no Lipschitz constant)", parse_math=False, fontsize="medium")
            continue
        curves = {curve: constant * values.sel(labels).values.mean(0) for curve, values in sums.items()}
        if known is not None:
            found = known.of(labels, episodes)
            notes[ax].append(f"{labels['agent']}: {theorems.note_on(found, episodes)}.")
            if not isinstance(found, str):
                curve, values = (BOUND, found.regret) if isinstance(found, RegretBound) else (RATE, found.rate)
                curves[curve], trivial[ax] = values[:-1], found.trivial[:-1]
        for curve, values in curves.items():
            if not np.isnan(values).all():
                ax.plot(episodes, values, **style | CURVES[curve])
                drawn.add(curve)
    for ax in grid:
        ax.set_xscale("linear" if known is None else "log")
        ax.set_yscale("symlog", linthresh=1)
        ax.set_ylim(min(0, ax.dataLim.y0), 1.5 * max(ax.dataLim.y1, 1))  # A regret of 0 is only rounding error.
        if ax in trivial:
            theorems.shade_above(ax, episodes, trivial[ax])
        if ax in notes:
            theorems.write_notes(ax, notes[ax])
    if axes is None:
        figure, written = grid[0].figure, grid[0].get_gridspec().nrows * len(lines) * bool(notes)
        figure.set_figheight(figure.get_figheight() + _INCHES_OF_KEY + _INCHES_PER_NOTE * written)
    key = {curve: Line2D([], [], color="0.4", **look) for curve, look in CURVES.items() if curve in drawn}
    shade = {theorems.TRIVIAL: Patch(**theorems.SHADE)} if trivial else {}
    legend(grid, lines | {f"{name} ": handle for name, handle in (key | shade).items()}, outside=axes is None)
    return grid


def set_size(results: xr.Dataset, *, axes: Any = None) -> np.ndarray:
    """The mean size of each agent's confidence set with a 95% band, in one panel for each problem and risk measure.

    `results`, `axes` and the answer are those of `bound`. An infinite class has no size, so its agents are left out.
    """
    sizes = _diagnostic(results, "set_size")
    grid, lines = panels(sizes.sizes["problem"], sizes.sizes["risk"], axes), {}
    for ax, labels, rows, style in curves_by_panel(sizes, grid, "size of the confidence set"):
        lines[labels["agent"]] = band(ax, sizes.episode.values, rows, **style)
        ax.set_yscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xscale("log")
    for ax in grid:
        ax.set_ylim(0, 1.5 * max(ax.dataLim.y1, 1))
    legend(grid, lines, outside=axes is None)
    return grid


def _diagnostic(results: xr.Dataset, *names: str) -> xr.DataArray:
    """The first of these variables that the results hold, for the agents that record any of them."""
    select(results, "cumulative_regret")
    found = [thinned(select(results, name)) for name in names if name in results]
    recorded = np.any([each.isel(seed=0, episode=-1).notnull().any(("problem", "risk")) for each in found], 0)
    if not recorded.any():
        advice = "run rs-disrl-m, rs-disrl-low-rank or rs-disrl-v" + " on a finite class" * (names == ("set_size",))
        raise InputError(f"no agent in these results records {names[0]}; {advice}.")
    return found[0].isel(agent=recorded)
