"""UCBVI, after Azar, Osband and Munos (2017), and CVaR-UCBVI, after Wang, Kallus and Sun (2023)."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.base import Context
from rsjax.agents.counting import CountingAgent, CountingCVaRAgent, range_to_go
from rsjax.core.errors import unknown
from rsjax.core.kernels import settle, total
from rsjax.core.node import Leaf, static
from rsjax.core.steps import at_step
from rsjax.operators import (
    Counts,
    Induction,
    MarkovPlan,
    backward_induction,
    value_iteration,
)
from rsjax.operators.induction import Choice, choose
from rsjax.operators.markov import iterate, of_action, targets_of, to_go
from rsjax.operators.outcomes import next_columns
from rsjax.operators.shortfall import induct_shortfall, shortfall_window, worst_shortfall
from rsjax.risk import Mean, RiskMeasure


class _Bounded(CountingAgent):
    """A learner that adds a confidence bound to the empirical mean of its next values.

    Attributes:
        bound: With L = log(HSAK/δ) and a range R, "hoeffding" is R√(L/n). "bernstein" is
            √(2L·Var(V)/n) + √(2L·E(V − V′)²/n) + RL/n, where V′ is a pessimistic value of the same policy.
    """

    bound: str = static(default="hoeffding")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bound not in ("hoeffding", "bernstein"):
            raise unknown("bound", self.bound, ["hoeffding", "bernstein"])

    def _bernstein(
        self, weight: jax.Array, optimistic: jax.Array, pessimistic: jax.Array, rate: jax.Array, extent: Leaf
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The means of two arrays of next values, whose third axis is that of the outcomes, and the bonus."""
        mean = settle(total(weight * optimistic, 2))
        spread = jnp.sqrt(total(weight * (optimistic - mean[:, :, None]) ** 2, 2))
        gap = jnp.sqrt(total(weight * (optimistic - pessimistic) ** 2, 2))
        return (
            mean,
            total(weight * pessimistic, 2),
            settle(self.bonus * (jnp.sqrt(2 * rate) * (spread + gap) + extent * rate)),
        )


class UCBVI(_Bounded):
    """Value iteration for the mean on the empirical model, plus a bonus, clipped at the highest return that remains.

    R is the range of the rewards that remain. A pair that was never tried gets the highest value.
    """

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return Mean()

    def estimate(self, context: Context, state: Counts) -> MarkovPlan:
        task, model, rate, tried = context.task, state.model(), self._rate(state), state.visits() > 0
        if self.bound == "hoeffding":
            return value_iteration(
                task, model, jnp.where(tried, self.bonus * range_to_go(task) * jnp.sqrt(rate), jnp.inf)
            )

        def backup(step: Leaf, values: Any) -> Any:
            seen, known, (low, high) = model.at(step), at_step(tried, step), to_go(task, step)
            optimistic, pessimistic = (targets_of(task, step, seen, value) for value in values)
            upper, lower, bonus = self._bernstein(seen.weight, optimistic, pessimistic, at_step(rate, step), high - low)
            upper, lower = jnp.minimum(upper + bonus, high), jnp.maximum(lower - bonus, low)
            return jnp.where(known, upper, high), jnp.where(known, lower, low)

        return iterate(task, backup, paired=True)


class CVaRUCBVI(_Bounded, CountingCVaRAgent):
    """The shortfall recursion on the empirical model, less a bonus, clipped at 0.

    R is the range of the returns.
    """

    def estimate(self, context: Context, state: Counts) -> Induction:
        task, model, rate, tried = context.task, state.model(), self._rate(state), state.visits() > 0
        (low, high), window = task.return_levels, shortfall_window(task)
        if self.bound == "hoeffding":
            return backward_induction(task, model, self.bonus * task.lattice.step * (high - low) * jnp.sqrt(rate))

        def back_up(step: Leaf, values: Any, width: int) -> Choice:
            seen, known, scale = model.at(step), at_step(tried, step)[..., None], at_step(rate, step)[..., None]
            optimistic, pessimistic = settle([next_columns(seen, value, width) for value in values])
            lower, upper, bonus = self._bernstein(seen.weight[..., None], optimistic, pessimistic, scale, high - low)
            value, action, q = choose(lower - bonus, at_step(task.allowed, step), floor=0)
            worst = worst_shortfall(window, step, width)
            return Choice(
                (value, of_action(jnp.where(known, jnp.minimum(upper + bonus, worst), worst), action)), action, q
            )

        return induct_shortfall(task, window, back_up, copies=2)
