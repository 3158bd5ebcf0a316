"""LSVI-UCB (Jin, Yang, Wang and Jordan, 2020): the risk-neutral baseline of the paper's Figure 1."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from rsjax.agents.capacity import with_capacity
from rsjax.agents.protocol import Agent, Context, Decision, Task, resolved
from rsjax.core import Scalar, check_flag, check_number, static
from rsjax.mdp import Trajectory
from rsjax.operators import Ridge, value_iteration
from rsjax.operators.statistics.ridge import informative_features
from rsjax.risk import Mean, RiskMeasure


class LSVIUCB(Agent):
    """Optimistic least-squares value iteration on the mean return.

    Backwards over the steps, w_h is the ridge regression of r + max_a Q_{h+1}(s′, a) on φ, so the rewards are learned
    too. Then Q_h(s, a) = φ(s, a)ᵀw_h + β‖φ(s, a)‖ in the Λ_h⁻¹ norm, clipped at the highest return that remains.
    On a problem with no table it needs features, and keeps the next states that it has seen.

    Attributes:
        bonus: β, in reward units, and discounted like a reward. "theory" is dH√log(2dHK/δ), which is for rewards in
            [0, 1]. The default is the range of one reward.
        regulariser: λ.
        delta: δ, for the "theory" bonus.
        pooled: Whether one regression serves all the steps, which needs a stationary problem. Each episode
            then gives it H samples.
        capacity: On a problem with no table, the most transitions that are kept. By default, all of the run's.
    """

    needs_table: ClassVar[bool] = False

    bonus: Scalar | str | None = None
    regulariser: Scalar = 1.0
    delta: Scalar = 0.05
    pooled: bool = static(default=False, kw_only=True)
    capacity: int | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_number("bonus", self.bonus, at_least=0, names=["theory"], optional=True, batch=True)
        check_number("regulariser", self.regulariser, above=0, batch=True)
        check_number("delta", self.delta, above=0, below=1, batch=True)
        check_flag("pooled", self.pooled)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return Mean()

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        agent = with_capacity(self, task, episodes)
        if self.bonus is None:
            return agent.replace(bonus=task.reward_width)
        if isinstance(self.bonus, str):
            size = task.num_features * task.horizon
            return agent.replace(bonus=size * jnp.sqrt(math.log(2 * size * episodes) - jnp.log(self.delta)))
        return agent

    def prepare(self, task: Task, risk: RiskMeasure) -> Any:
        return informative_features(task)

    def init(self, context: Context, key: jax.Array) -> Ridge:
        return Ridge.empty(context.task, context.prepared, self.regulariser, pooled=self.pooled, capacity=self.capacity)

    def plan(self, context: Context, state: Ridge, key: jax.Array) -> Decision:
        phi = context.prepared
        bonus = context.task.discounted(resolved(self.bonus) * state.norm(phi))  # β‖φ(s, a)‖ in the Λ_h⁻¹ norm
        return Decision(value_iteration(context.task, state.model(phi), bonus).policy)  # Q_h = φᵀw_h + bonus

    def update(
        self, context: Context, state: Ridge, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> Ridge:
        return state.add(context.task, context.prepared, trajectory)

    def information_gain(self, context: Context, state: Ridge, trajectory: Trajectory) -> jax.Array | None:
        return state.information_gain(context.prepared, trajectory)
