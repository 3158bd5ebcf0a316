"""Results as independent samples, read one (agent, problem, risk) at a time, and bootstrap intervals over them."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.stats
import xarray as xr

from rsjax.core import InputError, RsjaxWarning, check_choice, unknown
from rsjax.sweep.names import (
    CHOSEN,
    GAP,
    OPTIMUM,
    OPTIMUM_SOURCE,
    OUTLINE_VARIABLES,
    REGRET_ERROR,
    ROUNDING_STEP,
    RUN_DIMENSIONS,
    reserved_by_tuning,
)
from rsjax.sweep.results.tuning_record import is_tuned

POOLED = "all"  # The problem's label where problems are the samples, and no parameter of theirs is swept.
PLAYED = "played"  # The coordinate of combined results that says which runs exist.
NONE_PLAYED = "none of the selected runs was played; select other agents, problems or risk measures."
_RESAMPLES = 2000
_WEIGHTS_AT_ONCE = 4 * 10**6


def run_variables(results: xr.Dataset) -> list[str]:
    """The variables that have a value for each run and episode."""
    outline = {*OUTLINE_VARIABLES, ROUNDING_STEP} - {CHOSEN}
    names = [name for name in map(str, results.data_vars) if name not in outline]
    return list(itertools.filterfalse(reserved_by_tuning, names)) if is_tuned(results) else names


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
    limits = ["monte_carlo_lower", "monte_carlo_upper"]
    if values.name not in ("monte_carlo_value", GAP) or values.sizes["seed"] > 1 or not set(limits) <= set(results):
        return None
    if labels["problem"] not in values.problem.values:
        return None
    value, *bounds = (
        select(results, name).sel(labels).sel(episode=values.episode.values).values[0]
        for name in ("monte_carlo_value", *limits)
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


def ends(values: xr.DataArray) -> xr.DataArray:
    """The last recorded episode, after the first, which tells a run that failed from one that is missing."""
    return values.isel(episode=sorted({0, values.sizes["episode"] - 1})).compute()


def pools(values: xr.DataArray, over: str) -> dict[str, list[int]]:
    """The positions of the problems that are reported together, by their label: a problem's own, or its variant."""
    names = values.problem if over == "seed" else values.coords.get("variant", xr.full_like(values.problem, ""))
    found: dict[str, list[int]] = {}
    for position, name in enumerate(names.values.tolist()):
        found.setdefault(str(name) or POOLED, []).append(position)
    return found


def pooled_names(values: xr.DataArray, over: str) -> dict[str, list[str]]:
    """The names of the problems in each of the `pools`."""
    return {label: values.problem.values[members].tolist() for label, members in pools(values, over).items()}


def played(values: xr.DataArray) -> np.ndarray | None:
    """[agents, problems, risks, seeds], whether each run exists, if these are from combined results."""
    sizes = {name: values.sizes[name] for name in RUN_DIMENSIONS[:-1]}
    return values[PLAYED].variable.set_dims(sizes).values if PLAYED in values.coords else None


def cells(values: xr.DataArray, over: str) -> Iterator[tuple[dict[str, str], Iterator[np.ma.MaskedArray]]]:
    """The labels of each cell, and for each of its problems the [seeds, episodes] values, with missing runs masked.

    A run is missing if `played` says so. Results that were joined in another way lack that coordinate, and there it is
    a run with no number at all, beside one that has some. Any other NaN stays. An infinite `regret_error` is no
    bound, and becomes NaN.
    """
    exists = played(values)

    def runs(*cell: int) -> np.ma.MaskedArray:
        rows = values.variable[cell].values
        blank = np.isnan(rows).all(1)
        missing = blank & ~blank.all() if exists is None else ~exists[cell]
        rows = np.where(np.isinf(rows), np.nan, rows) if values.name == REGRET_ERROR else rows
        return np.ma.MaskedArray(rows, np.broadcast_to(missing[:, None], rows.shape))

    for problem, members in pools(values, over).items():
        for (r, risk), (a, agent) in itertools.product(enumerate(values.risk.values), enumerate(values.agent.values)):
            labels = {"problem": problem, "risk": str(risk), "agent": str(agent)}
            yield labels, itertools.starmap(runs, itertools.product([a], members, [r]))


