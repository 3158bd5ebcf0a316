"""LSVI-UCB (Jin, Yang, Wang and Jordan, 2020): the risk-neutral baseline of the paper's Figure 1."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from rsjax.agents.base import Agent, Context, Decision, Task
from rsjax.agents.markov import MarkovPlan, highest_to_go, plan_markov, reward_of
from rsjax.agents.ridge import empty_ridge, informative_features
from rsjax.core.checks import check_number
from rsjax.core.kernels import settle, total
from rsjax.core.node import Leaf
from rsjax.mdp import Trajectory
from rsjax.risk import Mean, RiskMeasure


class LSVIUCB(Agent):
    """Optimistic least-squares value iteration on the mean return.

    Each step regresses r + max Q on φ, adds β‖φ‖ in the Λ⁻¹ norm, and clips at the highest return that remains. It
    learns the rewards, and keeps a separate fit for each step.

    Attributes:
        bonus: β, in reward units. "theory" is dH√log(2dHK/δ), which is for rewards in [0, 1]. The default is the
            range of one reward.
        regulariser: λ.
        delta: δ, for the "theory" bonus.
    """

    bonus: Leaf = None
    regulariser: Leaf = 1.0
    delta: Leaf = 0.05

    def __post_init__(self) -> None:
        if self.bonus is not None:
            check_number("bonus", self.bonus, at_least=0, names=["theory"])
        check_number("regulariser", self.regulariser, above=0)
        check_number("delta", self.delta, above=0, below=1)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return Mean()

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        if self.bonus is None:
            return self.replace(bonus=task.lattice.step * (task.lattice.span - 1))
        if isinstance(self.bonus, str):
            size = task.num_features * task.horizon
            return self.replace(bonus=size * jnp.sqrt(math.log(2 * size * episodes) - jnp.log(self.delta)))
        return self

    def prepare(self, task: Task, risk: RiskMeasure) -> Leaf:
        return informative_features(task)

    def init(self, context: Context, key: jax.Array) -> Any:
        return empty_ridge(context.task, context.prepared, self.regulariser)

    def estimate(self, context: Context, state: Any) -> MarkovPlan:
        """The Q-values, the greedy policy and its optimistic mean."""
        task, features = context.task, context.prepared
        bonus = settle(self.bonus * state.uncertainty(features))

        def backup(step: Leaf, value: jax.Array) -> jax.Array:
            fit = state.outcomes(step)
            weights = total(fit.weight * settle(reward_of(task, step, fit) + fit.read(value)), -1)
            q = state.spread(features, weights[..., None])[..., 0] + bonus[step]
            return jnp.minimum(q, highest_to_go(task, step))

        return plan_markov(task, backup)

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        return Decision(self.estimate(context, state).policy)

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        return state.add(context.task, context.prepared, trajectory)
