"""Pictures against the episode: learning curves, and the confidence-set agents' bounds and sets."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rsjax.analysis.results import REGRET, VALUE, reference_of, select, values_at
from rsjax.analysis.samples import Runs
from rsjax.analysis.theorems import NotCoveredError, RegretBound, RegretRate, SweepTheorems
from rsjax.core import InputError
from rsjax.plot.layout import AnyAxes, logarithmic
from rsjax.plot.look import Keywords, look_of
from rsjax.plot.sheet import Sheet
from rsjax.sweep.arguments import LONG_RUN, Agents, Problems, Risks
from rsjax.sweep.results_file import GAP

# In `bound` an agent has a colour and a marker, and each of these curves has its dashes.
_CURVES: dict[str, Keywords] = {
    "regret": {"linestyle": "-", "linewidth": 2},
    "L × CDF errors": {"linestyle": "-", "linewidth": 0.7, "markerfacecolor": "white"},
    "L × set widths": {"linestyle": ":", "linewidth": 1.2, "markerfacecolor": "white"},
    "theorem's bound": {"linestyle": "--", "linewidth": 1.2},
    "rate, not a bound": {"linestyle": "-.", "linewidth": 0.7, "markerfacecolor": "white"},
}
_SUMS = {"L × CDF errors": "cumulative_cdf_error", "L × set widths": "cumulative_width"}
_SHADE: Keywords = {"color": "0.88", "linewidth": 0, "zorder": 0}


def regret(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, axes: AnyAxes = None, **look: object
) -> np.ndarray:
    """Each agent's mean with a 95% bootstrap band, in one panel for each problem and risk measure.

    The legend marks an agent that did not optimise a panel's measure, and says what it optimised. A `regret_error`
    that is not 0 is an outline, and the panel's title gives its size. The title also says if rewards were rounded.
    Beyond a million episodes the axes are logarithmic by default.

    Args:
        results: What `rsjax.run` or `rsjax.tune` returned, or a selection of it.
        variable: What to draw. By default the cumulative regret. With no table it is the gap between the reference
            and the Monte Carlo value of the policy at each episode, or without a reference that value.
        over: What the intervals are over, as in `rsjax.analysis.summary`.
        axes: One for each panel. By default, those of a new figure.
        **look: The options in `Look`, such as `only`, `log`, `labels` and `width`.

    Returns:
        The axes, as a flat array.
    """
    results, options = look_of(results, look)
    runs, rollouts = _thinned(results, variable, over), False
    log = options.log or ("" if runs.episodes[-1] <= LONG_RUN else "xy" if runs.name.endswith("regret") else "x")
    sheet = Sheet(runs, axes, options)
    for panel, cell in sheet.cells():
        if np.isfinite(cell.samples).any():
            sheet.curve(panel, cell)
            rollouts |= runs.has_rollout_interval(cell)
    for panel in sheet.panels.values():
        labels = {"problem": panel.problem, "risk": panel.risk}
        if reference := runs.name in (VALUE, GAP) and reference_of(results, labels):
            best = [0 if runs.name == GAP else reference[0]] * 2
            panel.ax.plot(runs.episodes[[0, -1]], best, color="grey", linewidth=1, linestyle=":", zorder=1)
        if "x" in log:
            logarithmic(panel.ax, "x")
        sheet.scale_y(panel, "y" in log)
        optimum = "optimum {:.4g}, {}".format(*reference) if reference else ""
        sheet.label(panel, caveat=optimum)
    return sheet.finish(remark=", and the 95% band over its rollouts" if rollouts else "")


def bound(
    results: xr.Dataset,
    *,
    axes: AnyAxes = None,
    problem: Problems | None = None,
    agents: Agents | None = None,
    risks: Risks | None = None,
    **look: object,
) -> np.ndarray:
    """The regret of the confidence-set agents under their bounds, in one panel for each problem and risk measure.

    Where the results have them, it draws the Lipschitz constant L times two of the runs' own sums. That of the CDF
    errors is the bound of Theorems 6.4 and 7.4. That of the set's widths needs no truth, and is what Theorems 6.5 and
    7.5 bound. For RS-DisRL-V the regret is within its policy class. A measure with no Lipschitz constant gets no bound.

    Given `problem` and `agents`, it also draws `rsjax.analysis.regret_bound` for each LSR agent and `regret_rate` for
    each MLE agent. A note under the panel says where a bound is vacuous, or why no theorem applies.

    `problem`, `agents` and `risks` are what `rsjax.run` was given. The measures are needed only if one of them holds a
    function of your own. The other arguments and the answer are those of `regret`. An agent keeps its colour and
    marker, but here dashes tell the curves apart.
    """
    results, options = look_of(results, look)
    runs = _of_recorders(results, REGRET, *_SUMS.values(), "truth_in_set")
    if (problem is None) != (agents is None):
        raise InputError("the theorems need both problem and agents; give those that rsjax.run was given.")
    theorems = None if problem is None or agents is None else SweepTheorems(results, problem, agents, risks)
    if "cumulative_class_regret" in results:  # The regret error is not that of the regret within a class.
        within, data = _thinned(results, "cumulative_class_regret").data.value.sel(agent=runs.data.agent), runs.data
        error = data.get("error", 0 * data.value).where(within.isnull().all(("seed", "episode")), 0)
        runs = runs.with_data(data.assign(value=within.fillna(data.value), error=error))
    sums = {
        curve: {cell[:3]: cell.samples.mean(0) for cell in _thinned(results, name).cells(None)}
        for curve, name in _SUMS.items()
        if name in results
    }
    sheet, episodes, drawn, trivial = Sheet(runs, axes, options), runs.episodes, {"regret"}, {}
    constants = {key: values_at(results.lipschitz, problem=key[0], risk=key[1])[0] for key in sheet.panels}
    for panel, cell in sheet.cells():
        sheet.curve(panel, cell, _CURVES["regret"])
        if not np.isfinite(constants[cell[:2]]):
            continue
        curves = {curve: constants[cell[:2]] * means.get(cell[:3], np.nan) for curve, means in sums.items()}
        if theorems is not None:
            try:
                found = theorems.of(*cell[:3], episodes)
                curve, values, words = _theorem_curve(found, episodes)
                curves[curve], trivial[cell[:2]] = values[:-1], found.trivial[:-1]
            except NotCoveredError as refusal:
                words = f"no theorem applies: {refusal.reason}"
            sheet.note(panel, cell.agent, f"{words}.")
        for curve in (curve for curve, values in curves.items() if not np.isnan(values).all()):
            panel.ax.plot(episodes, curves[curve], **sheet.style(cell.agent) | _CURVES[curve])
            drawn.add(curve)
    dashes = {curve: Line2D([], [], color="0.4", **style) for curve, style in _CURVES.items() if curve in drawn}
    sheet.more = dashes | sheet.more
    for key, panel in sheet.panels.items():
        top = _scale_from_zero(
            panel.ax, options.log or ("y" if theorems is None and episodes[-1] <= LONG_RUN else "xy"), 1
        )
        if key in trivial:
            panel.ax.fill_between(episodes, trivial[key], np.maximum(trivial[key], top), **_SHADE)
            sheet.more["above K × range"] = Patch(**_SHADE)
        caveat = "" if np.isfinite(constants[key]) else "no Lipschitz constant"
        sheet.label(panel, y="regret, and its bounds", caveat=caveat)
    return sheet.finish()


def _theorem_curve(found: RegretBound | RegretRate, episodes: np.ndarray) -> tuple[str, np.ndarray, str]:
    """The name of a theorem's curve, its values, and what a reader must know of it at the episodes that are shown."""
    if isinstance(found, RegretRate):
        return "rate, not a bound", found.rate, f"Theorem {found.theorem} gives a rate, not a bound"
    vacuous = episodes[found.vacuous[:-1]]
    if 0 < len(vacuous) < len(episodes):
        words = f"vacuous up to episode {vacuous.max():,}"
    else:
        words = f"{'vacuous' if len(vacuous) else 'under K × range'} at every episode shown"
    words += ", and at this radius it assumes that the set keeps the truth" * (found.probability is None)
    return "theorem's bound", found.regret, f"Theorem {found.theorem} is {words}"


