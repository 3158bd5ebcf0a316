"""Learners for entropic risk: RSVI2, after Fei, Yang, Chen and Wang (2021), and RODI (Liang and Luo, 2024)."""

import jax
import jax.numpy as jnp

from rsjax.agents.base import Context
from rsjax.agents.counting import CountingAgent
from rsjax.agents.markov import MarkovPlan, highest_to_go, lowest_to_go, plan_markov, reward_of
from rsjax.agents.objectives import entropic_objective
from rsjax.agents.outcomes import Counts
from rsjax.core.kernels import running_total
from rsjax.core.node import Leaf
from rsjax.risk import Entropic, RiskMeasure
from rsjax.risk.entropic import certainty_equivalent


class _EntropicAgent(CountingAgent):
    """A learner whose backup is the entropic risk of r + V, with L = log(HSAK/δ).

    Attributes:
        aversion: The aversion to optimise. By default, that of the entropic risk by which the run is scored.
    """

    aversion: Leaf = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aversion is not None:
            Entropic(self.aversion)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return entropic_objective(self, risk, self.aversion)


class RSVI2(_EntropicAgent):
    """Value iteration on the mean of exp(β(r + V)), β = −aversion, moved optimistically.

    Values are counted from the lowest that remains, so they lie in [0, R]. The move is bonus·|exp(βR) − 1|·√(SL/n),
    and the result is clipped at R. A pair that was never tried gets the highest value.
    """

    def estimate(self, context: Context, state: Counts) -> MarkovPlan:
        task, risk = context.task, context.risk
        assert isinstance(risk, Entropic)
        neutral = risk.aversion == 0
        beta = jnp.where(neutral, 1, -risk.aversion)

        def backup(step: Leaf, value: jax.Array) -> jax.Array:
            seen, tried, rate = self._seen(state, step)
            low, high = lowest_to_go(task, step), highest_to_go(task, step)
            fitted = certainty_equivalent(reward_of(task, step, seen) + seen.read(value), seen.weight, risk.aversion)
            scale, extent = self.bonus * jnp.sqrt(task.num_states * rate), beta * (high - low)
            # The logarithm of the move over the mean, so that nothing overflows.
            ratio = jnp.log(-scale * jnp.expm1(-jnp.abs(extent))) + jnp.maximum(extent, 0) - beta * (fitted - low)
            moved = jnp.where(beta > 0, jax.nn.softplus(ratio), jnp.log1p(-jnp.exp(jnp.minimum(ratio, 0)))) / beta
            return jnp.where(tried, jnp.minimum(fitted + jnp.where(neutral, scale * (high - low), moved), high), high)

        return plan_markov(task, backup)


class RODI(_EntropicAgent):
    """Model-based distributional optimism: an entropic backup after moving mass from the worst outcomes to the best.

    The mass moved is c/2, with c = bonus·√(2SL/n). The rewards are learned too, so outcomes are ordered by r + V, and
    the best is the highest reward followed by the best state.
    """

    def estimate(self, context: Context, state: Counts) -> MarkovPlan:
        task, risk = context.task, context.risk
        assert isinstance(risk, Entropic)

        def backup(step: Leaf, value: jax.Array) -> jax.Array:
            seen, tried, rate = self._seen(state, step)
            outcome = reward_of(task, step, seen) + seen.read(value)
            order = jnp.argsort(outcome, -1)
            outcome = jnp.broadcast_to(jnp.take_along_axis(outcome, order, -1), seen.weight.shape)
            weight = jnp.take_along_axis(seen.weight, order.reshape((1,) * (3 - order.ndim) + order.shape), -1)
            moved = jnp.where(tried, jnp.minimum(self.bonus * jnp.sqrt(2 * task.num_states * rate) / 2, 1), 1)[
                ..., None
            ]
            kept = jnp.where(moved < 1, jnp.clip(running_total(weight) - moved, 0, weight), 0)
            best = jnp.full_like(moved, highest_to_go(task, step) - highest_to_go(task, step + 1) + value.max())
            return certainty_equivalent(jnp.append(outcome, best, -1), jnp.append(kept, moved, -1), risk.aversion)

        return plan_markov(task, backup)
