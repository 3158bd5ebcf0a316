"""Summaries with seeded 95% bootstrap intervals.

Each function takes `over`: "seed" gives a row for each problem, and "problem" pools the problems and resamples them,
each as its mean over seeds. The default is "problem" for the instances of a configuration file, and else "seed".
"""

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.samples import bootstrap, rollout_interval, sample_unit, samples, select
from rsjax.core import InputError, unknown

_MOST_FITTED_POINTS = 50


def summary(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """The mean of `variable` (by default the regret) at the last episode, for each problem, risk and agent.

    With no table the default is `monte_carlo_gap` where there is a reference, and otherwise `monte_carlo_value`. For
    one seed, their interval is over its rollouts.
    """
    rows, last = [], select(results, variable).isel(episode=[-1])
    for labels, values in samples(last, sample_unit(results, over)):
        mean, low, high = bootstrap(values[:, 0], seed=seed)
        if (interval := rollout_interval(results, last, labels)) is not None:
            low, high = interval[:, 0]
        rows.append({**labels, "mean": float(mean), "low": low, "high": high, "samples": len(values)})
    return pd.DataFrame(rows)


def compare(
    results: xr.Dataset, first: str, second: str, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """Agent `first` less agent `second` at the last episode, paired: runs with one seed meet the same draws.

    `share_lower` is the share of the pairs in which `first` is the lower, which for regret is the better.
    """
    last, unit = select(results, variable).isel(episode=[-1]), sample_unit(results, over)
    for name in (first, second):
        if name not in last.agent.values:
            raise unknown("agent", name, last.agent.values)
    rows = []
    for (labels, ours), (_, theirs) in zip(
        *(samples(last.sel(agent=[name]), unit) for name in (first, second)), strict=True
    ):
        differences = (ours - theirs)[:, 0]
        mean, low, high = bootstrap(differences, seed=seed)
        interval = {"difference": float(mean), "low": low, "high": high}
        place = {"problem": labels["problem"], "risk": labels["risk"]}
        rows.append({**place, **interval, "share_lower": np.mean(differences < 0), "samples": len(differences)})
    return pd.DataFrame(rows)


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
    centred = np.log(recorded[chosen]) - np.log(recorded[chosen]).mean()

    def slope(means: np.ndarray) -> np.ndarray:
        return np.log(np.where(means > 0, means, np.nan)) @ centred / (centred @ centred)

    rows = []
    for labels, values in samples(regret.isel(episode=chosen), sample_unit(results, over)):
        fitted, low, high = bootstrap(values, slope, seed=seed)
        rows.append({**labels, "exponent": fitted, "low": low, "high": high, "samples": len(values)})
    return pd.DataFrame(rows)
