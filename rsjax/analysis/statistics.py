"""Summaries with seeded 95% bootstrap intervals.

Each function takes `over`: "seed" gives a row for each problem, and "problem" pools the problems and resamples them,
each as its mean over seeds. The default is "problem" for the instances of a configuration file, and else "seed".
Problems are pooled within each `variant`. The column `note` is empty if the agent optimised the row's risk measure, and
else says what it optimised.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.coordinates import series
from rsjax.analysis.objectives import mismatch, remark, settings_chosen
from rsjax.analysis.samples import (
    NONE_PLAYED,
    as_samples,
    bootstrap,
    bootstrap_columns,
    cells,
    ends,
    pools,
    rollout_interval,
    sample_unit,
    samples,
    select,
    warn_of_missing,
)
from rsjax.analysis.selection import agent_named
from rsjax.core import InputError
from rsjax.sweep.results.tuning_record import is_tuned

_MOST_FITTED_POINTS = 50


def summary(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """The mean of `variable` (by default the regret) at the last episode, for each problem, risk and agent.

    With no table the default is `monte_carlo_gap` where there is a reference, and otherwise `monte_carlo_value`. For
    one seed, their interval is over its rollouts. `note` says what the agent optimised, if not the row's measure, and
    tuned results also give the settings `chosen`. Missing runs are left out with a warning.
    """
    rows, last, unit = [], ends(select(results, variable)), sample_unit(results, over)
    problems = {name: last.problem.values[members] for name, members in pools(last, unit).items()}
    for labels, values in samples(last, unit):
        if not len(values):
            continue
        mean, low, high = bootstrap(values[:, -1], seed=seed)
        if (interval := rollout_interval(results, last, labels)) is not None:
            low, high = interval[:, -1]
        row = {**labels, "mean": float(mean), "low": low, "high": high, "samples": len(values)}
        if is_tuned(results):
            row["chosen"] = settings_chosen(results, labels["agent"], problems[labels["problem"]], labels["risk"])
        rows.append({**row, "note": mismatch(results, labels["agent"], labels["risk"])})
    return _frame(rows)


def compare(
    results: xr.Dataset, first: str, second: str, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """Agent `first` less agent `second` at the last episode, paired: runs with one seed meet the same draws.

    `share_lower` is the share of the pairs in which `first` is the lower, which for regret is the better. A bare label
    will do for an agent with one setting. `note` says which of the two did not optimise the row's measure. Pairs that
    lack a run are left out with a warning.
    """
    values, unit = select(results, variable), sample_unit(results, over)
    names = {"first": agent_named(results, first), "second": agent_named(results, second)}
    pair = [ends(values.sel(agent=[name])) for name in names.values()]
    rows, counts = [], np.zeros(2, int)
    for (labels, ours), (_, theirs) in zip(*(cells(last, unit) for last in pair), strict=True):
        differences, *missing = as_samples(map(difference, ours, theirs), unit)
        counts += missing
        if not len(differences := differences[:, -1]):
            continue
        mean, low, high = bootstrap(differences, seed=seed)
        share = np.nan if np.isnan(mean) else np.mean(differences < 0)
        found = {"difference": float(mean), "low": low, "high": high, "share_lower": share, "samples": len(differences)}
        note = "; ".join(
            filter(None, (remark(name, mismatch(results, name, labels["risk"])) for name in names.values()))
        )
        rows.append({"problem": labels["problem"], "risk": labels["risk"], **found, **names, "note": note})
    if not rows:
        raise InputError(f"{first} and {second} share no problem, risk measure and seed; run them with the same ones.")
    warn_of_missing(values, "pairs", {" and ".join(names.values()): tuple(counts)})
    return pd.DataFrame(rows)


def difference(ours: np.ma.MaskedArray, theirs: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """The paired differences of two agents' runs, which are missing where either run is."""
    return ours.astype(float) - theirs


def exponent(results: xr.Dataset, *, first: int | None = None, over: str | None = None, seed: int = 0) -> pd.DataFrame:
    """The slope of log mean regret on log episode: ½ for √K, 1 for no learning. It is NaN where regret is 0.

    The fit uses up to 50 recorded episodes, evenly spaced in the logarithm, from `first` (by default a tenth of the
    run) to the last.
    """
    regret = select(results, "cumulative_regret")
    recorded = regret.episode.values
    first = max(recorded[-1] // 10, 1) if first is None else first
    if (recorded >= max(first, 1)).sum() < 2 or first < 1:
        raise InputError(f"first is {first}, which leaves fewer than two recorded episodes to fit; lower it.")
    targets = np.geomspace(first, recorded[-1], _MOST_FITTED_POINTS)
    chosen = np.unique(np.minimum(np.searchsorted(recorded, targets - 1e-6), len(recorded) - 1))
    rows = []
    for labels, values in samples(regret.isel(episode=np.union1d(0, chosen)), sample_unit(results, over)):
        if len(values):
            fitted = bootstrap(values[:, -len(chosen) :], _slope(recorded[chosen]), seed=seed)
            rows.append(_fit(labels, fitted, len(values), note=mismatch(results, labels["agent"], labels["risk"])))
    return _frame(rows)


def scaling(
    results: xr.Dataset, coordinate: str, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """The slope of the log of the mean final value on the log of a swept number, such as the horizon or a bonus.

    There is a row for each problem, risk and agent, named without that setting. The fit uses the coordinate's positive
    values, and `points` counts them. The exponent is NaN if there are fewer than two, or if a mean is not positive.
    `samples` is the least number at any point.
    """
    rows = []
    for labels, x, finals, note in series(results, coordinate, variable=variable, over=over):
        columns = [final for final, at in zip(finals, x, strict=True) if at > 0]
        fitted = bootstrap_columns(columns, _slope(x[x > 0]), seed=seed) if len(columns) > 1 else [np.nan] * 3
        rows.append(_fit(labels, fitted, min(map(len, finals)), points=len(columns), note=note))
    return _frame(rows)


def _slope(x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The function that fits a power of `x` to means [..., len(x)] by least squares on the logarithms."""
    centred = np.log(x) - np.log(x).mean()
    return lambda means: np.log(np.where(means > 0, means, np.nan)) @ centred / (centred @ centred)


def _fit(labels: dict[str, str], fitted: Any, count: int, **more: Any) -> dict[str, Any]:
    return {**labels, **dict(zip(("exponent", "low", "high"), fitted, strict=True)), "samples": count, **more}


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    if not rows:
        raise InputError(NONE_PLAYED)
    return pd.DataFrame(rows)
