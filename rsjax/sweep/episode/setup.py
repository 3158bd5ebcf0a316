"""The work that comes before a run's first episode, and that no seed changes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents import Agent, Context, Replan, Truth
from rsjax.agents.replan import learner_of
from rsjax.core import Array, InputError, Node
from rsjax.core.user_code import check_returned
from rsjax.mdp import MDP, Environment, Policy, Problem, Task
from rsjax.referee import Optimum, Referee, Score, referee_for
from rsjax.risk import RiskMeasure
from rsjax.sweep.episode.environment_trial import try_environment
from rsjax.sweep.episode.faults import check_stack, has_own_plan, menu_flaws

Settings = TypeVar("Settings", Agent, RiskMeasure)


class PreparedProblem(Node):
    """What the runs of one block have in common: a problem, and the arrays that were prepared for it."""

    referee: Referee  # It holds the truth.
    task: Task  # What the agent knows of it.
    prepared: Any = None  # The answer of `Agent.prepare`.
    menu: Score | None = None  # The score of each policy of the agent's menu.
    audit: Any = None  # The answer of `Agent.prepare_audit`.

    @property
    def world(self) -> MDP | Environment:
        """The true problem."""
        return self.referee.world

    def truth(self, risk: RiskMeasure, optimum: Optimum) -> Truth:
        """What every audit may see."""
        probs, values = (None, None) if self.menu is None else (self.menu.probs, optimum.value - self.menu.regret)
        regret_of = jax.tree_util.Partial(_regret_of, self.referee, risk, optimum)
        return Truth(self.referee.world, risk, optimum.value, probs, values, self.audit, regret_of=regret_of)


def _regret_of(referee: Referee, risk: RiskMeasure, optimum: Optimum, policy: Policy) -> Array:
    return referee.score(risk, optimum, policy).regret


class RunParameters(Node):
    """The numbers that may differ between the runs of one block."""

    agent: Agent
    objective: RiskMeasure
    risk: RiskMeasure
    optimum: Optimum


def prepare_problem(problem: Problem, agents: Sequence[Agent] = (), dtype: str | None = None) -> PreparedProblem:
    """The part of `PreparedProblem` that depends on the problem alone.

    An environment is first tried, for these agents and in the precision of their runs, by default the present one.
    """
    if isinstance(problem.mdp, Environment):
        with jax.enable_x64((dtype or jnp.result_type(float)) == "float64"):
            pooled = any(getattr(learner_of(agent), "pooled", None) is True for agent in agents)
            try_environment(problem, any(map(has_own_plan, agents)), pooled)
    return PreparedProblem(referee_for(problem.mdp), Task.of(problem))


def set_up(
    shared: PreparedProblem, agent: Agent, risk: RiskMeasure, optimum: Optimum, episodes: int
) -> tuple[PreparedProblem, RunParameters]:
    """Resolve and prepare the agent, and score its menu if it has one. The referee must be ready for this measure."""
    task, world, name = shared.task, shared.world, type(agent).__name__
    if agent.needs_table and not task.tabular:
        raise InputError(f"{name} needs a tabular MDP, and {type(world).__name__} has no table.")
    agent, risk, learner = _with_floats(agent), _with_floats(risk), type(learner_of(agent))
    objective = agent.objective(risk)
    check_returned(f"{name}.objective", objective, RiskMeasure, "return a risk measure.")
    agent = agent.resolve(task, objective, episodes)
    check_returned(f"{name}.resolve", agent, Agent, "return the agent, as self.replace(...) does.")
    with jax.default_matmul_precision("highest"):
        referee = shared.referee if learner.audit is Agent.audit else shared.referee.for_audits()
        shared = shared.replace(referee=referee, prepared=agent.prepare(task, objective))
        if isinstance(world, MDP):
            context = Context(task, objective, shared.prepared)
            menu = agent.menu(context)
            if menu is not None and has_own_plan(agent):
                check_stack(world, menu, f"the answer of {name}.menu")
            scores = None if menu is None else referee.score_stack(risk, optimum, menu)
            if scores is not None and has_own_plan(agent):
                scores = scores._replace(regret=jnp.where(menu_flaws(referee, menu) > 0, jnp.nan, scores.regret))
            shared = shared.replace(menu=scores)
            shared = shared.replace(audit=agent.prepare_audit(context, shared.truth(risk, optimum)))
    return shared, RunParameters(agent, objective, risk, optimum)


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
