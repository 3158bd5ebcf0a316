"""Summaries with seeded 95% bootstrap intervals.

Each function takes `over`: "seed" gives a row for each problem, and "problem" pools the problems and resamples them,
each as its mean over seeds. The default is "problem" for the instances of a configuration file, and else "seed".
Problems are pooled within each `variant`. The column `note` is empty if the agent optimised the row's risk measure, and
else says what it optimised.

Two kinds of column appear only where they say something. `regret_error` or `exponent_error` is the most by which a
row's figure can differ from the one that exact regrets would give, or NaN if there is no bound. It is no part of the
interval. `rounding_step` is the spacing to which the rewards were rounded, or the largest among pooled problems.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from rsjax.analysis.results import REGRET, UNKNOWN, VALUE, first_few, mismatch, named, resolutions, texts, values_at
from rsjax.analysis.samples import NONE_PLAYED, Cell, Runs, Series, bootstrap, series
from rsjax.core import InputError
from rsjax.sweep.results_file import CHOSEN, GAP, NOTHING, OPTIMUM, REGRET_ERROR, ROUNDING_STEP, UNIFORM_VALUE, is_tuned

EXPONENT_ERROR, ADVICE, TRY = "exponent_error", "advice", "; try "
TIE = 1e-12  # Relative to the values, a difference this small is rounding.
_MOST_FITTED_POINTS = 50

Row = dict[str, object]


def summary(
    results: xr.Dataset, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """The mean of `variable` (by default the regret) at the last episode, for each problem, risk and agent.

    With no table the default is `monte_carlo_gap` where there is a reference, and otherwise `monte_carlo_value`. For
    one seed, their interval is over its rollouts. `note` says what the agent optimised, if not the row's measure, and
    tuned results also give the settings `chosen`. Missing runs are left out with a warning. If an agent did no better
    than the uniform policy, or hardly, a column `advice` says so, and what to try.
    """
    runs, rows = Runs.of(results, variable, over).final(), []
    for cell in runs.cells():
        mean, low, high = (figure.item() for figure in runs.interval(cell, seed))
        figures = {"mean": mean, "low": low, "high": high, REGRET_ERROR: cell.errors.mean()}
        row = _row(results, cell, **figures, samples=len(cell.samples))
        if is_tuned(results):
            chosen = texts(results, CHOSEN, agent=cell.agent, problem=cell.problems, risk=cell.risk)
            row[CHOSEN] = "varies by problem" if len(chosen) > 1 else "".join(chosen)
        rows.append(row | {"note": cell.note, ADVICE: _advice(runs, cell, mean)})
    frame = _frame(rows)
    return frame if frame[ADVICE].any() else frame.drop(columns=ADVICE)


def _advice(runs: Runs, cell: Cell, mean: float) -> str:
    """What to try, if a cell's mean is no better than the uniform policy's figure, or better by under a tenth."""
    results = runs.results
    if UNIFORM_VALUE not in results or runs.name not in (REGRET, VALUE, GAP) or cell.note == f"optimises {NOTHING}":
        return ""

    def mean_of(name: str) -> float:
        return float(np.mean(values_at(results[name], problem=cell.problems, risk=cell.risk)))

    if runs.name == VALUE:
        share = float(mean <= mean_of(UNIFORM_VALUE))
    else:  # The distance from the optimum is positive, for costs too.
        best = mean_of("optimum_lower" if runs.name == REGRET else OPTIMUM)
        if not (gap := abs(best - mean_of(UNIFORM_VALUE))) > 1e-6 * abs(best) + TIE:  # It is itself optimal.
            return ""
        share = mean / gap / (runs.episodes[-1] if runs.name == REGRET else 1)
    tries = ["an agent for this measure"] if cell.note not in ("", UNKNOWN) else []
    tries += ['preset = "practical"'] if runs.name == REGRET and not results.attrs.get("preset") else []
    tries += ["a smaller bonus"] if runs.name == REGRET else ["other settings"]
    verdict = "no" if share >= 0.99 else "hardly"
    return f"{verdict} better than uniform{TRY}{', '.join(tries)} or more episodes" if share >= 0.9 else ""


def quarters(results: xr.Dataset, *, over: str | None = None, seed: int = 0) -> pd.DataFrame:
    """The mean regret of the `first` quarter of the episodes, that of the `last` with its interval, and their `ratio`.

    The ratio is near 1 for an agent that does not learn, and 0 for one that has ended at an optimal policy. Where a
    quarter ends between two recorded episodes, the regret is read from the straight line between them.
    """
    runs, rows = Runs.of(results, REGRET, over), []
    recorded = np.append(0, runs.episodes)
    after = np.searchsorted(recorded, ends := recorded[-1] * np.array([0.25, 0.75, 1]))
    if ((recorded[after] - recorded[after - 1] > ends[0]) & (recorded[after] != ends)).any():
        raise InputError("too few episodes were recorded to tell the quarters apart; run with the default record.")
    near = np.setdiff1d([after - 1, after], 0)
    at_ends = np.array([np.interp(ends, np.append(0, recorded[near]), row) for row in np.eye(len(near) + 1)[1:]])
    weights = at_ends @ [[1, 0], [0, -1], [0, 1]]  # From the regret at the episodes `near` to that of the two quarters.
    for cell in runs.with_data(runs.data.isel(episode=near - 1)).cells():
        (first, last), (_, low), (_, high) = bootstrap(cell.samples @ weights, seed=seed)
        figures = {"first": first, "last": last, "low": low, "high": high, "ratio": last / (first or np.nan)}
        error = (cell.errors.mean(0) @ weights).max()
        rows.append(_row(results, cell, **figures, regret_error=error, samples=len(cell.samples)) | {"note": cell.note})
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
    runs, rows = Runs.of(results, variable, over).final(), []
    first, second = _one_agent(results, first), _one_agent(results, second)
    ours, theirs = (runs.data.sel(agent=[name]).assign_coords(agent=[first]) for name in (first, second))
    pairs = ours.assign(value=ours.value.astype(float) - theirs.value, error=ours.error + theirs.error)
    pairs["played"] = ours.played & theirs.played
    if not pairs.played.any():
        raise InputError(f"{first} and {second} share no problem, risk measure and seed; run them with the same ones.")
    for cell in runs.with_data(pairs).cells(f"pairs with {second}"):
        mean, low, high = (figure.item() for figure in bootstrap(cell.samples, seed=seed))
        share = np.nan if np.isnan(mean) else np.mean((cell.samples < 0) & ~within_error(cell.samples, cell.errors))
        figures = {"difference": mean, "low": low, "high": high, REGRET_ERROR: cell.errors.mean(), "share_lower": share}
        notes = ["the difference is within the regret error"] if within_error(mean, cell.errors.mean()) else []
        for name in (first, second):
            if words := mismatch(results, name, cell.risk):
                notes.append(f"the objective of {name} is unknown" if words == UNKNOWN else f"{name} {words}")
        row = _row(results, cell, **figures, samples=len(cell.samples))
        rows.append(row | {"first": first, "second": second, "note": "; ".join(notes)})
    return _frame(rows).drop(columns="agent")


def _one_agent(results: xr.Dataset, name: str) -> str:
    found = [name] if name in values_at(results.agent) else named(results, "agent", [name])
    if len(found) > 1:
        raise InputError(f"{name!r} has {len(found)} settings; name one of them: {first_few(found, 30)}.")
    return found[0]


def within_error(margin: ArrayLike, error: ArrayLike) -> np.ndarray:
    """Whether the error of a difference could account for it. An error of 0 or NaN accounts for nothing."""
    return np.greater(error, 0) & (np.abs(margin) <= np.multiply(error, 1 + TIE))


def exponent(results: xr.Dataset, *, first: int | None = None, over: str | None = None, seed: int = 0) -> pd.DataFrame:
    """The slope of log mean regret on log episode: ½ for √K, 1 for no learning. It is NaN where regret is 0.

    The fit uses up to 50 recorded episodes, evenly spaced in the logarithm, from `first` (by default a tenth of the
    run) to the last.
    """
    runs = Runs.of(results, REGRET, over)
    recorded, rows, inexact = runs.episodes, [], False
    first = max(recorded[-1] // 10, 1) if first is None else first
    if (recorded >= max(first, 1)).sum() < 2 or first < 1:
        raise InputError(f"first is {first}, which leaves fewer than two recorded episodes to fit; lower it.")
    targets = np.geomspace(first, recorded[-1], _MOST_FITTED_POINTS)
    chosen = np.unique(np.minimum(np.searchsorted(recorded, targets - 1e-6), len(recorded) - 1))
    for cell in runs.with_data(runs.data.isel(episode=chosen)).cells():
        fit = _power_law(recorded[chosen], [cell.samples], cell.errors.mean(0), seed)
        rows.append(_row(results, cell, **fit, samples=len(cell.samples)) | {"note": cell.note})
        inexact |= bool((cell.errors > 0).any())
    return _frame(rows, EXPONENT_ERROR, inexact)


def scaling(
    results: xr.Dataset, coordinate: str, *, variable: str | None = None, over: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """The slope of the log of the mean final value on the log of a swept number, such as the horizon or a bonus.

    There is a row for each problem, risk and agent, named without that setting. The fit uses the coordinate's positive
    values, and `points` counts them. The exponent is NaN if there are fewer than two, or if a mean is not positive.
    `samples` is the least number at any point.
    """
    return fit_series(results, series(Runs.of(results, variable, over), coordinate), seed)


def fit_series(results: xr.Dataset, found: Sequence[Series], seed: int = 0) -> pd.DataFrame:
    """`scaling`, with a row for each of these series."""
    rows = []
    for each in found:
        cells = [cell for cell, at in zip(each.cells, each.x, strict=True) if at > 0]
        groups = [cell.samples for cell in cells]
        if len(set(map(len, groups))) == 1:  # The points have the same seeds, so they are resampled together.
            groups = [np.hstack(groups)]
        fit = _power_law([at for at in each.x if at > 0], groups, [cell.errors.mean() for cell in cells], seed)
        counts = {"samples": min(len(cell.samples) for cell in each.cells), "points": len(cells)}
        rows.append(_row(results, each, **fit, **counts) | {"note": each.note})
    return _frame(rows, EXPONENT_ERROR, any((cell.errors > 0).any() for each in found for cell in each.cells))


def _power_law(x: ArrayLike, groups: list[np.ndarray], errors: ArrayLike, seed: int) -> Row:
    """The least-squares slope of the log means of the `groups`' columns on log `x`, with its interval.

    Its error is the most by which it moves if each mean moves within its own, or NaN if a mean could be 0.
    """
    columns = "exponent", "low", "high", EXPONENT_ERROR
    if np.size(x) < 2:
        return dict.fromkeys(columns, np.nan)
    centred = np.log(x) - np.log(x).mean()

    def slope(means: np.ndarray) -> np.ndarray:
        logs = np.log(np.where(means > 0, means, np.nan))
        return (logs - logs[..., :1]) @ centred / (centred @ centred)  # Equal means then give exactly 0.

    means, tilt = np.concatenate([rows.mean(0) for rows in groups]), errors * np.sign(centred)
    fitted, *extremes = slope(np.array([means, means + tilt, means - tilt]))
    error = np.abs(extremes - fitted).max() if np.any(errors) else 0.0
    return dict(zip(columns, [*bootstrap(groups[0], slope, *groups[1:], seed=seed), error], strict=True))


def _row(results: xr.Dataset, cell: Cell | Series, **figures: object) -> Row:
    step = max(resolutions(results, cell.problems).values(), default=np.nan)
    return {"problem": cell.problem, "risk": cell.risk, "agent": cell.agent, **figures, ROUNDING_STEP: step}


def _frame(rows: list[Row], error: str = REGRET_ERROR, inexact: bool = False) -> pd.DataFrame:
    """The rows, without the columns that say nothing. If the regrets are `inexact`, even an error of NaN is kept."""
    if not rows:
        raise InputError(NONE_PLAYED)
    frame = pd.DataFrame(rows)
    idle = [name for name in [ROUNDING_STEP, *[error] * (not inexact)] if not (frame[name] > 0).any()]
    return frame.drop(columns=idle)