def as_samples(problems: Iterable[np.ma.MaskedArray], over: str) -> tuple[np.ndarray, int, int]:
    """The [samples, episodes] values of a cell's runs, the number of runs that are missing, and that of all."""
    rows, missing, count = [], 0, 0
    for runs in problems:
        kept = runs.data[~np.ma.getmaskarray(runs)[:, 0]]
        rows.append(kept.mean(0, keepdims=True) if over == "problem" and len(kept) else kept)
        missing, count = missing + len(runs) - len(kept), count + len(runs)
    return np.concatenate(rows), missing, count


def samples(values: xr.DataArray, over: str, *, warn: bool = True) -> Iterator[tuple[dict[str, str], np.ndarray]]:
    """The labels and the [samples, episodes] values of each cell. Over problems, a sample is a mean over seeds.

    Missing runs are left out, with a warning if `warn`, so a cell may have no samples.
    """
    missing, counts = Counter[str](), Counter[str]()
    for labels, problems in cells(values, over):
        rows, absent, count = as_samples(problems, over)
        missing[labels["agent"]] += absent
        counts[labels["agent"]] += count
        yield labels, rows
    if warn:
        warn_of_missing(values, "runs", {name: (absent, counts[name]) for name, absent in missing.items()})


def warn_of_missing(values: xr.DataArray, what: str, counts: Mapping[str, tuple[int, int]]) -> None:
    """Say how many runs or pairs are left out, given for each name the number that are missing and that of all."""
    if listed := [f"{absent:,} of {count:,} for {name}" for name, (absent, count) in counts.items() if absent]:
        cause = "" if PLAYED in values.coords else " A run with no number at all was not played, or failed at once."
        shown = ", ".join(listed[:8]) + (f", and some for {len(listed) - 8:,} more" if listed[8:] else "")
        warnings.warn(f"missing {what} are left out: {shown}.{cause}", RsjaxWarning, stacklevel=4)


def bootstrap(rows: np.ndarray, statistic: Callable[[np.ndarray], Any] = np.asarray, *, seed: int = 0) -> Any:
    """A statistic of the mean of `rows`, and its 95% percentile interval from 2,000 resamples of the rows.

    The statistic maps [..., columns] to any shape with the same leading axes. One row gives no interval: NaN.
    """
    count, value = len(rows), statistic(rows.mean(0) if len(rows) else np.full(rows.shape[1:], np.nan))
    if count < 2:
        return value, value * np.nan, value * np.nan

    def of_resamples(picks: np.ndarray, axis: int) -> np.ndarray:
        # Resampling row numbers, and counting them, makes the means one matrix product.
        counts = np.apply_along_axis(np.bincount, axis, picks, minlength=count)
        return np.moveaxis(statistic(counts @ rows / count), 0, -1)

    return value, *_interval([np.arange(count)], of_resamples, seed)


def bootstrap_columns(columns: list[np.ndarray], statistic: Callable[[np.ndarray], Any], *, seed: int = 0) -> Any:
    """`bootstrap`, given the columns. Those of one length are resampled together, and others each alone."""
    if len(set(map(len, columns))) == 1:
        return bootstrap(np.stack(columns, 1), statistic, seed=seed)

    def of_resamples(*picks: np.ndarray, axis: int) -> np.ndarray:
        return statistic(np.stack([values.mean(axis) for values in picks], -1))

    interval = _interval(columns, of_resamples, seed) if min(map(len, columns)) > 1 else (np.nan, np.nan)
    return of_resamples(*columns, axis=0), *interval


def _interval(data: list[np.ndarray], statistic: Callable[..., np.ndarray], seed: int) -> Any:
    batch = max(1, _WEIGHTS_AT_ONCE // sum(map(len, data)))
    options = {"n_resamples": _RESAMPLES, "batch": batch, "method": "percentile", "rng": np.random.default_rng(seed)}
    with warnings.catch_warnings(action="ignore", category=scipy.stats.DegenerateDataWarning):  # NaN stays NaN.
        return scipy.stats.bootstrap(data, statistic, **options).confidence_interval


def is_bracketed(results: xr.Dataset) -> xr.DataArray:
    """For each problem and risk measure, whether the planner only brackets the optimum."""
    lower, upper = _part(results, "optimum_lower"), _part(results, "optimum_upper")
    return (lower.notnull() | upper.notnull()) & ~(upper - lower <= 1e-9 * (1 + abs(lower)))
