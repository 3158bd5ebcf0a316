"""Grids of an agent's settings, and their labels."""

import dataclasses
import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from rsjax.agents import Agent
from rsjax.agents.replan import Replan, learner_of
from rsjax.core import InputError, TooLargeError
from rsjax.core.checks import short_list
from rsjax.core.numerics import new_views

MOST_SETTINGS = 10**6
_FEWER = "Give fewer values."


class Grid:
    """Every combination of some of an agent's parameters: ``Grid(LinearCVaR(), bonus=[0.1, 0.3])``.

    Numbers are a batch axis of one compiled program. A static parameter compiles once per value. A grid has at most
    a million settings.
    """

    def __init__(self, agent: Agent, /, **values: Iterable[Any]) -> None:
        _check_agent("the grid's agent", agent)
        self.agent = agent
        self.values = checked_values(values, MOST_SETTINGS, "settings")
        for name, listed in self.values.items():
            for value in listed:
                agent.replace(**{name: value})

    def __repr__(self) -> str:
        return f"Grid({', '.join([repr(self.agent), *(f'{name}={values}' for name, values in self.values.items())])})"


@dataclasses.dataclass(frozen=True)
class AgentEntry:
    """One entry of the results' `agent` dimension."""

    label: str
    swept: dict[str, Any]
    agent: Agent

    @property
    def name(self) -> str:
        """The label with the swept parameters, such as ``linear[bonus=0.1]``."""
        return with_settings(self.label, self.swept)


def checked_values(values: Mapping[str, Iterable[Any]], most: int, what: str) -> dict[str, list[Any]]:
    """Each parameter's values as a list. There may be at most `most` combinations, which the user knows as `what`."""
    lists = {}
    for name, choices in values.items():
        given = [] if isinstance(choices, str) or not np.iterable(choices) else choices
        lists[name] = listed = [plain(x) for x in short_list(f"the grid's {name}", given, most, _FEWER)]
        if not listed or len(set(map(show, listed))) < len(listed):
            raise InputError(f"the grid's {name} is {reprlib.repr(choices)}; give a list of distinct values.")
    if (count := math.prod(map(len, lists.values()))) > most:
        sizes = " × ".join(f"{len(listed):,}" for listed in lists.values())
        raise TooLargeError(f"the grid has {sizes} = {count:,} {what}, and the limit is {most:,}. {_FEWER}")
    return lists


def with_settings(label: str, settings: Mapping[str, Any]) -> str:
    """A label, followed by any settings in brackets."""
    return f"{label}[{show_settings(settings)}]" if settings else label


def bare(name: str) -> str:
    """A name without the settings in its brackets."""
    return name.partition("[")[0]


def show_settings(settings: Mapping[str, Any]) -> str:
    """Settings as text, such as ``bonus=0.1,tau=0.3``."""
    return ",".join(f"{name}={show(value)}" for name, value in settings.items())


def count_settings(agents: Agent | Grid | Mapping[str, Agent | Grid]) -> int:
    """How many entries `expand` would give."""
    items = agents.values() if isinstance(agents, Mapping) else [agents]
    return sum(math.prod(map(len, item.values.values())) if isinstance(item, Grid) else 1 for item in items)


def expand(agents: Agent | Grid | Mapping[str, Agent | Grid]) -> list[AgentEntry]:
    """One entry per setting. A lone agent or grid is labelled with its class's name."""
    if not isinstance(agents, Mapping):
        lone = agents.agent if isinstance(agents, Grid) else agents
        _check_agent("agents", lone)
        agents = {type(learner_of(lone)).__name__: agents}
    entries = []
    for label, item in agents.items():
        if not isinstance(item, Grid):
            _check_agent(f"agent {label!r}", item)
        grid = item if isinstance(item, Grid) else Grid(item)
        for values in itertools.product(*grid.values.values()):
            swept = dict(zip(grid.values, values, strict=True))
            agent = grid.agent.replace(**swept)
            if isinstance(agent, Replan):  # It is another algorithm, so its name always shows the rule.
                swept = {name: value for name, value in swept.items() if name not in ("growth", "rule")}
                swept["replan"] = agent.growth if agent.rule == "growth" else agent.rule
            entries.append(AgentEntry(str(label), swept, new_views(agent)))
    return entries


def shared_entry(entries: list[AgentEntry]) -> AgentEntry:
    """How tuned results name an agent with these settings: by its label, with `Replan`'s rule if that is fixed."""
    rules = {entry.swept.get("replan") if isinstance(entry.agent, Replan) else None for entry in entries}
    swept = {"replan": rules.pop()} if len(rules) == 1 and None not in rules else {}
    return dataclasses.replace(entries[0], swept=swept)


def _check_agent(what: str, agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise InputError(f"{what} is {agent!r}; give an agent such as agents.LinearCVaR(), or a mapping from labels.")


def plain(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python number, and anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 and not _is_key(value) else value


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def show(value: Any) -> str:
    """One value as a name shows it."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)
