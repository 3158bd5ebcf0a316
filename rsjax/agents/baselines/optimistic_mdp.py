"""The optimistic MDP, after Bastani, Ma, Shen and Xu (2022): the model-based baseline of the paper's Figure 1."""

import jax

from rsjax.agents.baselines.counting import CountingCVaRAgent
from rsjax.agents.objectives import tau_of
from rsjax.agents.protocol import Context, Decision, Task, resolved
from rsjax.operators import Counts, backward_induction, best_threshold, hoeffding_bonus


class OptimisticMDP(CountingCVaRAgent):
    """Exact CVaR planning in an optimistic version of the empirical model.

    With ε = bonus·√(L / 2n) and L = log(6SAK/δ), each transition probability is lowered by ε, and that mass goes to
    an absorbing state that pays the highest reward. The reward's CDF is lowered by ε, and that mass goes to the highest
    reward. Next state and reward stay coupled as they were observed.
    """

    def _events(self, task: Task) -> int:
        return 6 * task.num_states * task.num_actions

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        epsilon = hoeffding_bonus(state, resolved(self.bonus), resolved(self.log_term) / 2)
        shortfall = backward_induction(context.task, state.model().replace(radius=epsilon), tau=tau_of(context))
        return Decision(shortfall.greedy(best_threshold(shortfall, tau_of(context))))
