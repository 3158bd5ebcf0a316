"""Summaries with seeded 95% bootstrap intervals.

Each function takes `over`: "seed" gives a row for each problem, and "problem" pools the problems and resamples them,
each as its mean over seeds. The default is "problem" for the instances of a configuration file, and else "seed".
Problems are pooled within each `variant`. The column `note` is empty if the agent optimised the row's risk measure, and
else says what it optimised.

Two kinds of column appear only where they say something. `regret_error` or `exponent_error` is the most by which a
row's figure can differ from the one that exact regrets would give, or NaN if there is no bound. It is no part of the
interval. `rounding_step` is the spacing to which the rewards were rounded, or the largest among pooled problems.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.accuracy import errors_beside, mean_errors, resolutions
from rsjax.analysis.coordinates import series
from rsjax.analysis.objectives import mismatch, remark, settings_chosen
from rsjax.analysis.samples import (
    NONE_PLAYED,
    as_samples,
    bootstrap,
    bootstrap_columns,
    cells,
    ends,
    pooled_names,
    rollout_interval,
    sample_unit,
    samples,
    select,
    warn_of_missing,
)
from rsjax.analysis.selection import agent_named
from rsjax.analysis.significance import within_error
from rsjax.core import InputError
from rsjax.sweep.names import REGRET_ERROR, ROUNDING_STEP
from rsjax.sweep.results.tuning_record import is_tuned

EXPONENT_ERROR = "exponent_error"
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
    problems, errors = pooled_names(last, unit), mean_errors(results, last, unit)
    for labels, values in samples(last, unit):
        if not len(values):
            continue
        mean, low, high = bootstrap(values[:, -1], seed=seed)
        if (interval := rollout_interval(results, last, labels)) is not None:
            low, high = interval[:, -1]
        row = {
            **labels,
            "mean": float(mean),
            "low": low,
            "high": high,
            REGRET_ERROR: errors[tuple(labels.values())][-1],
        }
        row |= {"samples": len(values), **_rounded(results, problems[labels["problem"]])}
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

    The `regret_error` of a difference is the sum of the two agents'. A pair counts in `share_lower` only if its margin
    exceeds that, and `note` says so if the mean difference does not.
    """
    values, unit = select(results, variable), sample_unit(results, over)
    names = {"first": agent_named(results, first), "second": agent_named(results, second)}
    pair = [ends(values.sel(agent=[name])) for name in names.values()]
    bounds = [xr.zeros_like(last, float) if (own := errors_beside(results, last)) is None else own for last in pair]
    rows, counts, problems = [], np.zeros(2, int), pooled_names(values, unit)
    for (labels, ours), (_, theirs), *both in zip(*(cells(each, unit) for each in pair + bounds), strict=True):
        paired = list(map(difference, ours, theirs))
        differences, *missing = as_samples(paired, unit)
        counts += missing
        if not len(differences := differences[:, -1]):
            continue
        mean, low, high = bootstrap(differences, seed=seed)
        errors = as_samples(map(_summed, paired, *(runs for _, runs in both)), unit)[0][:, -1]
        share = np.nan if np.isnan(mean) else np.mean((differences < 0) & ~within_error(differences, errors))
        found = {"difference": float(mean), "low": low, "high": high, REGRET_ERROR: errors.mean(), "share_lower": share}
        found |= {"samples": len(differences), **_rounded(results, problems[labels["problem"]])}
        notes = ["the difference is within the regret error"] if within_error(mean, errors.mean()) else []
        notes += filter(None, (remark(name, mismatch(results, name, labels["risk"])) for name in names.values()))
        rows.append({"problem": labels["problem"], "risk": labels["risk"], **found, **names, "note": "; ".join(notes)})
    if not rows:
        raise InputError(f"{first} and {second} share no problem, risk measure and seed; run them with the same ones.")
    warn_of_missing(values, "pairs", {" and ".join(names.values()): tuple(counts)})
    return _frame(rows)


