"""What the tabular baselines share: they count outcomes, and plan on the counts with a bonus."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Agent, Context, Decision, Task
from rsjax.agents.objectives import cvar_objective
from rsjax.core.checks import check_flag, check_number
from rsjax.core.node import Leaf, static
from rsjax.mdp import Trajectory
from rsjax.operators import (
    Counts,
    best_threshold,
)
from rsjax.risk import CVaR, RiskMeasure


class CountingAgent(Agent):
    """A tabular learner that knows neither the transitions nor the rewards. A subclass gives `estimate`.

    Attributes:
        bonus: The scale of the bonus. At 1, or "theory", the agent is optimistic with probability 1 − δ.
        delta: δ.
        log_term: L, the logarithm in the bonus. By default it follows from the sizes, δ and the number of episodes;
            set it to be able to extend a sweep.
        pooled: Whether the steps share their counts, which needs a stationary, undiscounted problem.
    """

    bonus: Leaf = 1.0
    delta: Leaf = 0.05
    log_term: Leaf = None
    pooled: bool = static(default=False)

    def __post_init__(self) -> None:
        check_number("bonus", self.bonus, at_least=0, names=["theory"])
        check_number("delta", self.delta, above=0, below=1)
        check_flag("pooled", self.pooled)
        if self.log_term is not None:
            check_number("log_term", self.log_term, above=0)

    def _events(self, task: Task) -> int:
        """The events of one episode in the union bound."""
        return task.horizon * task.num_states * task.num_actions

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        union = math.log(self._events(task) * episodes) - jnp.log(self.delta)
        return self.replace(
            bonus=1.0 if isinstance(self.bonus, str) else self.bonus,
            log_term=union if self.log_term is None else self.log_term,
        )

    def init(self, context: Context, key: jax.Array) -> Counts:
        return Counts.empty(context.task, pooled=self.pooled)

    def estimate(self, context: Context, state: Counts) -> Any:
        """The optimistic values, and their greedy policy."""
        raise NotImplementedError

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        return Decision(self.estimate(context, state).policy)

    def update(
        self, context: Context, state: Counts, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> Counts:
        return state.add(context.task, trajectory)

    def _rate(self, state: Counts) -> jax.Array:
        """L / n, with n at least 1: [T, S, A]."""
        return self.log_term / jnp.maximum(state.visits(), 1)


def range_to_go(task: Task) -> np.ndarray:
    """R at each step, the range of the sum of the rewards that remain: [H, 1, 1]."""
    low, high = task.to_go
    return (high - low)[:-1, None, None]


class CountingCVaRAgent(CountingAgent):
    """A counting agent that optimises CVaR.

    Attributes:
        tau: The level to optimise. By default, that of the CVaR by which the run is scored.
    """

    tau: Leaf = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tau is not None:
            CVaR(self.tau)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return cvar_objective(self, risk, self.tau)

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        assert isinstance(context.risk, CVaR)
        shortfall = self.estimate(context, state)
        return Decision(shortfall.greedy(best_threshold(shortfall, context.risk.tau)))
