"""Results as independent samples, read one cell at a time, and bootstrap intervals over them."""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from rsjax.analysis.results import PLAYED, REGRET, VALUE, first_few, mismatch, numeric_coordinates, played, select
from rsjax.core import InputError, RsjaxWarning, check_choice, unknown
from rsjax.sweep.results_file import GAP, REGRET_ERROR

POOLED = "all"  # The problem's label where problems are the samples, and no parameter of theirs is swept.
NONE_PLAYED = "none of the selected runs was played; select other agents, problems or risk measures."
SAMPLED = VALUE, "monte_carlo_lower", "monte_carlo_upper"
_RESAMPLES, _DRAWS_AT_ONCE = 2000, 4 * 10**6


class Cell(NamedTuple):
    """The runs of one agent under one risk measure, on one problem or on one pool of problems."""

    problem: str  # The name of the problem, or of the pool.
    risk: str
    agent: str
    problems: list[str]  # Those in the pool.
    samples: np.ndarray  # [samples, episodes]. Over problems, a sample is a mean over seeds.
    errors: np.ndarray  # The most by which each sample can be off, or NaN if there is no bound.
    note: str  # The agent's `mismatch`.


@dataclasses.dataclass(frozen=True)
class Runs:
    """One variable of some results, and how its runs become samples. Every report and picture starts from this.

    Attributes:
        results: What it was taken from.
        name: The variable's name.
        unit: What one sample is: a "seed" or a "problem".
        data: The variable as `value`, still lazy, with its `error` if it is a regret that has one. `played` says which
            runs exist, and the coordinate `pool` which problems are reported together.
    """

    results: xr.Dataset
    name: str
    unit: str
    data: xr.Dataset

    @classmethod
    def of(cls, results: xr.Dataset, variable: str | None = None, over: str | None = None) -> Self:
        """The runs that a user's arguments ask for. The instances of a generator are the samples by default."""
        values = select(results, variable)
        default = "problem" if results.attrs.get("instances") and values.sizes["problem"] > 1 else "seed"
        check_choice("over", unit := default if over is None else over, ["seed", "problem"])
        pools = values.problem if unit == "seed" else values.coords.get("variant", xr.DataArray(""))
        pools = [str(name) or POOLED for name in np.broadcast_to(pools, values.sizes["problem"])]
        exists = played(values)
        if PLAYED not in results.coords:  # Users may have joined results with xarray, which fills the gaps with NaN.
            blank = values.variable[..., [0, -1]].isnull().all("episode")
            exists = exists.copy(data=~blank | blank.all("seed"))
        data = {"value": values.variable, "played": exists}
        if values.name == REGRET and REGRET_ERROR in results.data_vars:
            data["error"] = select(results, REGRET_ERROR).variable
        labels = {"episode": values.episode.values, "pool": ("problem", pools)}
        return cls(results, str(values.name), unit, xr.Dataset(data, labels))

    def with_data(self, data: xr.Dataset) -> Self:
        """The same variable with other `data`, such as a selection of its own."""
        return dataclasses.replace(self, data=data)

    def final(self) -> Self:
        """The last episode alone, in memory. It always has an `error`."""
        last = self.data.isel(episode=[-1]).compute()
        return self.with_data(last if "error" in last else last.assign(error=xr.zeros_like(last.value, float)))

    @property
    def episodes(self) -> np.ndarray:
        """The episodes that are selected."""
        return self.data.episode.values

    def pools(self) -> dict[str, list[str]]:
        """The problems in each pool. Over seeds, each problem is a pool of its own."""
        pools: dict[str, list[str]] = {}
        for pool, problem in zip(self.data.pool.values.tolist(), self.data.problem.values.tolist(), strict=True):
            pools.setdefault(pool, []).append(problem)
        return pools

    def cells(self, missing: str | None = "runs") -> Iterator[Cell]:
        """Each cell that has a run, by pool, risk and agent. A warning counts the `missing` ones, unless it is None."""
        if missing:
            warn_of_missing(self.results, self.data.played, missing)
        exists, indexes = self.data.played.values, self.data.indexes

        def samples(name: str, runs: list[tuple[int, int, int]]) -> np.ndarray:
            kept = (self.data.variables[name][at].values[exists[at]] for at in runs)
            found = np.concatenate([rows.mean(0, keepdims=True) if self.unit == "problem" else rows for rows in kept])
            return np.where(np.isinf(found), np.nan, found) if name == "error" or self.name == REGRET_ERROR else found

        for pool, problems in self.pools().items():
            members = indexes["problem"].get_indexer(problems)
            for (r, risk), (a, agent) in itertools.product(enumerate(indexes["risk"]), enumerate(indexes["agent"])):
                if runs := [(a, p, r) for p in members if exists[a, p, r].any()]:
                    values = samples("value", runs)
                    errors = samples("error", runs) if "error" in self.data else np.zeros(values.shape)
                    yield Cell(pool, risk, agent, problems, values, errors, mismatch(self.results, agent, risk))

    def interval(self, cell: Cell, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A cell's mean at each episode, and the ends of its 95% interval."""
        mean, low, high = bootstrap(cell.samples, seed=seed)
        if self.has_rollout_interval(cell):
            run = {"problem": cell.problem, "risk": cell.risk, "agent": cell.agent, "episode": self.episodes}
            value, low, high = (select(self.results, name).sel(run).values[0] for name in SAMPLED)
            low, high = (mean + value - high, mean + value - low) if self.name == GAP else (low, high)
        return mean, low, high

    def has_rollout_interval(self, cell: Cell) -> bool:
        """Whether this is one run's Monte Carlo value or gap. The spread of several includes that of their rollouts."""
        alone = self.data.sizes["seed"] == 1 and cell.problems == [cell.problem]
        return alone and self.name in (VALUE, GAP) and set(SAMPLED) <= set(self.results)


def warn_of_missing(results: xr.Dataset, exists: xr.DataArray, what: str) -> None:
    """Say how many runs or pairs of each agent are left out."""
    agents = zip(exists.agent.values, exists.values, strict=True)
    if counts := [f"{(~own).sum():,} of {own.size:,} for {agent}" for agent, own in agents if not own.all()]:
        cause = "" if PLAYED in results.coords else " A run with no number at all was not played, or failed at once."
        warnings.warn(f"missing {what} are left out: {first_few(counts, 8)}.{cause}", RsjaxWarning, stacklevel=4)


def bootstrap(
    rows: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray] = np.asarray, *others: np.ndarray, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A statistic of the mean of some rows, and the ends of its 95% percentile interval from 2,000 resamples.

    The statistic maps [..., columns] to any shape with the same leading axes. `others` are further columns, whose rows
    are resampled independently. One row gives no interval: NaN.
    """
    groups = rows, *others
    value = statistic(np.concatenate([rows.mean(0, keepdims=True) for rows in groups], -1))[0]
    if min(map(len, groups)) < 2:
        return value, value * np.nan, value * np.nan
    generator, batch = np.random.default_rng(seed), max(1, _DRAWS_AT_ONCE // sum(map(len, groups)))

    def means(rows: np.ndarray, resamples: int) -> np.ndarray:
        # Counting how often each row is drawn makes the means one matrix product.
        draws = generator.integers(len(rows), size=(resamples, len(rows))) + len(rows) * np.arange(resamples)[:, None]
        return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape) @ rows / len(rows)

    sizes = np.diff([*range(0, _RESAMPLES, batch), _RESAMPLES])
    resampled = [statistic(np.concatenate([means(rows, size) for rows in groups], -1)) for size in sizes]
    low, high = np.quantile(np.concatenate(resampled), [0.025, 0.975], axis=0)
    return value, low, high


class Series(NamedTuple):
    """The cells, at the last episode, that differ only in one swept setting."""

    problem: str  # Like the agent, it is named without that setting.
    risk: str
    agent: str
    setting: str
    x: Sequence[float]  # The setting's values, in increasing order.
    cells: Sequence[Cell]

    @property
    def note(self) -> str:
        """What the agent optimised, if not the risk measure."""
        notes = {cell.note for cell in self.cells}
        return notes.pop() if len(notes) == 1 else f"its objective varies with {self.setting}"

    @property
    def problems(self) -> list[str]:
        """All that the samples are from."""
        return [name for cell in self.cells for name in cell.problems]


def series(runs: Runs, coordinate: str) -> list[Series]:
    """The final values along a coordinate, for each problem, risk and agent. Those that lack it are left out."""
    if coordinate not in (choices := numeric_coordinates(runs.results)):
        error = unknown("numeric coordinate", coordinate, choices)
        raise error if choices else InputError(f"{error} Sweep the horizon, or a number of the problem or an agent.")
    dimension, data = choices[coordinate], runs.final().data
    x = runs.results[coordinate].values.astype(float)
    entries = dict(zip(data[dimension].values, zip(_groups(runs, coordinate, dimension), x, strict=True), strict=True))
    if dimension == runs.unit:  # Problems that differ in the coordinate are never pooled.
        data.coords["pool"] = "problem", [f"{pool},{at}" for pool, at in zip(data.pool.values, x, strict=True)]
    points: dict[tuple[str, str, str], dict[float, Cell]] = {}
    for cell in runs.with_data(data.isel({dimension: np.isfinite(x)})).cells():
        group, at = entries[cell.agent if dimension == "agent" else cell.problems[0]]
        if points.setdefault(cell._replace(**{dimension: group})[:3], {}).setdefault(at, cell) is not cell:
            advice = "select one of each" + ', or pass over="problem"' * (dimension == "problem")
            raise InputError(f"several {dimension}s of {group!r} have {coordinate} = {at:g}; {advice}.")
    orders = [list(dict.fromkeys(names)) for names in zip(*points, strict=True)]
    keys = sorted(points, key=lambda key: list(map(list.index, orders, key)))
    return [Series(*k, coordinate, sorted(points[k]), [points[k][at] for at in sorted(points[k])]) for k in keys]


def _groups(runs: Runs, coordinate: str, dimension: str) -> list[str]:
    """The name of each agent, problem or pool without this coordinate's setting."""
    names = runs.data["pool" if dimension == runs.unit else dimension].values.tolist()
    setting = re.compile(rf"(?:^|(?<=[\[,])){re.escape(coordinate.removeprefix(f'{dimension}_'))}=[^,\]]*,?")
    if any(map(setting.search, names)):
        return [setting.sub("", name).replace(",]", "]").removesuffix("[]").rstrip(",") or POOLED for name in names]
    labelled = dimension == "agent" and "label" in runs.results.coords  # The user has assigned the coordinate.
    return runs.results.label.values.tolist() if labelled else [POOLED] * len(names)
