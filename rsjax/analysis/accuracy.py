"""How far a regret can be from the true one, and whether it is that of a rounded problem.

Results may lack `regret_error` and `rounding_step`. Their regret then counts as exact.
"""

import decimal
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import xarray as xr

from rsjax.analysis.samples import samples, select
from rsjax.sweep.names import REGRET_ERROR, ROUNDING_STEP

_MOST_NAMED = 3


def errors_beside(results: xr.Dataset, values: xr.DataArray) -> xr.DataArray | None:
    """The `regret_error` of the same runs and episodes as `values`, still lazy, if these are regrets that have one."""
    if values.name != "cumulative_regret" or REGRET_ERROR not in results.data_vars:
        return None
    return select(results, REGRET_ERROR).sel({name: values[name].values for name in ("agent", "problem", "episode")})


def mean_errors(results: xr.Dataset, values: xr.DataArray, unit: str) -> dict[tuple[str, ...], np.ndarray]:
    """By problem, risk and agent, the most by which the mean of `values` can be off at each episode.

    It is NaN where there is no bound. It is 0 for a variable other than the regret.
    """
    errors, exact = errors_beside(results, values), np.zeros(values.sizes["episode"])
    found = () if errors is None else samples(errors, unit, warn=False)
    return defaultdict(lambda: exact, {tuple(labels.values()): rows.mean(0) for labels, rows in found if len(rows)})


def at_most(error: float) -> str:
    """A bound to two significant digits. It is rounded up, so that it stays a bound.

    >>> at_most(0.3), at_most(12.01)
    ('0.3', '13')
    """
    return f"{float(decimal.Context(2, decimal.ROUND_CEILING).create_decimal(f'{error:.12g}')):g}"


def resolutions(results: xr.Dataset, problems: Iterable[str]) -> dict[str, float]:
    """The spacing to which the rewards were rounded, for those of the problems that have one."""
    if ROUNDING_STEP not in results.data_vars:
        return {}
    steps = dict(zip(np.ravel(results.problem).tolist(), np.ravel(results[ROUNDING_STEP]).tolist(), strict=True))
    return {str(name): steps[name] for name in problems if steps[name] > 0}


def rounding(results: xr.Dataset, problems: Iterable[str]) -> str:
    """Words such as "rewards rounded to multiples of 0.5", which name the problems if these differ. Or nothing."""
    by_step: dict[float, list[str]] = {}
    for name, step in resolutions(results, problems := list(dict.fromkeys(problems))).items():
        by_step.setdefault(step, []).append(name)
    if len(by_step) > _MOST_NAMED:
        return f"rewards rounded to multiples of a number from {min(by_step):.7g} to {max(by_step):.7g}, by problem"
    clauses = [f"of {step:.7g}" + f" on {_some(own)}" * (own != problems) for step, own in by_step.items()]
    return f"rewards rounded to multiples {', and '.join(clauses)}" if clauses else ""


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
