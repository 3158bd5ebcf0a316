"""UCBVI, after Azar, Osband and Munos (2017)."""

import jax
import jax.numpy as jnp

from rsjax.agents.baselines.counting import CountingAgent
from rsjax.agents.protocol import Context, Decision, resolved
from rsjax.core import check_choice, static
from rsjax.operators import Counts, bernstein_bonus, hoeffding_bonus, value_iteration
from rsjax.risk import Mean, RiskMeasure


class UCBVI(CountingAgent):
    """Value iteration for the mean on the empirical model, plus a bonus, clipped at the highest return that remains.

    Backwards over the steps, Q_h(s, a) = Ê[r + V_{h+1}(s′)] + bonus_h(s, a), where Ê is the mean over the n visits. A
    pair that was never tried gets the highest value.

    Attributes:
        bound: With L = log(HSAK/δ) and R the range of the rewards that remain, "hoeffding" is the bonus R√(L/n).
            "bernstein" is that of `rsjax.operators.BernsteinBonus`.
    """

    bound: str = static(default="hoeffding")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("bound", self.bound, ["hoeffding", "bernstein"])

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return Mean()

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        task, scale, log_term = context.task, resolved(self.bonus), resolved(self.log_term)
        hoeffding = jnp.where(state.visits() > 0, hoeffding_bonus(state, scale * task.range_to_go, log_term), jnp.inf)
        bonus = hoeffding if self.bound == "hoeffding" else bernstein_bonus(state, scale, log_term)
        return Decision(value_iteration(task, state.model(), bonus).policy)
