"""Pictures of the confidence-set agents' diagnostics."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rsjax.analysis import RegretBound
from rsjax.analysis.accuracy import mean_errors, rounding
from rsjax.analysis.objectives import mismatch
from rsjax.analysis.samples import samples, select
from rsjax.analysis.sweep_theorems import SweepTheorems
from rsjax.core import InputError
from rsjax.plot import theorems
from rsjax.plot.curves import curves_of, sheet_for
from rsjax.plot.look import look_of, renamed
from rsjax.plot.scales import log_x
from rsjax.plot.style import band, thinned
from rsjax.plot.theorems import BOUND, CURVES, ERRORS, RATE, REGRET, WIDTHS
from rsjax.sweep.request.arguments import Agents, Problems, Risks

_SUMS = {ERRORS: "cumulative_cdf_error", WIDTHS: "cumulative_width"}


def bound(
    results: xr.Dataset,
    *,
    axes: Any = None,
    problem: Problems | None = None,
    agents: Agents | None = None,
    risks: Risks | None = None,
    **look: Any,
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
        **look: The options in `Look`. An agent keeps its colour and marker, but here dashes tell the curves apart.

    Returns:
        The axes, as a flat array.
    """
    results, options = look_of(results, look)
    names = _diagnostic(results, *_SUMS.values(), "truth_in_set").agent
    if (problem is None) != (agents is None):
        raise InputError("the theorems need both problem and agents; give those that rsjax.run was given.")
    known = None if problem is None or agents is None else SweepTheorems(results, problem, agents, risks)
    regret = select(results, "cumulative_regret")
    errors = mean_errors(results, thinned(regret).sel(agent=names), "seed")
    if "cumulative_class_regret" in results:
        within = select(results, "cumulative_class_regret")
        regret = within.fillna(regret)
        for labels, rows in samples(within.isel(episode=[0]), "seed", warn=False):
            if not np.isnan(rows).all():  # The error is not that of the regret within a class.
                errors.pop(tuple(labels.values()), None)
    regret, constants = thinned(regret).sel(agent=names), results.lipschitz.broadcast_like(regret[0, :, :, 0, 0])
    sums = {curve: thinned(select(results, name)) for curve, name in _SUMS.items() if name in results}
    sheet, episodes = sheet_for(results, regret, "seed", axes, options), regret.episode.values
    drawn, trivial, unbounded = {REGRET}, {}, set()
    for panel, labels, rows in curves_of(sheet, regret, "seed"):
        ax, agent, style = sheet.axes[panel], labels["agent"], sheet.style(labels["agent"])
        line = band(ax, episodes, rows, **style | CURVES[REGRET])
        sheet.enter(panel, agent, line, mismatch(results, agent, labels["risk"]), [len(rows)])
        sheet.outline(panel, line, errors[*panel, agent])
        constant = float(constants.sel(problem=labels["problem"], risk=labels["risk"]))
        if not np.isfinite(constant):
            unbounded.add(panel)
            continue
        curves = {curve: constant * _mean(values, labels) for curve, values in sums.items()}
        if known is not None:
            found = known.of(labels, episodes)
            sheet.note(panel, agent, f"{theorems.note_on(found, episodes)}.")
            if not isinstance(found, str):
                curve, values = (BOUND, found.regret) if isinstance(found, RegretBound) else (RATE, found.rate)
                curves[curve], trivial[panel] = values[:-1], found.trivial[:-1]
        for curve, values in curves.items():
            if not np.isnan(values).all():
                ax.plot(episodes, values, **style | CURVES[curve])
                drawn.add(curve)
    for panel, ax in sheet.axes.items():
        _scale(ax, options.log or ("y" if known is None else "xy"), 1)
        if panel in trivial:
            theorems.shade_above(ax, episodes, trivial[panel])
        caveat = "no Lipschitz constant" * (panel in unbounded)
        sheet.label(panel, renamed(options, "episode"), "regret, and its bounds", caveat, rounding(results, panel[:1]))
    key = {curve: Line2D([], [], color="0.4", **line) for curve, line in CURVES.items() if curve in drawn}
    shade = {theorems.TRIVIAL: Patch(**theorems.SHADE)} if trivial else {}
    return sheet.finish(sheet.caption("band", "seed"), key | shade)


def set_size(results: xr.Dataset, *, axes: Any = None, **look: Any) -> np.ndarray:
    """The mean size of each agent's confidence set with a 95% band, in one panel for each problem and risk measure.

    The arguments and the answer are those of `bound`. An infinite class has no size, so its agents are left out.
    """
    results, options = look_of(results, look)
    sizes = _diagnostic(results, "set_size")
    sheet = sheet_for(results, sizes, "seed", axes, options)
    for panel, labels, rows in curves_of(sheet, sizes, "seed"):
        line = band(sheet.axes[panel], sizes.episode.values, rows, **sheet.style(labels["agent"]))
        sheet.enter(panel, labels["agent"], line, mismatch(results, labels["agent"], labels["risk"]), [len(rows)])
    for panel, ax in sheet.axes.items():
        _scale(ax, options.log or "xy", 0.3)
        x, y = renamed(options, "episode"), renamed(options, "set_size", "size of the confidence set")
        sheet.label(panel, x, y, rounding(results, panel[:1]))
    return sheet.finish(sheet.caption("band", "seed"))


def _scale(ax: Axes, log: str, linear_part: float) -> None:
    """The vertical axis reaches from 0 to at least 1, so rounding error never fills it. Below 1 it is linear."""
    if "x" in log:
        log_x(ax)
    if "y" in log:
        ax.set_yscale("symlog", linthresh=1, linscale=linear_part)
    ax.set_ylim(min(0, ax.dataLim.y0), (1.5 if "y" in log else 1.05) * max(ax.dataLim.y1, 1))


def _mean(values: xr.DataArray, labels: dict[str, str]) -> np.ndarray:
    """One cell's mean over the seeds that were played."""
    ((_, rows),) = samples(values.sel({name: [label] for name, label in labels.items()}), "seed", warn=False)
    return rows.mean(0)


def _diagnostic(results: xr.Dataset, *names: str) -> xr.DataArray:
    """The first of these variables that the results hold, for the agents that record any of them."""
    found = [thinned(select(results, name)) for name in names if name in results]
    recorded = np.any([each.isel(episode=-1).notnull().any(("problem", "risk", "seed")) for each in found], 0)
    if not recorded.any():
        advice = "run rs-disrl-m, rs-disrl-low-rank or rs-disrl-v" + " on a finite class" * (names == ("set_size",))
        raise InputError(f"no agent in these results records {names[0]}; {advice}.")
    return found[0].isel(agent=recorded)
