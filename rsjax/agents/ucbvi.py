"""UCBVI, after Azar, Osband and Munos (2017), and CVaR-UCBVI, after Wang, Kallus and Sun (2023)."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.base import Context
from rsjax.agents.counting import CountingAgent, CountingCVaRAgent
from rsjax.agents.markov import MarkovPlan, highest_to_go, lowest_to_go, plan_markov, reward_of
from rsjax.agents.outcomes import Counts
from rsjax.agents.shortfall import ShortfallPlan, plan_shortfall, worst_shortfall
from rsjax.core.errors import unknown
from rsjax.core.kernels import settle, total
from rsjax.core.node import Leaf, static
from rsjax.risk import CVaR, Mean, RiskMeasure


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
        self, weight: jax.Array, hopeful: jax.Array, wary: jax.Array, rate: jax.Array, extent: Leaf
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The means of two arrays of next values, whose third axis is that of the outcomes, and the bonus."""
        mean = settle(total(weight * hopeful, 2))
        spread = jnp.sqrt(total(weight * (hopeful - mean[:, :, None]) ** 2, 2))
        gap = jnp.sqrt(total(weight * (hopeful - wary) ** 2, 2))
        return mean, total(weight * wary, 2), settle(self.bonus * (jnp.sqrt(2 * rate) * (spread + gap) + extent * rate))


class UCBVI(_Bounded):
    """Value iteration for the mean on the empirical model, plus a bonus, clipped at the highest return that remains.

    R is the range of the rewards that remain. A pair that was never tried gets the highest value.
    """

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return Mean()

    def estimate(self, context: Context, state: Counts) -> MarkovPlan:
        task, paired = context.task, self.bound == "bernstein"

        def backup(step: Leaf, values: Any) -> Any:
            seen, tried, rate = self._seen(state, step)
            reward, low, high = reward_of(task, step, seen), lowest_to_go(task, step), highest_to_go(task, step)
            if not paired:
                q = total(seen.weight * (reward + seen.read(values)), -1) + self.bonus * (high - low) * jnp.sqrt(rate)
                return jnp.where(tried, jnp.minimum(q, high), high)
            hopeful, wary = (reward + seen.read(value) for value in values)
            upper, lower, bonus = self._bernstein(seen.weight, hopeful, wary, rate, high - low)
            upper, lower = jnp.minimum(upper + bonus, high), jnp.maximum(lower - bonus, low)
            return jnp.where(tried, upper, high), jnp.where(tried, lower, low)

        return plan_markov(task, backup, paired=paired)


class CVaRUCBVI(_Bounded, CountingCVaRAgent):
    """The shortfall recursion on the empirical model, less a bonus, clipped at 0.

    R is the range of the returns.
    """

    def estimate(self, context: Context, state: Counts) -> ShortfallPlan:
        task, paired, extent = context.task, self.bound == "bernstein", context.task.lattice.size - 1

        def backup(step: Leaf, values: Any, width: int) -> Any:
            seen, tried, rate = self._seen(state, step)
            if not paired:
                return seen.expect(values, width) - settle(self.bonus * extent * jnp.sqrt(rate))[..., None]
            hopeful, wary = settle([seen.columns(value, width) for value in values])
            lower, upper, bonus = self._bernstein(seen.weight[..., None], hopeful, wary, rate[..., None], extent)
            worst = worst_shortfall(task, width)
            return lower - bonus, jnp.where(tried[..., None], jnp.minimum(upper + bonus, worst), worst)

        assert isinstance(context.risk, CVaR)
        return plan_shortfall(task, context.risk.tau, backup, paired=paired)
