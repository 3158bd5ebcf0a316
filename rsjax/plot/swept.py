"""Pictures of the final regret against something swept: the agents' settings, or a coordinate with its exponent."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from rsjax.analysis.results import VALUE, at_most, numeric_coordinates, texts, values_at
from rsjax.analysis.samples import Runs, Series, series
from rsjax.analysis.statistics import EXPONENT_ERROR, fit_series, within_error
from rsjax.core import InputError
from rsjax.plot.curves import regret
from rsjax.plot.layout import AnyAxes, named_x, swept_x
from rsjax.plot.look import Keywords, look_of
from rsjax.plot.sheet import Sheet
from rsjax.sweep import tuning_runs
from rsjax.sweep.arguments import bare, with_settings
from rsjax.sweep.results_file import CHOSEN, TUNING

_RING: Keywords = {"marker": "o", "markerfacecolor": "none", "linestyle": "", "zorder": 3}


def scaling(
    results: xr.Dataset,
    coordinate: str,
    *,
    variable: str | None = None,
    over: str | None = None,
    axes: AnyAxes = None,
    **look: object,
) -> np.ndarray:
    """Each agent's final regret against a swept coordinate, on logarithmic axes, with 95% bootstrap intervals.

    A pale line is the power law that `rsjax.analysis.scaling` fits. Its exponent and interval stand under the panel.
    A coordinate that holds text has its values side by side, and no exponent.

    `coordinate` lies along `problem` or `agent`, as "horizon" does. There is a panel for each risk measure and each
    value of the problem's other parameters. The other arguments and the answer are those of `regret`.
    """
    results, options = look_of(results, look)
    results, names = _numbered(results, coordinate)
    runs, log = Runs.of(results, variable, over).final(), options.log or "xy"
    fits = fit_series(results, found := series(runs, coordinate)).to_dict("records")
    sheet = Sheet(runs, axes, options, (each[:2] for each in found), (each.agent for each in found))
    for key, panel in sheet.panels.items():
        drawn = [
            (each, fit, sheet.points(panel, each)) for each, fit in zip(found, fits, strict=True) if each[:2] == key
        ]
        sheet.scale_y(panel, "y" in log, noted=bool(names))
        if names:
            named_x(panel.ax, list(map(sheet.renamed, names)), options.math)
        else:
            swept_x(panel.ax, [x for each, _, _ in drawn for x in each.x], "x" in log)
            panel.notes.append("exponent (95% interval)")
            for each, fit, line in drawn:
                sheet.note(panel, each.agent, _draw_fit(panel.ax, each, fit, sheet.noise().item(), line))
        sheet.label(panel, coordinate)
    return sheet.finish()


def _numbered(results: xr.Dataset, coordinate: str) -> tuple[xr.Dataset, list[str]]:
    """The results with 1, 2 and so on in place of a coordinate's texts, and those texts. Numbers stay as they are."""
    is_name = coordinate in ("agent", "problem", "label", "variant")
    given = results.coords.get(coordinate) if isinstance(coordinate, str) and not is_name else None
    if given is None or given.dims not in (("problem",), ("agent",)) or given.dtype.kind not in "OUT":
        return results, []
    codes, names = pd.factorize(np.where(given.values == "", None, given.values))
    return results.assign_coords({coordinate: (given.dims, np.where(codes < 0, np.nan, codes + 1))}), list(names)


def _draw_fit(ax: Axes, points: Series, fit: Mapping[str, float], noise: float, line: Line2D) -> str:
    """Draw one fitted power law, and give its exponent in words, or the reason why there is none."""
    x, means = np.array([points.x, [cell.samples.mean() for cell in points.cells]])[:, np.greater(points.x, 0)]
    if len(x) < 2:
        return "none, with fewer than two points"
    if not (means > noise).all():
        first = np.argmin(means > noise)
        value = "NaN" if np.isnan(means[first]) else "0" if abs(means[first]) <= noise else "negative"
        return f"none, as it is {value} at {x[first]:g}"
    along = np.geomspace(x[0], x[-1], 30)
    fitted = np.exp(np.log(means).mean() + fit["exponent"] * (np.log(along) - np.log(x).mean()))
    ax.plot(along, fitted, color=line.get_color(), alpha=0.25, lw=3, solid_capstyle="butt", zorder=1, scaley=False)
    interval = f" ({fit['low']:.2f} to {fit['high']:.2f})" if np.isfinite([fit["low"], fit["high"]]).all() else ""
    error = fit.get(EXPONENT_ERROR, 0)
    bound = f", error ≤ {at_most(error)}" if error > 0 else ", error unknown" * bool(np.isnan(error))
    return f"{fit['exponent']:.2f}{interval}{bound}".replace("-", "−")


