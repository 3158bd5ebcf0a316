"""The work that comes before a run's first episode, and that no seed changes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents import Agent, Context, Replan, Truth
from rsjax.agents.replan import learner_of
from rsjax.core import Array, InputError, Node, Scalar
from rsjax.core.user_code import check_returned
from rsjax.mdp import MDP, Environment, Problem, Task
from rsjax.operators import prepare_push
from rsjax.risk import RiskMeasure
from rsjax.sweep.episode.environment_trial import try_environment
from rsjax.sweep.episode.faults import check_stack, has_own_plan, least_regret, menu_flaws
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
    least_regret: Scalar  # An episode's regret below this is a fault.
    bounded: Array | bool  # Whether the planner gave an upper bound on the optimum.


def prepare_problem(problem: Problem, agents: Sequence[Agent] = (), dtype: str | None = None) -> PreparedProblem:
    """The part of `PreparedProblem` that depends on the problem alone.

    An environment is first tried, for these agents and in the precision of their runs, by default the present one.
    """
    world = problem.mdp
    if isinstance(world, Environment):
        with jax.enable_x64((dtype or jnp.result_type(float)) == "float64"):
            pooled = any(getattr(learner_of(agent), "pooled", None) is True for agent in agents)
            try_environment(problem, any(map(has_own_plan, agents)), pooled)
    return PreparedProblem(world, Task.of(problem), push=prepare_push(world) if isinstance(world, MDP) else None)


def set_up(
    shared: PreparedProblem, agent: Agent, risk: RiskMeasure, optimum: Scalar, episodes: int, upper: Scalar = np.inf
) -> tuple[PreparedProblem, RunParameters]:
    """Resolve and prepare the agent for this problem and risk measure, and score its menu if it has one.

    `optimum` is the reference for regret, and `upper` the planner's upper bound, which is not finite if it gave none.
    """
    task, world, name = shared.task, shared.world, type(agent).__name__
    if agent.needs_table and not task.tabular:
        raise InputError(f"{name} needs a tabular MDP, and {type(world).__name__} has no table.")
    agent, risk = _with_floats(agent), _with_floats(risk)
    objective = agent.objective(risk)
    check_returned(f"{name}.objective", objective, RiskMeasure, "return a risk measure.")
    agent = agent.resolve(task, objective, episodes)
    check_returned(f"{name}.resolve", agent, Agent, "return the agent, as self.replace(...) does.")
    least = least_regret(world.lattice, risk, optimum, upper) if isinstance(world, MDP) else 0.0
    target = optimum - reference_return(world.lattice, risk) if isinstance(world, MDP) else optimum
    with jax.default_matmul_precision("highest"):
        shared = shared.replace(prepared=agent.prepare(task, objective))
        if isinstance(world, MDP):
            context = Context(task, objective, shared.prepared)
            menu = agent.menu(context)
            if menu is not None and has_own_plan(agent):
                check_stack(world, menu, f"the answer of {name}.menu")
            probs, gaps = (None, None) if menu is None else score_menu(world, risk, target, menu)
            if gaps is not None and has_own_plan(agent):
                gaps = jnp.where(menu_flaws(world, menu) > 0, jnp.nan, gaps)
            truth = Truth(world, risk, optimum, probs, None if gaps is None else optimum - gaps)
            shared = shared.replace(menu_probs=probs, menu_gaps=gaps, audit=agent.prepare_audit(context, truth))
    return shared, RunParameters(agent, objective, risk, optimum, target, least, upper < np.inf)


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
