"""Final regret against a swept coordinate, with its fitted exponent."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from rsjax import analysis
from rsjax.analysis.accuracy import at_most, rounding
from rsjax.analysis.coordinates import Series, series
from rsjax.analysis.samples import sample_unit, select
from rsjax.analysis.statistics import EXPONENT_ERROR
from rsjax.plot.curves import bracket_caveat
from rsjax.plot.look import look_of, renamed
from rsjax.plot.scales import named_x, rounding_noise, scale_y, swept_x
from rsjax.plot.sheet import Sheet
from rsjax.plot.style import bars


def scaling(
    results: xr.Dataset,
    coordinate: str,
    *,
    variable: str | None = None,
    over: str | None = None,
    axes: Any = None,
    **look: Any,
) -> np.ndarray:
    """Each agent's final regret against a swept coordinate, on logarithmic axes, with 95% bootstrap intervals.

    A pale line is the power law that `rsjax.analysis.scaling` fits. Its exponent and interval stand under the panel.
    A coordinate that holds text has its values side by side, and no exponent.

    Args:
        results: What `rsjax.run` or `rsjax.tune` returned, or a selection of it.
        coordinate: A coordinate along `problem` or `agent`, such as "horizon". There is a panel for each risk measure
            and each value of the problem's other parameters.
        variable: What to draw, as in `regret`.
        over: What the intervals are over, as in `rsjax.analysis.summary`.
        axes: One for each panel. By default, those of a new figure.
        **look: The options in `Look`.

    Returns:
        The axes, as a flat array.
    """
    results, options = look_of(results, look)
    results, names = _numbered(results, coordinate)
    values, unit, log = select(results, variable), sample_unit(results, over), options.log or "xy"
    found = {tuple(each.labels.values()): each for each in series(results, coordinate, variable=variable, over=over)}
    sheet = Sheet(results, (key[:2] for key in found), dict.fromkeys(key[2] for key in found), axes, options)
    fits = analysis.scaling(results, coordinate, variable=variable, over=over).set_index(["problem", "risk", "agent"])
    noise = rounding_noise(results, values.name, values.episode.values[-1])
    for panel, ax in sheet.axes.items():
        drawn = {key: each for key, each in found.items() if key[:2] == panel}
        for key, each in drawn.items():
            line = bars(ax, each.x, each.samples, **sheet.style(key[2]))
            sheet.enter(panel, key[2], line, each.note, map(len, each.samples))
            sheet.enter_errors(panel, each.errors)
        if names:
            named_x(ax, [renamed(options, name) for name in names], options.math)
        else:
            swept_x(ax, [x for each in drawn.values() for x in each.x], "x" in log)
        lost = scale_y(ax, "y" in log, noise)
        if names:
            sheet.note_unseen(panel, lost)
        else:
            sheet.note(panel, None, "exponent (95% interval)")
            for key, each in drawn.items():
                sheet.note(panel, key[2], _fit(ax, each, fits.loc[key], noise, sheet.style(key[2])["color"]))
        x, y = renamed(options, coordinate), sheet.quantity(values.name, final=True)
        rounded = rounding(results, (name for each in drawn.values() for name in each.problems))
        sheet.label(panel, x, y, bracket_caveat(results, values, unit, panel), rounded)
    return sheet.finish(f"{sheet.caption('interval', unit)}, after {values.episode.values[-1]:,} episodes")


def _numbered(results: xr.Dataset, coordinate: str) -> tuple[xr.Dataset, list[str]]:
    """The results with 1, 2 and so on in place of a coordinate's texts, and those texts. Numbers stay as they are."""
    given = results.coords.get(coordinate) if isinstance(coordinate, str) else None
    if given is None or given.dims not in (("problem",), ("agent",)) or given.dtype.kind not in "OUT":
        return results, []
    if coordinate in ("agent", "problem", "label", "variant"):  # These are names, not settings.
        return results, []
    codes, names = pd.factorize(np.where(given.values == "", None, given.values))
    return results.assign_coords({coordinate: (given.dims, np.where(codes < 0, np.nan, codes + 1))}), list(names)


def _fit(ax: Any, points: Series, fit: pd.Series, noise: float, colour: Any) -> str:
    """Draw one fitted power law, and give its exponent in words, or the reason why there is none."""
    x, means = points.x[points.x > 0], np.array(list(map(np.mean, points.samples)))[points.x > 0]
    if len(x) < 2:
        return "none, with fewer than two points"
    if not (means > noise).all():
        first = np.argmin(means > noise)
        value = "NaN" if np.isnan(means[first]) else "0" if abs(means[first]) <= noise else "negative"
        return f"none, as it is {value} at {x[first]:g}"
    along = np.geomspace(x[0], x[-1], 30)
    law = np.exp(np.log(means).mean() + fit["exponent"] * (np.log(along) - np.log(x).mean()))
    ax.plot(along, law, color=colour, alpha=0.25, linewidth=3, solid_capstyle="butt", zorder=1, scaley=False)
    interval = f" ({fit['low']:.2f} to {fit['high']:.2f})" if np.isfinite([fit["low"], fit["high"]]).all() else ""
    error = fit.get(EXPONENT_ERROR, 0)
    bound = f", error ≤ {at_most(error)}" if error > 0 else ", error unknown" * bool(np.isnan(error))
    return f"{fit['exponent']:.2f}{interval}{bound}".replace("-", "−")
