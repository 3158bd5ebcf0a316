"""The room that a linear agent needs for its history on a problem with no table."""

from typing import Any, TypeVar

from rsjax.agents.protocol import Agent, Task
from rsjax.core import InputError, TooLargeError

Learner = TypeVar("Learner", bound=Agent)


def with_capacity(agent: Learner, task: Task, episodes: int) -> Learner:
    """`agent`, with room for every transition of the run if it needs a history and has not been given a `capacity`."""
    learner: Any = agent
    if task.tabular:
        return agent
    if task.features is None:
        raise InputError(
            f"{type(agent).__name__} needs a tabular MDP or features, and this problem has neither. Give it as "
            "Problem(environment, features=...), or add an [env.features] table."
        )
    if learner.capacity is not None:
        return agent
    if episodes * task.horizon >= 2**31:
        raise TooLargeError(f"{episodes:,} episodes have too many transitions to keep; give the agent a capacity.")
    return agent.replace(capacity=episodes * task.horizon)
