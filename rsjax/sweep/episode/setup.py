"""The work that comes before a run's first episode, and that no seed changes."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

from rsjax.agents import Agent, Context, Replan, Truth
from rsjax.core import Array, InputError, Node, Scalar
from rsjax.mdp import MDP, Environment, Problem, Task
from rsjax.operators import prepare_push
from rsjax.risk import RiskMeasure
from rsjax.sweep.episode.scoring import reference_return, score_menu

Settings = TypeVar("Settings", Agent, RiskMeasure)


class PreparedProblem(Node):
    """What the runs of one block have in common: a problem, and the arrays that were prepared for it."""

    world: MDP | Environment  # The truth.
    task: Task  # What the agent knows of it.
    prepared: Any = None  # The answer of `Agent.prepare`.
    push: Any = None  # The answer of `prepare_push`.
    menu_probs: Array | None = None  # The true return law of each policy of the agent's menu.
    menu_gaps: Array | None = None  # The regret of each.
    audit: Any = None  # The answer of `Agent.prepare_audit`.


class RunParameters(Node):
    """The numbers that may differ between the runs of one block."""

    agent: Agent
    objective: RiskMeasure
    risk: RiskMeasure
    optimum: Scalar
    target: Scalar  # The optimum less `scoring.reference_return`, subtracted before the precision is lowered.


def prepare_problem(problem: Problem) -> PreparedProblem:
    """The part of `PreparedProblem` that depends on the problem alone."""
    world = problem.mdp
    return PreparedProblem(world, Task.of(problem), push=prepare_push(world) if isinstance(world, MDP) else None)


def set_up(
    shared: PreparedProblem, agent: Agent, risk: RiskMeasure, optimum: Scalar, episodes: int
) -> tuple[PreparedProblem, RunParameters]:
    """Resolve and prepare the agent for this problem and risk measure, and score its menu if it has one."""
    task, world = shared.task, shared.world
    if agent.needs_table and not task.tabular:
        raise InputError(f"{type(agent).__name__} needs a tabular MDP, and {type(world).__name__} has no table.")
    agent, risk = _with_floats(agent), _with_floats(risk)
    objective = agent.objective(risk)
    agent = agent.resolve(task, objective, episodes)
    target = optimum - reference_return(world.lattice, risk) if isinstance(world, MDP) else optimum
    with jax.default_matmul_precision("highest"):
        shared = shared.replace(prepared=agent.prepare(task, objective))
        if isinstance(world, MDP):
            context = Context(task, objective, shared.prepared)
            menu = agent.menu(context)
            probs, gaps = (None, None) if menu is None else score_menu(world, risk, target, menu)
            truth = Truth(world, risk, optimum, probs, None if gaps is None else optimum - gaps)
            shared = shared.replace(menu_probs=probs, menu_gaps=gaps, audit=agent.prepare_audit(context, truth))
    return shared, RunParameters(agent, objective, risk, optimum, target)


def _with_floats(node: Settings) -> Settings:
    """`node` with whole numbers as floats, except where it declares an int: ``bonus=1`` is ``bonus=1.0``."""
    if isinstance(node, Replan):
        return node.replace(agent=_with_floats(node.agent))
    changes = {
        field.name: float(value)
        for field in dataclasses.fields(node)
        if type(value := getattr(node, field.name)) in (int, np.int32, np.int64)
        and field.metadata.get("pytree_node", True)
        and "int" not in str(field.type)
        and (field.type in (float, "float") or type(field.default) is not int)
    }
    return node.replace(**changes) if changes else node
