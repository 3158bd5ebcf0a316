"""Where the preset "practical" applies `return_range` and `pooled`. `SweepRequest` adds `Replan` to every agent."""

from rsjax.agents import Agent
from rsjax.agents.replan import learner_of
from rsjax.mdp import Problem, Task


def practical_problem(problem: Problem) -> Problem:
    """`problem`, whose learners know the returns that can occur, if it has a table and states no range."""
    applies = problem.table is not None and problem.return_range is None
    return problem.replace(return_range="reachable") if applies else problem


def may_pool(task: Task) -> bool:
    """Whether every step is known to have the same outcomes. With no table, only the user can know that."""
    return task.tabular and task.stationary


def leaves_pooling_open(agent: Agent) -> bool:
    """Whether the learner has the setting `pooled`, and it is None."""
    return vars(learner_of(agent)).get("pooled", False) is None
