"""Final regret against each swept setting of the agents."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.lines import Line2D

from rsjax import sweep
from rsjax.analysis.accuracy import mean_errors, rounding
from rsjax.analysis.objectives import mismatch, texts
from rsjax.analysis.samples import ends, pooled_names, sample_unit, samples, select
from rsjax.analysis.significance import within_error
from rsjax.core import InputError
from rsjax.plot.curves import bracket_caveat
from rsjax.plot.look import look_of, renamed
from rsjax.plot.scales import named_x, rounding_noise, scale_y, swept_x
from rsjax.plot.sheet import Sheet
from rsjax.plot.style import bars
from rsjax.sweep.names import TUNING
from rsjax.sweep.request.grid import bare, with_settings

Settings = dict[str, str]
Grids = dict[str, dict[str, Settings]]
"""For each agent, the settings that vary, by the name of the entry that has them."""

_RING: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "linestyle": "", "zorder": 3}
_LOG_FROM = 8  # Values that span this factor get a logarithmic axis.


def sensitivity(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, axes: Any = None, **look: Any
) -> np.ndarray:
    """Each agent's final regret against each setting that it sweeps, with 95% bootstrap intervals.

    For tuned results it draws the tuning runs, and rings the chosen value. For a sweep over a `Grid` it draws the
    sweep, and rings the value with the best mean. There is a panel for each problem, setting and risk measure. An
    agent's other swept settings are held at their ringed values. An axis is logarithmic if its values span a factor
    of 8, and the vertical axes all are if one is.

    A panel's title gives its largest `regret_error`. Values whose means are within their errors of the best mean are
    ringed too, unless the results are tuned.

    Args:
        results: What `rsjax.tune` or `rsjax.run` returned, or a selection of it.
        variable: What to draw, as in `regret`.
        over: What the intervals are over, as in `rsjax.analysis.summary`.
        axes: One for each panel. By default, those of a new figure.
        **look: The options in `Look`.

    Returns:
        The axes, as a flat array.
    """
    results, options = look_of(results, look)
    runs, unit = trials_of(results), sample_unit(results, over)
    if not (grids := grids_of(runs)):
        raise InputError(
            "no agent here has several values of a setting. Sweep one, as in bonus = {sweep = [0.1, 1]} or "
            "rsjax.Grid(agent, bonus=[0.1, 1])."
        )
    runs = runs.sel(agent=[name for grid in grids.values() for name in grid])
    values = ends(select(runs, variable))
    swept = dict.fromkeys(setting for grid in grids.values() for setting in next(iter(grid.values())))
    problems = pooled_names(values, unit)
    panels = (
        (problem, str(risk), name) for problem, name, risk in itertools.product(problems, swept, values.risk.values)
    )
    sheet, tuned = Sheet(results, panels, grids, axes, options), _has_tuned_agent(results)
    finals = {tuple(labels.values()): rows[:, -1] for labels, rows in samples(values, unit) if len(rows)}
    losses, noise = _losses(runs, unit), rounding_noise(results, values.name, values.episode.values[-1])
    errors, meaning = mean_errors(runs, ends(select(runs, None)), unit), "chosen" if tuned else "best mean"
    for panel, ax in sheet.axes.items():
        problem, risk, setting = panel
        concerned = {agent: grid for agent, grid in grids.items() if setting in next(iter(grid.values()))}
        places, numeric = _places(own[setting] for grid in concerned.values() for own in grid.values())
        for agent, grid in concerned.items():
            played = {name: own for name, own in grid.items() if (problem, risk, name) in finals}
            chosen = _chosen(results, agent, problems[problem], risk, played) if tuned else []
            best = sorted(chosen or played, key=lambda name: losses.get((problem, risk, name), math.inf))
            if not best:
                continue
            held = {key: value for key, value in grid[best[0]].items() if key != setting}
            names = sorted(
                (name for name, own in played.items() if held.items() <= own.items()),
                key=lambda name: places[grid[name][setting]],
            )
            columns = [finals[problem, risk, name] for name in names]
            line = bars(ax, [places[grid[name][setting]] for name in names], columns, **sheet.style(agent))
            objectives = {mismatch(runs, name, risk) for name in names}
            words = objectives.pop() if len(objectives) == 1 else f"its objective varies with {setting}"
            sheet.enter(panel, agent, line, words, map(len, columns))
            if values.name == "cumulative_regret":
                sheet.enter_errors(panel, (errors[problem, risk, name][-1] for name in names))
            if not tuned and (near := _near([(problem, risk, name) for name in best], losses, errors)):
                chosen, meaning = near, "lowest mean, or within the regret error of it"
            ringed = [name in (chosen if tuned else [best[0], *chosen]) for name in names]
            ax.plot(
                *np.asarray(line.get_xydata())[ringed].T,
                color=line.get_color(),
                markersize=2.8 * line.get_markersize(),
                **_RING,
            )
            if held:
                sheet.note(panel, agent, "at " + ", ".join(f"{key}={value}" for key, value in held.items()))
        if numeric:
            swept_x(ax, list(places.values()), "x" in options.log if options.log else _is_wide(places.values()))
        else:
            named_x(ax, [renamed(options, name) for name in places], options.math)
    heights = [
        [y for line in ax.lines for y in np.asarray(line.get_ydata()) if not np.isnan(y)] for ax in sheet.axes.values()
    ]
    positive = min(itertools.chain(*heights), default=0) > noise
    log = "y" in options.log if options.log else positive and any(map(_is_wide, filter(None, heights)))
    for panel, ax in sheet.axes.items():
        ax.margins(y=0.08)
        sheet.note_unseen(panel, scale_y(ax, log, noise))
        x, y = renamed(options, panel[2]), sheet.quantity(values.name, final=True)
        sheet.label(panel, x, y, bracket_caveat(results, values, unit, panel), rounding(results, problems[panel[0]]))
    caption = sheet.caption("interval", f"tuning {unit}" if tuned and unit == "seed" else unit)
    ring = {meaning: Line2D([], [], color="0.3", markersize=8, **_RING)}
    return sheet.finish(f"{caption}, after {values.episode.values[-1]:,} episodes", ring)


def trials_of(results: xr.Dataset) -> xr.Dataset:
    """The runs in which settings were tried: those of the tuning if there was one, and else the results themselves."""
    return sweep.tuning_runs(results) if _has_tuned_agent(results) else results


def grids_of(runs: xr.Dataset) -> Grids:
    """The agents that have several settings. Each is named by its label and the settings that do not vary."""
    by_label: Grids = {}
    names = np.ravel(runs.agent).tolist()
    for name, label in zip(names, np.ravel(runs.label) if "label" in runs.coords else map(bare, names), strict=True):
        by_label.setdefault(str(label), {})[name] = _parsed(name.removeprefix(label)[1:-1])
    grids = {}
    for label, entries in by_label.items():
        keys = dict.fromkeys(key for own in entries.values() for key in own)
        found = {key: {own.get(key, "default") for own in entries.values()} for key in keys}
        fixed = {key: min(seen) for key, seen in found.items() if len(seen) == 1}
        if varying := [key for key, seen in found.items() if len(seen) > 1]:
            grid = {name: {key: own.get(key, "default") for key in varying} for name, own in entries.items()}
            grids[with_settings(label, fixed)] = grid
    return grids


def _has_tuned_agent(results: xr.Dataset) -> bool:
    return f"{TUNING}agent" in results.dims and bool(np.isin(results[f"{TUNING}label"], results.label).any())


def _parsed(settings: str) -> Settings:
    """Text such as "bonus=0.1,tau=0.3" as a mapping."""
    return dict(re.findall(r"(?:^|,)([\w.]+)=(.*?)(?=,[\w.]+=|$)", settings))


def _chosen(
    results: xr.Dataset, agent: str, problems: Iterable[str], risk: str, grid: dict[str, Settings]
) -> list[str]:
    """The entries that tuning chose on these problems."""
    reported = [name for name in np.ravel(results.agent).tolist() if bare(name) == bare(agent)]
    choices = [
        _parsed(text).items() for text in texts(results, "chosen", agent=reported, problem=problems, risk=[risk])
    ]
    return [name for name, own in grid.items() if any(own.items() <= choice for choice in choices)]


def _losses(runs: xr.Dataset, unit: str) -> dict[tuple[str, ...], float]:
    """The mean score of each cell, by which less is better, whichever variable is drawn."""
    scores = ends(select(runs, None))
    sign = -1 if scores.name == "monte_carlo_value" else 1
    found = samples(scores, unit, warn=False)
    means = {tuple(labels.values()): sign * rows[:, -1].mean() for labels, rows in found if len(rows)}
    return {cell: mean for cell, mean in means.items() if not np.isnan(mean)}


def _near(
    ranked: Sequence[tuple[str, ...]], losses: dict[tuple[str, ...], float], errors: dict[tuple[str, ...], np.ndarray]
) -> list[str]:
    """The agents of the later cells that are behind the first by no more than the sum of their errors."""
    means, own = np.array([(losses.get(cell, np.nan), errors[cell][-1]) for cell in ranked]).T
    near = within_error(means - means[0], own + own[0])
    return [cell[2] for cell in itertools.compress(ranked[1:], near[1:])]


def _places(values: Iterable[str]) -> tuple[dict[str, float], bool]:
    """Where each value of a setting stands, and whether all are numbers. Texts stand at 1, 2 and so on."""
    distinct = list(dict.fromkeys(values))
    numbers = sorted((value for value in distinct if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]\d+)?", value)), key=float)
    if len(numbers) == len(distinct):
        return {value: float(value) for value in numbers}, True
    return {value: place for place, value in enumerate(dict.fromkeys(numbers + distinct), 1)}, False


def _is_wide(values: Iterable[float]) -> bool:
    sizes = np.array(list(values))
    return bool(sizes.any() and sizes.min() >= 0 and sizes.max() >= _LOG_FROM * sizes[sizes > 0].min())
