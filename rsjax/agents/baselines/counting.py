"""The settings and the counts that the tabular baselines share. Each has its own `plan`, in its own file."""

import math
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.agents.objectives import cvar_objective, entropic_objective
from rsjax.agents.protocol import Agent, Context, Decision, Task
from rsjax.core import Scalar, check_flag, check_number, static
from rsjax.mdp import Trajectory
from rsjax.operators import Counts
from rsjax.risk import Entropic, RiskMeasure
from rsjax.risk.base import check_tau


class CountingAgent(Agent):
    """A tabular learner that knows neither the transitions nor the rewards.

    Attributes:
        bonus: The scale of the bonus. At 1, or "theory", the agent is optimistic with probability 1 − δ.
        delta: δ.
        log_term: L, the logarithm in the bonus. By default it follows from the sizes, δ and the number of episodes;
            set it to be able to extend a sweep.
        pooled: Whether the steps share their counts, which needs a stationary problem.
    """

    bonus: Scalar | str = 1.0
    delta: Scalar = 0.05
    log_term: Scalar | None = None
    pooled: bool = static(default=False)

    def __post_init__(self) -> None:
        check_number("bonus", self.bonus, at_least=0, names=["theory"], batch=True)
        check_number("delta", self.delta, above=0, below=1, batch=True)
        check_flag("pooled", self.pooled)
        check_number("log_term", self.log_term, above=0, optional=True, batch=True)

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

    def update(
        self, context: Context, state: Counts, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> Counts:
        return state.add(context.task, trajectory)


class CountingCVaRAgent(CountingAgent):
    """A counting agent that optimises CVaR.

    Attributes:
        tau: The tail mass to optimise. By default, that of the CVaR by which the run is scored.
    """

    tau: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tau is not None:
            check_tau(self.tau)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return cvar_objective(self, risk, self.tau)


class CountingEntropicAgent(CountingAgent):
    """A counting agent that optimises entropic risk.

    Attributes:
        aversion: The aversion to optimise. By default, that of the entropic risk by which the run is scored.
    """

    aversion: Scalar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aversion is not None:
            Entropic(self.aversion)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return entropic_objective(self, risk, self.aversion)