def set_size(results: xr.Dataset, *, axes: AnyAxes = None, **look: object) -> np.ndarray:
    """The mean size of each agent's confidence set with a 95% band, in one panel for each problem and risk measure.

    The arguments and the answer are those of `regret`. An infinite class has no size, so its agents are left out.
    """
    results, options = look_of(results, look)
    sheet = Sheet(_of_recorders(results, "set_size", "set_size"), axes, options)
    for panel, cell in sheet.cells():
        sheet.curve(panel, cell)
    for panel in sheet.panels.values():
        _scale_from_zero(panel.ax, options.log or "xy", 0.3)
        sheet.label(panel, y=sheet.renamed("set_size", "size of the confidence set"))
    return sheet.finish()


def _thinned(results: xr.Dataset, variable: str | None, over: str | None = "seed") -> Runs:
    """The runs at 200 episodes at most. Half are spaced for a linear axis, and half for a logarithmic one."""
    count = len((runs := Runs.of(results, variable, over)).episodes)
    spaced = np.unique(np.r_[np.linspace(1, count, 100), np.geomspace(1, count, 100)].round().astype(int)) - 1
    return runs if count <= 200 else runs.with_data(runs.data.isel(episode=spaced))


def _of_recorders(results: xr.Dataset, variable: str, *diagnostics: str) -> Runs:
    """The thinned runs of the agents that record any of these diagnostics."""
    finals = [select(results, name).isel(episode=-1) for name in diagnostics if name in results]
    if not (recorded := np.any([last.notnull().any(("problem", "risk", "seed")) for last in finals], 0)).any():
        advice = "run rs-disrl-m, rs-disrl-low-rank or rs-disrl-v" + " on a finite class" * (variable == "set_size")
        raise InputError(f"no agent in these results records {diagnostics[0]}; {advice}.")
    return (runs := _thinned(results, variable)).with_data(runs.data.isel(agent=recorded))


def _scale_from_zero(ax: Axes, log: str, linear_part: float) -> float:
    """Let the vertical axis reach from 0 to at least 1, so that noise never fills it, and return its top."""
    if "x" in log:
        logarithmic(ax, "x")
    if "y" in log:
        ax.set_yscale("symlog", linthresh=1, linscale=linear_part)
    return ax.set_ylim(min(0, ax.dataLim.y0), (1.5 if "y" in log else 1.05) * max(ax.dataLim.y1, 1))[1]
