"""Learners for entropic risk: RSVI2, after Fei, Yang, Chen and Wang (2021), and RODI (Liang and Luo, 2024)."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Context
from rsjax.agents.counting import CountingAgent, range_to_go
from rsjax.agents.objectives import entropic_objective
from rsjax.core.kernels import running_total
from rsjax.core.node import Leaf
from rsjax.core.steps import at_step
from rsjax.operators import (
    Counts,
    MarkovPlan,
    value_iteration,
)
from rsjax.operators.markov import iterate, targets_of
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
        bonus = self.bonus * range_to_go(task) * jnp.sqrt(task.num_states * self._rate(state))
        return value_iteration(
            task, state.model(), jnp.where(state.visits() > 0, bonus, jnp.inf), aversion=risk.aversion
        )


class RODI(_EntropicAgent):
    """Model-based distributional optimism: an entropic backup after moving mass from the worst outcomes to the best.

    The mass moved is c/2, with c = bonus·√(2SL/n). The rewards are learned too, so outcomes are ordered by r + V, and
    the best is the highest reward followed by the best state.
    """

    def estimate(self, context: Context, state: Counts) -> MarkovPlan:
        task, risk = context.task, context.risk
        assert isinstance(risk, Entropic)
        model, highest = state.model(), task.lattice.step * np.array(task.lattice.high, float)
        radius = self.bonus * jnp.sqrt(2 * task.num_states * self._rate(state))
        mass = jnp.where(state.visits() > 0, jnp.minimum(radius / 2, 1), 1)

        def backup(step: Leaf, value: jax.Array) -> jax.Array:
            seen, moved = model.at(step), at_step(mass, step)[..., None]
            outcome = targets_of(task, step, seen, value)
            order = jnp.argsort(outcome, -1)
            outcome = jnp.broadcast_to(jnp.take_along_axis(outcome, order, -1), seen.weight.shape)
            weight = jnp.take_along_axis(seen.weight, order.reshape((1,) * (3 - order.ndim) + order.shape), -1)
            kept = jnp.where(moved < 1, jnp.clip(running_total(weight) - moved, 0, weight), 0)
            best = jnp.full_like(moved, jnp.asarray(highest)[step] + value.max())
            return certainty_equivalent(jnp.append(outcome, best, -1), jnp.append(kept, moved, -1), risk.aversion)

        return iterate(task, backup)
