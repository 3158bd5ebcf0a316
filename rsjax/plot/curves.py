"""Learning curves."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from rsjax.analysis.accuracy import mean_errors, rounding
from rsjax.analysis.objectives import mismatch
from rsjax.analysis.samples import (
    is_bracketed,
    pooled_names,
    pools,
    reference_of,
    rollout_interval,
    sample_unit,
    samples,
    select,
)
from rsjax.plot.look import Look, look_of, renamed
from rsjax.plot.scales import log_x, rounding_noise, scale_y
from rsjax.plot.sheet import Panel, Sheet
from rsjax.plot.style import band, thinned
from rsjax.sweep.names import GAP


def regret(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, axes: Any = None, **look: Any
) -> np.ndarray:
    """Each agent's mean with a 95% bootstrap band, in one panel for each problem and risk measure.

    The legend marks an agent that did not optimise a panel's measure, and says what it optimised. A `regret_error`
    that is not 0 is an outline, and the panel's title gives its size. The title also says if rewards were rounded.

    Args:
        results: What `rsjax.run` returned, or a selection of it.
        variable: What to draw. By default the cumulative regret. With no table it is the gap between the reference
            and the Monte Carlo value of the policy at each episode, or without a reference that value.
        over: What the band is over, as in `rsjax.analysis.summary`.
        axes: One for each panel. By default, those of a new figure.
        **look: The options in `Look`, such as `only`, `log`, `labels` and `width`.

    Returns:
        The axes, as a flat array.
    """
    results, options = look_of(results, look)
    values, unit = thinned(select(results, variable)), sample_unit(results, over)
    sheet, episodes, rollouts = sheet_for(results, values, unit, axes, options), values.episode.values, False
    errors, problems = mean_errors(results, values, unit), pooled_names(values, unit)
    for panel, labels, rows in curves_of(sheet, values, unit):
        interval = rollout_interval(results, values, labels)
        if np.isfinite(rows).any():
            line = band(sheet.axes[panel], episodes, rows, interval, **sheet.style(labels["agent"]))
            sheet.enter(panel, labels["agent"], line, mismatch(results, labels["agent"], labels["risk"]), [len(rows)])
            sheet.outline(panel, line, errors[*panel, labels["agent"]])
            rollouts |= interval is not None
    for panel, ax in sheet.axes.items():
        caveats, log = [bracket_caveat(results, values, unit, panel)], options.log or ""
        caveats.append(rounding(results, problems[panel[0]]))
        place = {"problem": panel[0], "risk": panel[1]}
        if values.name in ("monte_carlo_value", GAP) and (reference := reference_of(results, place)):
            caveats.append("optimum {:.4g}, {}".format(*reference))
            best = [0 if values.name == GAP else reference[0]] * 2
            ax.plot(episodes[[0, -1]], best, color="grey", linewidth=1, linestyle=":", zorder=1)
        if "x" in log:
            log_x(ax)
        lost = scale_y(ax, "y" in log, rounding_noise(results, values.name, episodes))
        sheet.note_unseen(panel, lost)
        sheet.label(panel, renamed(options, "episode"), sheet.quantity(values.name), *caveats)
    return sheet.finish(sheet.caption("band", unit) + ", and the 95% band over its rollouts" * rollouts)


def sheet_for(results: xr.Dataset, values: xr.DataArray, unit: str, axes: Any, look: Look) -> Sheet:
    """A panel for each problem, or pool of problems, and each risk measure."""
    panels = itertools.product(pools(values, unit), map(str, values.risk.values))
    return Sheet(results, panels, map(str, values.agent.values), axes, look)


def curves_of(sheet: Sheet, values: xr.DataArray, unit: str) -> Iterator[tuple[Panel, dict[str, str], np.ndarray]]:
    """The panel, the labels and the [samples, episodes] values of each cell that was played and has a panel."""
    for labels, rows in samples(values, unit):
        if (panel := (labels["problem"], labels["risk"])) in sheet.axes and len(rows):
            yield panel, labels, rows


def bracket_caveat(results: xr.Dataset, values: xr.DataArray, unit: str, panel: Panel) -> str:
    """A warning for a panel's title if the optimum of one of its problems is not known exactly."""
    members = pools(values, unit).get(panel[0], slice(None))
    place = {"problem": values.problem.values[members], "risk": panel[1]}
    loose = is_bracketed(results).sel({name: at for name, at in place.items() if name in results.dims})
    return "optimum only bracketed" if loose.any() else ""
