"""The optimistic MDP, after Bastani, Ma, Shen and Xu (2022): the model-based baseline of the paper's Figure 1."""

import jax.numpy as jnp

from rsjax.agents.base import Context, Task
from rsjax.agents.counting import CountingCVaRAgent
from rsjax.operators import Counts, Induction, backward_induction


class OptimisticMDP(CountingCVaRAgent):
    """Exact CVaR planning in an optimistic version of the empirical model.

    With ε = bonus·√(L / 2n) and L = log(6SAK/δ), each transition probability is lowered by ε, and that mass goes to
    an absorbing state that pays the highest reward. The reward's CDF is lowered by ε, and that mass goes to the highest
    reward. Next state and reward stay coupled as they were observed.
    """

    def _events(self, task: Task) -> int:
        return 6 * task.num_states * task.num_actions

    def estimate(self, context: Context, state: Counts) -> Induction:
        epsilon = self.bonus * jnp.sqrt(self._rate(state) / 2)
        return backward_induction(context.task, state.model().replace(radius=epsilon))
