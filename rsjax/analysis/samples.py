"""Results as independent samples, read one (agent, problem, risk) at a time, and bootstrap intervals over them."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.stats
import xarray as xr

from rsjax.core import InputError, check_choice, unknown
from rsjax.sweep.names import GAP, OPTIMUM, OPTIMUM_SOURCE, OUTLINE_VARIABLES, RUN_DIMENSIONS

POOLED = "all"  # The problem's label where problems are the samples.
_RESAMPLES = 2000
_WEIGHTS_AT_ONCE = 4 * 10**6


def run_variables(results: xr.Dataset) -> list[str]:
    """The variables that have a value for each run and episode."""
    return [str(name) for name in results.data_vars if name not in OUTLINE_VARIABLES]


def select(results: xr.Dataset, variable: str | None) -> xr.DataArray:
    """One variable, still lazy. By default the regret.

    Where no problem has a table it is the Monte Carlo value, or its gap if every problem and measure has a reference.
    """
    if not isinstance(results, xr.Dataset) or "cumulative_regret" not in results:
        raise InputError(
            f"results is a {type(results).__name__} without cumulative_regret; give what rsjax.run returned."
        )
    if variable is None:
        sampled = "monte_carlo_value" in results and _part(results, "optimum_lower").isnull().all()
        variable = "monte_carlo_value" if sampled else "cumulative_regret"
        if sampled and GAP in results and OPTIMUM_SOURCE in results.coords and results[OPTIMUM].notnull().all():
            variable = GAP
    if variable not in run_variables(results):
        raise unknown("variable", variable, run_variables(results))
    values = results[variable]
    if not set(values.dims) <= set(RUN_DIMENSIONS) or values.dtype.kind not in "biuf" or not values.size:
        raise InputError(
            f"{variable} holds {values.dtype} of sizes {dict(values.sizes)}; it must hold at least one number, over "
            f"{', '.join(RUN_DIMENSIONS)}."
        )
    return values.expand_dims([name for name in RUN_DIMENSIONS if name not in values.dims]).transpose(*RUN_DIMENSIONS)


def rollout_interval(results: xr.Dataset, values: xr.DataArray, labels: dict[str, str]) -> np.ndarray | None:
    """[2, episodes], the 95% interval over the rollouts, if these labels pick one run's Monte Carlo value or gap.

    An interval over several runs needs no such term: each run has its own rollouts, so their spread includes it.
    """
    ends = ["monte_carlo_lower", "monte_carlo_upper"]
    if values.name not in ("monte_carlo_value", GAP) or values.sizes["seed"] > 1 or not set(ends) <= set(results):
        return None
    if labels["problem"] not in values.problem.values:
        return None
    value, *bounds = (
        select(results, name).sel(labels).sel(episode=values.episode.values).values[0]
        for name in ("monte_carlo_value", *ends)
    )
    return values.sel(labels).values[0] + value - np.array(bounds[::-1]) if values.name == GAP else np.array(bounds)


def reference_of(results: xr.Dataset, labels: dict[str, str]) -> tuple[float, str] | None:
    """The reference of a problem with no table under one measure, and in words where it is from."""
    if OPTIMUM_SOURCE not in results.coords:
        return None
    place = {name: labels[name] for name in ("problem", "risk") if name in results.dims}
    if any(label not in results[name].values for name, label in place.items()):
        return None
    value, source = (results[name].sel(place).item() for name in (OPTIMUM, OPTIMUM_SOURCE))
    return (value, "from a grid" if source == "grid" else "as given") if source else None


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
