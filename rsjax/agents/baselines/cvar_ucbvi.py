"""CVaR-UCBVI, after Wang, Kallus and Sun (2023)."""

import jax

from rsjax.agents.baselines.counting import CountingCVaRAgent
from rsjax.agents.objectives import tau_of
from rsjax.agents.protocol import Context, Decision, resolved
from rsjax.core import check_choice, static
from rsjax.operators import Counts, backward_induction, bernstein_bonus, best_threshold, hoeffding_bonus


class CVaRUCBVI(CountingCVaRAgent):
    """The shortfall recursion on the empirical model, less a bonus, clipped at 0.

    With y the reward so far less a threshold, Q_h(s, y, a) = Ê[V_{h+1}(s′, y + r)] − bonus_h(s, a), where Ê is the mean
    over the n visits. The threshold b maximises b − V_1(s_1, −b) / tau.

    Attributes:
        bound: With L = log(HSAK/δ) and R the range of the returns, "hoeffding" is the bonus R√(L/n). "bernstein" is
            that of `rsjax.operators.BernsteinBonus`.
    """

    bound: str = static(default="hoeffding")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("bound", self.bound, ["hoeffding", "bernstein"])

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        task, scale, log_term = context.task, resolved(self.bonus), resolved(self.log_term)
        (low, high), tau = task.return_range, tau_of(context)
        hoeffding = hoeffding_bonus(state, scale * (high - low), log_term)
        bonus = hoeffding if self.bound == "hoeffding" else bernstein_bonus(state, scale, log_term)
        shortfall = backward_induction(task, state.model(), bonus, tau=tau)
        return Decision(shortfall.greedy(best_threshold(shortfall, tau)))
