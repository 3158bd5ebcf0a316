"""Results as independent samples, read one (agent, problem, risk) at a time, and bootstrap intervals over them."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.stats
import xarray as xr

from rsjax.core import InputError, check_choice, unknown
from rsjax.sweep.names import OUTLINE_VARIABLES, RUN_DIMENSIONS

POOLED = "all"  # The problem's label where problems are the samples.
_RESAMPLES = 2000
_WEIGHTS_AT_ONCE = 4 * 10**6


def run_variables(results: xr.Dataset) -> list[str]:
    """The variables that have a value for each run and episode."""
    return [str(name) for name in results.data_vars if name not in OUTLINE_VARIABLES]


def select(results: xr.Dataset, variable: str | None) -> xr.DataArray:
    """One variable, still lazy. By default the regret, or the Monte Carlo score where no problem has a table."""
    if not isinstance(results, xr.Dataset) or "cumulative_regret" not in results:
        raise InputError(
            f"results is a {type(results).__name__} without cumulative_regret; give what rsjax.run returned."
        )
    if variable is None:
        sampled = "monte_carlo_value" in results and _part(results, "optimum_lower").isnull().all()
        variable = "monte_carlo_value" if sampled else "cumulative_regret"
    if variable not in run_variables(results):
        raise unknown("variable", variable, run_variables(results))
    values = results[variable]
    if not set(values.dims) <= set(RUN_DIMENSIONS) or values.dtype.kind not in "biuf" or not values.size:
        raise InputError(
            f"{variable} holds {values.dtype} of sizes {dict(values.sizes)}; it must hold at least one number, over "
            f"{', '.join(RUN_DIMENSIONS)}."
        )
    return values.expand_dims([name for name in RUN_DIMENSIONS if name not in values.dims]).transpose(*RUN_DIMENSIONS)


def check_whole(results: xr.Dataset) -> None:
    """Refuse results from which a dimension, or a variable that qualifies the regret, has been dropped."""
    for name in ("optimum_lower", "optimum_upper", "optimised", "rounding_error"):
        _part(results, name)
    for name in (name for name in RUN_DIMENSIONS if name not in results.indexes):
        raise InputError(f"the results lack the dimension {name}; select with a list, as in sel({name}=[...]).")


def _part(results: xr.Dataset, name: str) -> xr.DataArray:
    if name not in results:
        raise InputError(f"the results lack {name}; give them with all their variables, as the sweep wrote them.")
    return results[name]


def sample_unit(results: xr.Dataset, over: str | None) -> str:
    """What counts as one sample: by default a problem if there are several instances of one generator, else a seed."""
    if over is None:
        return "problem" if results.attrs.get("instances") and results.sizes.get("problem", 1) > 1 else "seed"
    check_choice("over", over, ["seed", "problem"])
    return over


def samples(values: xr.DataArray, over: str) -> Iterator[tuple[dict[str, str], np.ndarray]]:
    """The labels and the [samples, episodes] values of each cell. Over problems, a sample is a mean over seeds."""
    for problem in [POOLED] if over == "problem" else values.problem.values:
        for risk in values.risk.values:
            for agent in values.agent.values:
                cell = values.sel(agent=agent, risk=risk)
                rows = [part.values.mean(0) for part in cell] if over == "problem" else cell.sel(problem=problem).values
                yield {"problem": str(problem), "risk": str(risk), "agent": str(agent)}, np.asarray(rows)


def bootstrap(rows: np.ndarray, statistic: Callable[[np.ndarray], Any] = np.asarray, *, seed: int = 0) -> Any:
    """A statistic of the mean of `rows`, and its 95% percentile interval from 2,000 resamples of the rows.

    The statistic maps [..., columns] to any shape with the same leading axes. One row gives no interval: NaN.
    """
    count, value = len(rows), statistic(rows.mean(0))
    if count < 2:
        return value, value * np.nan, value * np.nan

    def of_resamples(picks: np.ndarray, axis: int) -> np.ndarray:
        # Resampling row numbers, and counting them, makes the means one matrix product.
        counts = np.apply_along_axis(np.bincount, axis, picks, minlength=count)
        return np.moveaxis(statistic(counts @ rows / count), 0, -1)

    options = {"n_resamples": _RESAMPLES, "batch": max(1, _WEIGHTS_AT_ONCE // count), "method": "percentile"}
    with warnings.catch_warnings(action="ignore", category=scipy.stats.DegenerateDataWarning):  # NaN stays NaN.
        found = scipy.stats.bootstrap([np.arange(count)], of_resamples, rng=np.random.default_rng(seed), **options)
    return value, *found.confidence_interval


def is_bracketed(results: xr.Dataset) -> xr.DataArray:
    """For each problem and risk measure, whether the planner only brackets the optimum."""
    lower, upper = _part(results, "optimum_lower"), _part(results, "optimum_upper")
    return (lower.notnull() | upper.notnull()) & ~(upper - lower <= 1e-9 * (1 + abs(lower)))
