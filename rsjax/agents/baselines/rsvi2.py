"""RSVI2, after Fei, Yang, Chen and Wang (2021)."""

import jax
import jax.numpy as jnp

from rsjax.agents.baselines.counting import CountingEntropicAgent
from rsjax.agents.objectives import aversion_of
from rsjax.agents.protocol import Context, Decision, resolved
from rsjax.operators import Counts, hoeffding_bonus, value_iteration


class RSVI2(CountingEntropicAgent):
    """Value iteration for entropic risk on the empirical model, with a bonus on the exponential scale.

    With β = −aversion, and values counted from the lowest that remains so that they lie in [0, R],

        exp(βQ_h(s, a)) = Ê[exp(β(r + V_{h+1}(s′)))] + bonus·(exp(βR) − 1)·√(SL/n),    L = log(HSAK/δ).

    Q is clipped at R, and a pair that was never tried gets that value.
    """

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        task, scale, log_term = context.task, resolved(self.bonus), resolved(self.log_term)
        bonus = hoeffding_bonus(state, scale * task.range_to_go, task.num_states * log_term)
        bonus = jnp.where(state.visits() > 0, bonus, jnp.inf)
        return Decision(value_iteration(task, state.model(), bonus, aversion=aversion_of(context)).policy)