def difference(ours: np.ma.MaskedArray, theirs: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """The paired differences of two agents' runs, which are missing where either run is."""
    return ours.astype(float) - theirs


def _summed(paired: np.ma.MaskedArray, ours: np.ma.MaskedArray, theirs: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """The errors of paired differences, given those of the two agents' runs."""
    return np.ma.MaskedArray(ours.data + theirs.data, paired.mask)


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
    rows, regret, unit = [], regret.isel(episode=np.union1d(0, chosen)), sample_unit(results, over)
    problems, errors, x = pooled_names(regret, unit), mean_errors(results, regret, unit), recorded[chosen]
    for labels, values in samples(regret, unit):
        if len(values := values[:, -len(x) :]):
            error = _slope_error(x, values.mean(0), errors[tuple(labels.values())][-len(x) :])
            row = _fit(labels, bootstrap(values, _slope(x), seed=seed), error, len(values))
            row |= _rounded(results, problems[labels["problem"]])
            rows.append({**row, "note": mismatch(results, labels["agent"], labels["risk"])})
    return _frame(rows, EXPONENT_ERROR, any((own > 0).any() for own in errors.values()))


def scaling(
    results: xr.Dataset, coordinate: str, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """The slope of the log of the mean final value on the log of a swept number, such as the horizon or a bonus.

    There is a row for each problem, risk and agent, named without that setting. The fit uses the coordinate's positive
    values, and `points` counts them. The exponent is NaN if there are fewer than two, or if a mean is not positive.
    `samples` is the least number at any point.
    """
    rows, found = [], list(series(results, coordinate, variable=variable, over=over))
    for labels, x, finals, note, errors, problems in found:
        columns = [final for final, at in zip(finals, x, strict=True) if at > 0]
        fitted = bootstrap_columns(columns, _slope(x[x > 0]), seed=seed) if len(columns) > 1 else [np.nan] * 3
        error = _slope_error(x[x > 0], np.array(list(map(np.mean, columns))), errors[x > 0]) if columns[1:] else np.nan
        row = _fit(labels, fitted, error, min(map(len, finals)))
        rows.append({**row, "points": len(columns), **_rounded(results, problems), "note": note})
    return _frame(rows, EXPONENT_ERROR, any((each.errors > 0).any() for each in found))


def _slope(x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The function that fits a power of `x` to means [..., len(x)] by least squares on the logarithms."""
    centred = np.log(x) - np.log(x).mean()
    return lambda means: np.log(np.where(means > 0, means, np.nan)) @ centred / (centred @ centred)


def _slope_error(x: np.ndarray, means: np.ndarray, errors: np.ndarray) -> float:
    """The most by which the slope moves if each mean moves within its error. It is NaN if a mean could be 0."""
    if not errors.any():
        return 0.0
    tilt = errors * np.sign(np.log(x) - np.log(x).mean())
    fitted, *extremes = _slope(x)(np.array([means, means + tilt, means - tilt]))
    return float(np.max(np.abs(extremes - fitted)))


def _fit(labels: dict[str, str], fitted: Any, error: float, count: int) -> dict[str, Any]:
    figures = dict(zip(("exponent", "low", "high"), fitted, strict=True))
    return {**labels, **figures, EXPONENT_ERROR: error, "samples": count}


def _rounded(results: xr.Dataset, problems: Iterable[str]) -> dict[str, float]:
    return {ROUNDING_STEP: max(resolutions(results, problems).values(), default=np.nan)}


def _frame(rows: list[dict[str, Any]], error: str = REGRET_ERROR, inexact: bool = False) -> pd.DataFrame:
    """The rows, without the columns that say nothing. If the regrets are `inexact`, even an error of NaN is kept."""
    if not rows:
        raise InputError(NONE_PLAYED)
    frame = pd.DataFrame(rows)
    idle = [name for name in [ROUNDING_STEP, *[error] * (not inexact)] if not (frame[name] > 0).any()]
    return frame.drop(columns=idle)
