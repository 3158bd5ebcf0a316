"""The arguments that decide a sweep's numbers, checked and in one form."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypeAlias

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from rsjax.bellman.planners import single_risk
from rsjax.core import InputError, TooLargeError, check_choice, check_count, check_flag, check_number, unknown
from rsjax.core.checks import short_list
from rsjax.core.numerics import new_views
from rsjax.core.user_code import is_built_in
from rsjax.envs.grid import GridEnvironment, tau_of
from rsjax.mdp import ProblemLike, as_problem
from rsjax.mdp.unrounded import for_learners
from rsjax.risk import RiskMeasure, parse
from rsjax.sweep.grids import NOT_TRACEABLE, Agents, ProblemGrid, agent_grids, entries_of, plain

Problems = ProblemLike | Mapping[str, ProblemLike]
Risks = RiskMeasure | str | Sequence[RiskMeasure | str]
Record: TypeAlias = int | str | Mapping[str, int] | None
Reference = float | bool | Mapping[str, float] | Mapping[str, Mapping[str, float]] | None

MOST_EPISODES, _MOST_RUNS, _MOST_POINTS, _MOST_LOG_POINTS = 10**9, 10**7, 10**8, 10**6
_SPLIT = "Split the sweep by seeds."
_POINTS, _SAMPLED_POINTS = 200, 20  # The default numbers of records. With no table, each costs a Monte Carlo score.
_MOST_GRID_SECONDS = 10  # By the grid's own estimate, so that the machine's speed does not decide what is recorded.


class Request:
    """The arguments of `rsjax.run` that decide its numbers. `name` labels a problem that is given alone."""

    def __init__(
        self,
        problems: Problems,
        agents: Agents,
        risks: Risks,
        episodes: int,
        seeds: int | Iterable[int],
        record: Record = None,
        dtype: object = "float32",
        rollouts: int = 1000,
        block_size: int | None = None,
        reference: Reference = None,
        same_code: bool = False,
        name: str = "problem",
    ) -> None:
        with jax.core.eval_context():
            outside = get_opaque_trace_state()
        if get_opaque_trace_state() != outside:
            raise InputError(NOT_TRACEABLE)
        self.episodes = check_count("episodes", episodes, at_most=MOST_EPISODES)
        self.record = dict(record) if isinstance(record, Mapping) else plain(record)
        earlier_points(self.record, self.episodes)
        self.dtype = getattr(dtype, "__name__", str(dtype))
        check_choice("dtype", self.dtype, ["float32", "float64"])
        self.rollouts = check_count("rollouts", rollouts, at_least=10)
        self.block_size = None if block_size is None else check_count("block_size", block_size)
        check_flag("same_code", same_code)
        self.same_code = same_code
        listed = [risks] if isinstance(risks, str) or not np.iterable(risks) else list(risks)
        self.risks: list[RiskMeasure] = new_views([_one_measure(risk) for risk in listed])
        self.labelled = isinstance(problems, Mapping)  # Each problem then has its own draws.
        given, grids = problems if isinstance(problems, Mapping) else {name: problems}, agent_grids(agents)
        settings = sum(math.prod(map(len, grid.values.values())) for _, grid in grids)
        self.seeds = checked_seeds(seeds, cells=len(given) * settings * len(self.risks))
        self.entries = [entry for label, grid in grids for entry in entries_of(label, grid)]
        _check_distinct("risk", [risk.spec for risk in self.risks])
        _check_distinct("agents", [entry.name for entry in self.entries])
        _check_distinct("problems", [str(label) for label in given])
        self.originals = [new_views(as_problem(problem)) for problem in given.values()]  # As the user gave them.
        self.problems = dict(
            zip(map(str, given), map(for_learners, self.originals), strict=True)
        )  # As they are played.
        self.variants, self.instances = problems._variants() if isinstance(problems, ProblemGrid) else ([], 0)
        self.given_optima, self.grid_optima = self._given_optima(reference), reference is not False

    of = classmethod(lambda cls, *arguments, **named: cls(*arguments, **named))  # OLD: use Request(...)

    def varied(self, **changes: object) -> Self:
        """A copy with other values, already checked, for some attributes."""
        vars(other := copy.copy(self)).update(changes)
        return other

    @property
    def points(self) -> np.ndarray:
        """The recorded episodes, from 1, ending with the last."""
        return np.fromiter(itertools.chain(self._earlier_points, [self.episodes]), np.int64, self.num_points)

    @property
    def num_points(self) -> int:
        """How many episodes are recorded, without listing them."""
        return len(self._earlier_points) + 1

    @property
    def _earlier_points(self) -> Sequence[int]:
        sampled = any(problem.table is None for problem in self.originals)
        return earlier_points(self.record, self.episodes, _SAMPLED_POINTS if sampled else _POINTS)

    def references(self) -> tuple[np.ndarray, np.ndarray]:
        """[problems, risks] each: the best value of a problem with no table or NaN, and "given", "grid" or ""."""
        optima = self.given_optima.copy()
        sources = np.where(np.isnan(optima), "", "given")
        for cell in map(tuple, np.argwhere(np.isnan(optima) & self.grid_optima)):
            env, risk = self.originals[cell[0]].mdp, self.risks[cell[1]]
            # A subclass may have changed the rules that the grid assumes.
            has_grid = isinstance(env, GridEnvironment) and is_built_in(type(env))
            if has_grid and tau_of(risk) and env._size(env._spacings[1]).seconds <= _MOST_GRID_SECONDS:
                with contextlib.suppress(TooLargeError):
                    optima[cell], sources[cell] = env.optimum(risk), "grid"
        return optima, sources

    def _given_optima(self, reference: Reference) -> np.ndarray:
        """[problems, risks], the values in `reference`, and NaN where it has none."""
        labels, specs = list(self.problems), [risk.spec for risk in self.risks]
        optima = np.full((len(labels), len(specs)), np.nan)
        if reference is None or reference is False:
            return optima
        items = reference.items() if isinstance(reference, Mapping) else {}.items()
        by_problem = any(str(key) in self.problems or isinstance(value, Mapping) for key, value in items)
        if not by_problem and len(labels) > 1:
            raise InputError("reference is for one problem, and the sweep has several; map each label to its own.")
        for label, values in items if by_problem else [(labels[0], reference)]:
            if (label := str(label)) not in self.problems:
                raise unknown("problem in reference", label, labels)
            if self.problems[label].table is not None:
                raise InputError(
                    f"{label!r} has a table, so its optimum is planned exactly; leave it out of reference."
                )
            if not isinstance(values, Mapping) and len(specs) > 1:
                raise InputError(
                    f"reference is {values!r}, and the sweep has {len(specs)} risk measures; map each SPEC, such as "
                    f"{specs[0]!r}, to its best value."
                )
            for risk, value in values.items() if isinstance(values, Mapping) else [(specs[0], values)]:
                if (spec := risk if risk in specs else parse(risk).spec) not in specs:
                    raise unknown("risk measure in reference", spec, specs)
                check_number("reference", value, hint="It is the best value that any policy reaches.")
                optima[labels.index(label), specs.index(spec)] = value
        return optima


def earlier_points(record: object, episodes: int, most_by_default: int = _POINTS) -> Sequence[int]:
    """The episodes that are recorded before the last.

    The automatic choices are nested: a longer sweep's points are among those of a shorter one, as far as that went. A
    finished sweep can therefore be extended to exactly the results of an unbroken one.

    >>> list(earlier_points(4, 10)), earlier_points({"log": 5}, 10)
    ([4, 8], [1, 2, 4, 8])
    """
    if isinstance(record, Mapping) and set(record) == {"log"}:
        if episodes > check_count("record.log", record["log"], at_least=2):
            return _logarithmic(
                check_count("record.log", record["log"], at_least=2, at_most=_MOST_LOG_POINTS), episodes
            )
        stride = 1
    elif record is None:
        strides = (digit * 10**power for power in itertools.count() for digit in (1, 5))
        stride = next(stride for stride in strides if episodes <= stride * most_by_default)
    elif isinstance(record, str) and record == "all":
        stride = 1
    elif np.iterable(record):
        raise InputError(f'record is {record!r}; give a stride, "all", or a number of points as {{log = 200}}.')
    else:
        stride = check_count("record", record)
    if len(points := range(stride, episodes, stride)) >= _MOST_POINTS:
        raise TooLargeError(
            f"record is {record!r}, which records {len(points) + 1:,} episodes of each run, and the limit is "
            f"{_MOST_POINTS:,}. Give a longer stride, or a number of points as {{log = 200}}."
        )
    return points


def _logarithmic(most: int, episodes: int) -> list[int]:
    """Fewer than `most` earlier points, at whole powers of 2^spacing for a spacing that is itself a power of two."""
    for power in itertools.count(-most.bit_length()):
        points = np.unique(np.round(np.exp2(np.arange(0, math.log2(episodes), 2.0**power))).astype(np.int64))
        if len(points := points[points < episodes]) < most:
            break
    return points.tolist()


def checked_seeds(seeds: object, cells: int, name: str = "seeds", first: int = 0) -> list[int]:
    """The seeds as a list, where a count starts at `first`. Too many runs are refused before any seed is listed."""
    if isinstance(seeds, jax.Array) and jax.dtypes.issubdtype(seeds.dtype, jax.dtypes.prng_key):
        raise InputError(f"{name} holds PRNG keys; give a count or whole numbers. Seed n plays with jax.random.key(n).")
    if not np.iterable(seeds):
        seeds = range(first, first + check_count(name, plain(seeds), at_most=_MOST_RUNS))
    if not isinstance(seeds, range) or seeds[_MOST_RUNS:]:
        seeds = short_list(name, np.asarray(seeds) if isinstance(seeds, jax.Array) else seeds, _MOST_RUNS, _SPLIT)
    if (runs := cells * len(seeds)) > _MOST_RUNS:
        raise TooLargeError(f"this sweep has {runs:,} runs, and the limit is {_MOST_RUNS:,}. {_SPLIT}")
    if isinstance(seeds, range) and seeds:
        for seed in (seeds[0], seeds[-1]):
            check_count("a seed", seed, at_least=0)
        return list(seeds)
    listed = [check_count("a seed", plain(seed), at_least=0) for seed in seeds]
    _check_distinct(name, listed)
    return listed


def _one_measure(risk: RiskMeasure | str) -> RiskMeasure:
    measure = parse(risk)
    try:
        return single_risk(measure)
    except InputError as error:
        raise InputError(f"{error} A sweep takes a list of measures.") from None


def _check_distinct(what: str, names: Sequence[int] | Sequence[str]) -> None:
    if not names:
        raise InputError(f"{what} is empty; give at least one.")
    values, counts = np.unique(names, return_counts=True)
    if counts.max() > 1:
        repeated = values[counts.argmax()].item()
        raise InputError(f"{what} lists {repeated!r} more than once; remove or rename the repeat.")
