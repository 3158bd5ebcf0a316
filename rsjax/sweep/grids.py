"""Grids of an agent's settings and of a problem's parameters, and the names that they give in the results."""

import dataclasses
import itertools
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from rsjax.agents import Agent
from rsjax.agents.replan import Replan, learner_of
from rsjax.core import InputError, TooLargeError, check_memory, is_traced
from rsjax.core.checks import short_list
from rsjax.core.memory import tree_bytes
from rsjax.core.numerics import new_views
from rsjax.mdp import ProblemLike

MOST_SETTINGS, MOST_PROBLEMS = 10**6, 100_000
INSTANCE = "seed"
NOT_TRACEABLE = "A sweep cannot run inside jax.jit, jax.vmap or jax.grad; call rsjax.simulate there, for one run."
_FEWER = "Give fewer values."


class Grid:
    """Every combination of some of an agent's parameters: ``Grid(LinearCVaR(), bonus=[0.1, 0.3])``.

    Numbers are a batch axis of one compiled program. A static parameter compiles once per value. A grid has at most
    a million settings.
    """

    def __init__(self, agent: Agent, /, **values: Iterable[object]) -> None:
        self.agent = _checked_agent("the grid's agent", agent)
        self.values = _checked_values(values, MOST_SETTINGS, "settings")
        for name, listed in self.values.items():
            for value in listed:
                agent.replace(**{name: value})

    def __repr__(self) -> str:
        return f"Grid({', '.join([repr(self.agent), *(f'{name}={values}' for name, values in self.values.items())])})"


class ProblemGrid(Mapping[str, ProblemLike]):
    """A problem for every combination of some parameters: ``ProblemGrid(envs.riverswim, horizon=[10, 20, 40])``.

    Each parameter becomes a coordinate of the results. The parameter `seed` is the exception: its values give instances
    of one problem, over which intervals are taken and settings are tuned. A grid has at most 100,000 problems, and each
    is built only when it is read.

    Args:
        build: A function from these keyword arguments to a problem.
        name: The start of each label, as in ``riverswim[horizon=10]``. By default, the function's name.
        values: The values of each parameter.
    """

    def __init__(
        self, build: Callable[..., ProblemLike], name: str | None = None, /, **values: Iterable[object]
    ) -> None:
        if not callable(build):
            raise InputError(f"build is {build!r}; give a function that makes a problem, such as envs.riverswim.")
        own = getattr(getattr(build, "func", build), "__name__", "")
        name = name or (own if own.isidentifier() else "problem")
        self._build, self._values = build, _checked_values(values, MOST_PROBLEMS, "problems")
        self._settings = {with_settings(name, settings): settings for settings in _combinations(self._values)}

    def __len__(self) -> int:
        return len(self._settings)

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __getitem__(self, label: str) -> ProblemLike:
        problem = self._build(**self._settings[label])
        check_memory(f"{len(self):,} problems like {label}", len(self) * tree_bytes(problem), "Use fewer of them.")
        return problem

    def __repr__(self) -> str:
        return f"ProblemGrid({', '.join(f'{name}={values}' for name, values in self._values.items())})"

    def _variants(self) -> tuple[list[dict[str, object]], int]:
        """Each problem's parameters apart from the instance's seed, and the number of those seeds."""
        variants = [{name: own[name] for name in own if name != INSTANCE} for own in self._settings.values()]
        return variants, len(self._values.get(INSTANCE, ()))


Agents = Agent | Grid | Mapping[str, Agent | Grid]


@dataclasses.dataclass(frozen=True)
class AgentEntry:
    """One setting of an agent, which is one entry of the results' `agent` dimension."""

    label: str
    swept: dict[str, object]
    agent: Agent

    @property
    def name(self) -> str:
        """The label with the swept parameters, such as ``linear[bonus=0.1]``."""
        return with_settings(self.label, self.swept)


def agent_grids(agents: Agents) -> list[tuple[str, Grid]]:
    """Each agent as a grid, with its label. A lone agent or grid is labelled with its class's name."""

    def as_grid(what: str, item: Agent | Grid) -> Grid:
        return item if isinstance(item, Grid) else Grid(_checked_agent(what, item))

    if isinstance(agents, Mapping):
        return [(str(label), as_grid(f"agent {label!r}", item)) for label, item in agents.items()]
    grid = as_grid("agents", agents)
    return [(type(learner_of(grid.agent)).__name__, grid)]


def entries_of(label: str, grid: Grid) -> Iterator[AgentEntry]:
    """One entry for each setting of the grid."""
    for swept in _combinations(grid.values):
        agent = grid.agent.replace(**swept)
        if isinstance(agent, Replan):  # It is another algorithm, so its name always shows the rule.
            swept = {name: value for name, value in swept.items() if name not in ("growth", "rule")}
            swept["replan"] = agent.growth if agent.rule == "growth" else agent.rule
        yield AgentEntry(label, swept, new_views(agent))


def with_settings(label: str, settings: Mapping[str, object]) -> str:
    """A label, followed by any settings in brackets."""
    return f"{label}[{show_settings(settings)}]" if settings else label


def bare(name: str) -> str:
    """A name without the settings in its brackets."""
    return name.partition("[")[0]


def show_settings(settings: Mapping[str, object]) -> str:
    """Settings as text, such as ``bonus=0.1,tau=0.3``."""
    return ",".join(f"{name}={_show(value)}" for name, value in settings.items())


def plain(value: object) -> object:
    """A NumPy or JAX scalar as a Python number, and anything else as it is."""
    is_scalar = isinstance(value, np.ndarray | np.generic | jax.Array) and not value.ndim
    return value.item() if is_scalar and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else value


def _show(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _combinations(values: Mapping[str, list[object]]) -> Iterator[dict[str, object]]:
    return (dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values()))


def _checked_agent(what: str, agent: object) -> Agent:
    if not isinstance(agent, Agent):
        raise InputError(f"{what} is {agent!r}; give an agent such as agents.LinearCVaR(), or a mapping from labels.")
    return agent


def _checked_values(values: Mapping[str, Iterable[object]], most: int, what: str) -> dict[str, list[object]]:
    """Each parameter's values as a list. There may be at most `most` combinations, which the user knows as `what`."""
    lists = {}
    for name, choices in values.items():
        if is_traced(choices):
            raise InputError(f"the grid's {name} is traced. {NOT_TRACEABLE}")
        given = [] if isinstance(choices, str) or not np.iterable(choices) else choices
        lists[name] = listed = [plain(x) for x in short_list(f"the grid's {name}", given, most, _FEWER)]
        if not listed or len(set(map(_show, listed))) < len(listed):
            raise InputError(f"the grid's {name} is {reprlib.repr(choices)}; give a list of distinct values.")
    if (count := math.prod(map(len, lists.values()))) > most:
        sizes = " × ".join(f"{len(listed):,}" for listed in lists.values())
        raise TooLargeError(f"the grid has {sizes} = {count:,} {what}, and the limit is {most:,}. {_FEWER}")
    return lists
