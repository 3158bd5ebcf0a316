"""Learning curves."""

from typing import Any

import numpy as np
import xarray as xr

from rsjax.analysis.samples import POOLED, is_bracketed, sample_unit, select
from rsjax.plot.style import band, curves_by_panel, legend, panels, thinned


def regret(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, axes: Any = None
) -> np.ndarray:
    """Each agent's mean with a 95% bootstrap band, in one panel for each problem and risk measure.

    Args:
        results: What `rsjax.run` returned, or a selection of it.
        variable: What to draw. By default the cumulative regret, or the Monte Carlo score where there is no table.
        over: What the band is over, as in `rsjax.analysis.summary`.
        axes: One for each panel. By default, those of a new figure.

    Returns:
        The axes, as a flat array.
    """
    values, unit = thinned(select(results, variable)), sample_unit(results, over)
    grid = panels(1 if unit == "problem" else values.sizes["problem"], values.sizes["risk"], axes)
    quantity = str(values.name).replace("_", " ").replace("monte carlo", "Monte Carlo")
    count, lines = values.sizes[unit], {}
    for ax, labels, rows, style in curves_by_panel(values, grid, quantity, unit):
        if np.isfinite(rows).any():
            lines[labels["agent"]] = band(ax, values.episode.values, rows, **style)
        ax.title.set_text(ax.get_title() + _caveat(results, labels))
    if lines:
        title = f"mean and 95% band over {count:,} {unit}s" if count > 1 else f"one {unit}"
        legend(grid, lines, outside=axes is None, title=title)
    return grid


def _caveat(results: xr.Dataset, labels: dict[str, str]) -> str:
    place = {name: labels[name] for name in ("problem", "risk") if name in results.dims and labels[name] != POOLED}
    return "\n(optimum only bracketed)" if is_bracketed(results).sel(place).any() else ""
