"""Pictures of the confidence-set agents' diagnostics."""

from typing import Any

import numpy as np
import xarray as xr

from rsjax.analysis.samples import select
from rsjax.core import InputError
from rsjax.plot.style import band, curves_by_panel, legend, panels, thinned


def bound(results: xr.Dataset, *, axes: Any = None) -> np.ndarray:
    """Regret under the bound of Theorems 6.4 and 7.4: the Lipschitz constant times the cumulative CDF error.

    Each problem and risk measure has a panel, in which an agent's bound is the thin line in its colour and marker. For
    RS-DisRL-V the regret is within its policy class. A measure with no Lipschitz constant gets no bound.

    Args:
        results: What `rsjax.run` returned, or a selection of it.
        axes: One for each panel. By default, those of a new figure.

    Returns:
        The axes, as a flat array.
    """
    errors, regret = _diagnostic(results, "cumulative_cdf_error"), select(results, "cumulative_regret")
    if "cumulative_class_regret" in results:
        regret = select(results, "cumulative_class_regret").fillna(regret)
    regret, constants = thinned(regret).sel(agent=errors.agent), results.lipschitz.broadcast_like(errors[0, :, :, 0, 0])
    grid, lines, episodes = panels(errors.sizes["problem"], errors.sizes["risk"], axes), {}, errors.episode.values
    for ax, labels, rows, style in curves_by_panel(errors, grid, "regret, and its bound (thin)"):
        lines[labels["agent"]] = band(ax, episodes, regret.sel(labels).values, linewidth=2, **style)
        constant = float(constants.sel(problem=labels["problem"], risk=labels["risk"]))
        if np.isfinite(constant):
            ax.plot(episodes, constant * rows.mean(0), linewidth=0.7, markerfacecolor="white", **style)
        else:
            ax.set_title(f"{ax.get_title()}\n(no Lipschitz constant)", parse_math=False, fontsize="medium")
        ax.set_yscale("symlog", linthresh=1)
    for ax in grid:
        ax.set_ylim(bottom=min(0, ax.dataLim.y0))
    legend(grid, lines, outside=axes is None)
    return grid


def set_size(results: xr.Dataset, *, axes: Any = None) -> np.ndarray:
    """The mean size of each agent's confidence set with a 95% band, in one panel for each problem and risk measure.

    The arguments and the answer are those of `bound`.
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


def _diagnostic(results: xr.Dataset, name: str) -> xr.DataArray:
    """A variable, for the agents that record it."""
    select(results, "cumulative_regret")
    if name in results:
        values = thinned(select(results, name))
        recorded = values.isel(seed=0, episode=-1).notnull().any(("problem", "risk")).values
        if recorded.any():
            return values.isel(agent=recorded)
    raise InputError(f"no agent in these results records {name}; run rs-disrl-m, rs-disrl-low-rank or rs-disrl-v.")