def sensitivity(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, axes: AnyAxes = None, **look: object
) -> np.ndarray:
    """Each agent's final regret against each setting that it sweeps, with 95% bootstrap intervals.

    For tuned results it draws the tuning runs, and rings the chosen value. For a sweep over a `Grid` it draws the
    sweep, and rings the value with the best mean. There is a panel for each problem, setting and risk measure. An
    agent's other swept settings are held at their ringed values. An axis is logarithmic if its values span a factor
    of 8, and the vertical axes all are if one is.

    A panel's title gives its largest `regret_error`. Values whose means are within their errors of the best mean are
    ringed too, unless the results are tuned. The arguments and the answer are those of `regret`.
    """
    results, options = look_of(results, look)
    trials, tuned = _trials_of(results), _has_tuned_agent(results)
    if not (grids := _grids_of(trials)):
        raise InputError(
            "no agent here has several values of a setting. Sweep one, as in bonus = {sweep = [0.1, 1]} or "
            "rsjax.Grid(agent, bonus=[0.1, 1])."
        )
    trials = trials.sel(agent=[name for grid in grids.values() for name in grid.index])
    runs, scores = (Runs.of(trials, name, over).final() for name in (variable, None))
    cells, sign = {cell[:3]: cell for cell in runs.cells()}, -1 if scores.name == VALUE else 1
    # The ring goes by the score, whichever variable is drawn.
    losses = {cell[:3]: (sign * cell.samples.mean(), cell.errors.mean()) for cell in scores.cells(None)}
    swept = dict.fromkeys(setting for grid in grids.values() for setting in grid)
    keys = itertools.product(runs.pools(), swept, values_at(runs.data.risk))
    # The colours are those of the results, which name a tuned agent without its settings.
    sheet = Sheet(dataclasses.replace(runs, results=results), axes, options, ((p, r, s) for p, s, r in keys), grids)
    meaning = "chosen" if tuned else "best mean"
    for (problem, risk, setting), panel in sheet.panels.items():
        concerned = {agent: grid for agent, grid in grids.items() if setting in grid}
        positions, numeric = _positions(value for grid in concerned.values() for value in grid[setting])
        for agent, whole in concerned.items():
            if (grid := whole.loc[[(problem, risk, name) in cells for name in whole.index]]).empty:
                continue
            ringed = _chosen(results, agent, panel.problems, risk, grid) if tuned else []
            names = np.array(ringed or grid.index)
            means, errors = np.transpose([losses.get((problem, risk, name), (np.nan, 0)) for name in names])
            best = np.argsort(means, kind="stable")[0]
            if not tuned:
                ringed = list({names[best], *names[within_error(means - means[best], errors + errors[best])]})
                meaning = "lowest mean, or within the regret error of it" if len(ringed) > 1 else meaning
            held = grid.loc[names[best]].drop(setting)
            x = grid[setting][(grid[held.index] == held).all(axis=1)].map(positions).sort_values()
            along = [cells[problem, risk, name] for name in x.index]
            line = sheet.points(panel, Series(problem, risk, agent, setting, x.tolist(), along))
            rings = np.asarray(line.get_xydata())[x.index.isin(ringed)]
            panel.ax.plot(*rings.T, color=line.get_color(), markersize=2.8 * line.get_markersize(), **_RING)
            if len(held):
                sheet.note(panel, agent, "at " + ", ".join(f"{key}={value}" for key, value in held.items()))
        if numeric:
            swept_x(panel.ax, x := list(positions.values()), "x" in options.log if options.log else _is_wide(x))
        else:
            named_x(panel.ax, list(map(sheet.renamed, positions)), options.math)
    heights = [[y for line in panel.lines for y in np.ravel(line.get_ydata())] for panel in sheet.panels.values()]
    positive = not (np.concatenate(heights) <= sheet.noise()).any()
    for (*_, setting), panel in sheet.panels.items():
        panel.ax.margins(y=0.08)
        sheet.scale_y(panel, "y" in options.log if options.log else positive and any(map(_is_wide, heights)))
        sheet.label(panel, setting)
    sheet.more[meaning] = Line2D([], [], color="0.3", markersize=8, **_RING)
    return sheet.finish("tuning seed" if tuned and runs.unit == "seed" else None)


