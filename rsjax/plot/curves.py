"""Learning curves."""

from typing import Any

import numpy as np
import xarray as xr

from rsjax.analysis.samples import POOLED, is_bracketed, reference_of, rollout_interval, sample_unit, select
from rsjax.plot.style import band, curves_by_panel, legend, panels, thinned
from rsjax.sweep.names import GAP


def regret(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, axes: Any = None
) -> np.ndarray:
    """Each agent's mean with a 95% bootstrap band, in one panel for each problem and risk measure.

    Args:
        results: What `rsjax.run` returned, or a selection of it.
        variable: What to draw. By default the cumulative regret. With no table it is the gap between the reference
            and the Monte Carlo value of the policy at each episode, or without a reference that value.
        over: What the band is over, as in `rsjax.analysis.summary`.
        axes: One for each panel. By default, those of a new figure.

    Returns:
        The axes, as a flat array.
    """
    values, unit = thinned(select(results, variable)), sample_unit(results, over)
    grid = panels(1 if unit == "problem" else values.sizes["problem"], values.sizes["risk"], axes)
    quantity = str(values.name).replace("_", " ").replace("monte carlo", "Monte Carlo")
    quantity = "gap of that episode's policy\n(optimum − Monte Carlo value)" if values.name == GAP else quantity
    count, lines, interval = values.sizes[unit], {}, None
    for ax, labels, rows, style in curves_by_panel(values, grid, quantity, unit):
        interval = rollout_interval(results, values, labels)
        if np.isfinite(rows).any():
            lines[labels["agent"]] = band(ax, values.episode.values, rows, interval, **style)
        ax.title.set_text(ax.get_title() + _caveat(results, labels))
        if values.name in ("monte_carlo_value", GAP) and (reference := reference_of(results, labels)):
            ax.title.set_text(ax.get_title() + "\n(optimum {:.4g}, {})".format(*reference))
            if labels["agent"] == values.agent.values[0]:
                best = [0 if values.name == GAP else reference[0]] * 2
                ax.plot(values.episode.values[[0, -1]], best, color="grey", linewidth=1, linestyle=":", zorder=1)
    if lines:
        title = f"mean and 95% band over {count:,} {unit}s" if count > 1 else f"one {unit}"
        title += "" if interval is None else ", and the 95% band over its rollouts"
        legend(grid, lines, outside=axes is None, title=title)
    return grid


def _caveat(results: xr.Dataset, labels: dict[str, str]) -> str:
    place = {name: labels[name] for name in ("problem", "risk") if name in results.dims and labels[name] != POOLED}
    return "\n(optimum only bracketed)" if is_bracketed(results).sel(place).any() else ""
