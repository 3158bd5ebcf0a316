"""A sweep's inputs, checked and in one form."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import xarray as xr

from rsjax.agents import Agent
from rsjax.bellman.planning import single_risk
from rsjax.core import InputError, TooLargeError, check_choice, check_count
from rsjax.core.checks import short_list
from rsjax.core.numerics import new_views
from rsjax.mdp import MDP, Problem, ProblemLike, as_problem
from rsjax.mdp.unrounded import for_learners
from rsjax.risk import RiskMeasure, parse
from rsjax.sweep.request.grid import AgentEntry, Grid, count_settings, expand, plain, shared_entry
from rsjax.sweep.request.problem_grid import count_instances, variants_of
from rsjax.sweep.request.record import Record, count_recorded, recorded_episodes
from rsjax.sweep.request.reference import Reference, given_optima

Problems = ProblemLike | Mapping[str, ProblemLike]
Agents = Agent | Grid | Mapping[str, Agent | Grid]
Risks = RiskMeasure | str | Sequence[RiskMeasure | str]

MOST_RUNS = 10**7
_SPLIT = "Split the sweep by seeds."
_SAMPLED_POINTS = 20  # The default number of records where each costs a Monte Carlo score.


@dataclasses.dataclass(frozen=True)
class Choices:
    """What tuning has chosen, and the scores from which it chose."""

    rows: np.ndarray  # [labels, problems, risks], the entry that is played.
    record: xr.Dataset


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything that decides a sweep's numbers."""

    problems: dict[str, Problem]  # By label, each as `for_learners` gives it.
    originals: list[Problem]  # The same problems, as the user gave them.
    labelled: bool  # Whether the problems came as a mapping. Each then has its own draws.
    entries: list[AgentEntry]
    risks: list[RiskMeasure]
    episodes: int
    seeds: list[int]
    record: Record
    dtype: str
    rollouts: int
    block_size: int | None
    given_optima: np.ndarray  # [problems, risks], the user's references for problems with no table, or NaN.
    grid_optima: bool  # Whether the others are taken from a grid, where a problem has one.
    variants: list[dict[str, Any]]  # Each problem's swept parameters, if the problems came as a `ProblemGrid`.
    instances: int  # How many instances that grid has of each variant, or 0.
    choices: Choices | None = None  # If given, only these entries are played, and the results have one for each label.

    @classmethod
    def of(
        cls,
        problems: Problems,
        agents: Agents,
        risks: Risks,
        episodes: int,
        seeds: int | Iterable[int],
        record: Record = None,
        dtype: Any = "float32",
        rollouts: int = 1000,
        block_size: int | None = None,
        name: str = "problem",
        reference: Reference = None,
    ) -> Self:
        """Check the arguments of `rsjax.run`. `name` labels a problem that is given alone."""
        episodes = check_count("episodes", episodes, at_most=10**9)
        listed = [risks] if isinstance(risks, str) or not np.iterable(risks) else list(risks)
        measures = [_one_measure(risk) for risk in listed]
        given = problems if isinstance(problems, Mapping) else {name: problems}
        record = dict(record) if isinstance(record, Mapping) else plain(record)
        count_recorded(record, episodes)
        rollouts = check_count("rollouts", rollouts, at_least=10)
        block_size = None if block_size is None else check_count("block_size", block_size)
        check_choice("dtype", dtype := getattr(dtype, "__name__", str(dtype)), ["float32", "float64"])
        seeds = checked_seeds(seeds, cells=len(given) * count_settings(agents) * len(measures))
        entries = expand(agents)
        _distinct("risk", [measure.spec for measure in measures])
        _distinct("agents", [entry.name for entry in entries])
        _distinct("problems", [str(label) for label in given])
        ready = {str(label): new_views(as_problem(problem)) for label, problem in given.items()}
        return cls(
            problems={label: for_learners(problem) for label, problem in ready.items()},
            originals=list(ready.values()),
            labelled=isinstance(problems, Mapping),
            entries=entries,
            risks=new_views(measures),
            episodes=episodes,
            seeds=seeds,
            record=record,
            dtype=dtype,
            rollouts=rollouts,
            block_size=block_size,
            given_optima=given_optima(reference, ready, measures),
            grid_optima=reference is not False,
            variants=variants_of(problems),
            instances=count_instances(problems),
        )

    @functools.cached_property
    def points(self) -> np.ndarray:
        """The recorded episodes."""
        return recorded_episodes(self.record, self.episodes, default_points=self._default_points)

    @functools.cached_property
    def num_points(self) -> int:
        """How many episodes are recorded, without listing them."""
        return count_recorded(self.record, self.episodes, default_points=self._default_points)

    @property
    def _default_points(self) -> int:
        return 200 if all(isinstance(problem.mdp, MDP) for problem in self.originals) else _SAMPLED_POINTS

    @functools.cached_property
    def seed_set(self) -> frozenset[int]:
        """The seeds, for look-up."""
        return frozenset(self.seeds)

    @functools.cached_property
    def rows_by_label(self) -> dict[str, list[int]]:
        """The positions in `entries` of each agent's settings."""
        rows: dict[str, list[int]] = {}
        for row, entry in enumerate(self.entries):
            rows.setdefault(entry.label, []).append(row)
        return rows

    @functools.cached_property
    def reported(self) -> list[AgentEntry]:
        """The agents of the results."""
        if self.choices is None:
            return self.entries
        return [shared_entry([self.entries[row] for row in rows]) for rows in self.rows_by_label.values()]

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """[agents, problems, risks], the entry that is played for each cell of the results."""
        if self.choices is not None:
            return self.choices.rows
        return np.broadcast_to(np.arange(len(self.entries))[:, None, None], self.shape[:3])

    @functools.cached_property
    def reported_as(self) -> list[int]:
        """For each entry, the agent of the results that it belongs to."""
        if self.choices is None:
            return list(range(len(self.entries)))
        return [agent for agent, rows in enumerate(self.rows_by_label.values()) for _ in rows]

    def plays(self, row: int, problem: int, risk: int) -> bool:
        """Whether this entry is played on this problem, under this risk measure."""
        return self.choices is None or self.rows[self.reported_as[row], problem, risk] == row

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The number of agents, problems, risk measures and seeds in the results."""
        return len(self.reported), len(self.problems), len(self.risks), len(self.seeds)


def _one_measure(risk: RiskMeasure | str) -> RiskMeasure:
    measure = parse(risk)
    try:
        return single_risk(measure)
    except InputError as error:
        raise InputError(f"{error} A sweep takes a list of measures.") from None


def checked_seeds(seeds: Any, cells: int, name: str = "seeds", first: int = 0) -> list[int]:
    """The seeds as a list, where a count starts at `first`. Too many runs are refused before any seed is listed."""
    if isinstance(seeds, jax.Array) and jax.dtypes.issubdtype(seeds.dtype, jax.dtypes.prng_key):
        raise InputError(f"{name} holds PRNG keys; give a count or whole numbers. Seed n plays with jax.random.key(n).")
    if not np.iterable(seeds):
        seeds = range(first, first + check_count(name, plain(seeds), at_most=MOST_RUNS))
    if not isinstance(seeds, range) or seeds[MOST_RUNS:]:
        seeds = short_list(name, np.asarray(seeds) if isinstance(seeds, jax.Array) else seeds, MOST_RUNS, _SPLIT)
    if (runs := cells * len(seeds)) > MOST_RUNS:
        raise TooLargeError(f"this sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}. {_SPLIT}")
    if isinstance(seeds, range) and seeds:
        for seed in (seeds[0], seeds[-1]):
            check_count("a seed", seed, at_least=0)
        return list(seeds)
    listed = [check_count("a seed", plain(seed), at_least=0) for seed in seeds]
    _distinct(name, listed)
    return listed


def _distinct(what: str, names: Sequence[Any]) -> None:
    if not names:
        raise InputError(f"{what} is empty; give at least one.")
    values, counts = np.unique(names, return_counts=True)
    if counts.max() > 1:
        raise InputError(
            f"{what} lists {values[counts.argmax()].item()!r} more than once; remove or rename the repeat."
        )