def pictures_of(results: xr.Dataset) -> dict[str, Callable[..., np.ndarray]]:
    """The pictures that apply to these results, by the names of their files."""
    pictures: dict[str, Callable[..., np.ndarray]] = {"regret": regret}
    if _grids_of(_trials_of(results)):
        pictures["sensitivity"] = sensitivity
    for name, dimension in numeric_coordinates(results).items():
        if dimension == "problem" and len({value for value in results[name].values if value > 0}) > 1:
            pictures["scaling-" + re.sub(r"\W", "_", name)] = partial(scaling, coordinate=name)
    return pictures


def _trials_of(results: xr.Dataset) -> xr.Dataset:
    """The runs in which settings were tried: those of the tuning if there was one, and else the results themselves."""
    return tuning_runs(results) if _has_tuned_agent(results) else results


def _grids_of(runs: xr.Dataset) -> dict[str, pd.DataFrame]:
    """For each agent that has several settings, those that vary, as text, with a row for each of its entries.

    An agent is named by its label and the settings that do not vary.
    """
    names, grids = values_at(runs.agent), {}
    labels = values_at(runs.label) if "label" in runs.coords else list(map(bare, names))
    for label, own in pd.Series(names).groupby(np.array(labels), sort=False):
        grid = pd.DataFrame([_parsed(name.removeprefix(label)[1:-1]) for name in own], own).fillna("default")
        if (varies := grid.nunique() > 1).any():
            grids[with_settings(label, grid.iloc[0][~varies].to_dict())] = grid.loc[:, varies]
    return grids


def _has_tuned_agent(results: xr.Dataset) -> bool:
    return f"{TUNING}agent" in results.dims and bool(np.isin(results[f"{TUNING}label"], results.label).any())


def _parsed(settings: str) -> dict[str, str]:
    """Text such as "bonus=0.1,tau=0.3" as a mapping."""
    return dict(re.findall(r"(?:^|,)([\w.]+)=(.*?)(?=,[\w.]+=|$)", settings))


def _chosen(results: xr.Dataset, agent: str, problems: list[str], risk: str, grid: pd.DataFrame) -> list[str]:
    """The entries that tuning chose on these problems."""
    reported = [name for name in values_at(results.agent) if bare(name) == bare(agent)]
    choices = [_parsed(text).items() for text in texts(results, CHOSEN, agent=reported, problem=problems, risk=risk)]
    return [name for name, own in grid.to_dict("index").items() if any(own.items() <= choice for choice in choices)]


def _positions(values: Iterable[str]) -> tuple[dict[str, float], bool]:
    """Where each value of a setting stands, and whether all are numbers. Texts stand at 1, 2 and so on."""
    distinct = list(dict.fromkeys(values))
    numbers = sorted((value for value in distinct if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]\d+)?", value)), key=float)
    if len(numbers) == len(distinct):
        return {value: float(value) for value in numbers}, True
    return {value: index for index, value in enumerate(dict.fromkeys(numbers + distinct), 1)}, False


def _is_wide(values: list[float]) -> bool:
    """Whether the values call for a logarithmic axis: none is negative, and the positive ones span a factor of 8."""
    positive = [value for value in values if value > 0]
    return bool(positive) and not any(value < 0 for value in values) and max(positive) >= 8 * min(positive)
