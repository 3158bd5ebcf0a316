"""Learning curves."""

from typing import Any

import numpy as np
import xarray as xr

from rsjax.analysis.samples import POOLED, is_bracketed, sample_unit, samples, select
from rsjax.plot.style import band, legend, line_styles, panels, thinned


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
    problems = [POOLED] if unit == "problem" else list(values.problem.values)
    risks, count = values.sizes["risk"], values.sizes[unit]
    grid = panels(len(problems) * risks, axes, per_row=risks if len(problems) > 1 and 1 < risks <= 6 else 4)
    styles = dict(zip(values.agent.values, line_styles(), strict=False))
    lines = {}
    for index, (labels, rows) in enumerate(samples(values, unit)):
        ax, agent = grid[index // len(styles)], labels["agent"]
        if np.isfinite(rows).any():
            lines[agent] = band(ax, values.episode.values, rows, **styles[agent])
        title = labels["risk"] if len(problems) == 1 else f"{labels['problem']}, {labels['risk']}"
        ax.set_title(title + _caveat(results, labels), parse_math=False, fontsize="medium")
        ax.set_xlabel("episode")
        if (spec := ax.get_subplotspec()) is None or spec.is_first_col():
            ax.set_ylabel(str(values.name).replace("_", " ").replace("monte carlo", "Monte Carlo"), parse_math=False)
    if lines:
        title = f"mean and 95% band over {count:,} {unit}s" if count > 1 else f"one {unit}"
        legend(grid, lines, outside=axes is None, title=title)
    return grid


def _caveat(results: xr.Dataset, labels: dict[str, str]) -> str:
    place = {name: labels[name] for name in ("problem", "risk") if name in results.dims and labels[name] != POOLED}
    return "\n(optimum only bracketed)" if is_bracketed(results).sel(place).any() else ""
