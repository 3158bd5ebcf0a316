"""The optimistic MDP, after Bastani, Ma, Shen and Xu (2022): the model-based baseline of the paper's Figure 1."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Context, Task
from rsjax.agents.counting import CountingCVaRAgent
from rsjax.agents.outcomes import Counts, Outcomes
from rsjax.agents.shortfall import ShortfallPlan, plan_shortfall
from rsjax.core.kernels import running_total, settle, total
from rsjax.core.node import Leaf
from rsjax.risk import CVaR


class OptimisticMDP(CountingCVaRAgent):
    """Exact CVaR planning in an optimistic version of the empirical model.

    With ε = bonus·√(L / 2n) and L = log(6SAK/δ), each transition probability is lowered by ε, and that mass goes to
    an absorbing state that pays the highest reward. The reward's CDF is lowered by ε, and that mass goes to the highest
    reward. Next state and reward stay coupled as they were observed.
    """

    def _events(self, task: Task) -> int:
        return 6 * task.num_states * task.num_actions

    def estimate(self, context: Context, state: Counts) -> ShortfallPlan:
        task, levels = context.task, jnp.asarray(context.task.lattice.levels)

        def backup(step: Leaf, value: jax.Array, width: int) -> jax.Array:
            seen, tried, rate = self._seen(state, step)
            lowered = _lower_dense if seen.code is None else _lower_sparse
            epsilon = settle(self.bonus * jnp.sqrt(rate / 2))[..., None]
            model = lowered(seen, tried, epsilon, levels[step + 1] - levels[step], task.num_states)
            absorbed = jnp.maximum(levels[step + 1] - 1.0 - jnp.arange(value.shape[1]), 0)
            return model.expect(settle(jnp.concatenate([value, absorbed[None]])), width)

        assert isinstance(context.risk, CVaR)
        return plan_shortfall(task, context.risk.tau, backup)


def _share_kept(mass: jax.Array, up_to: jax.Array, epsilon: jax.Array) -> jax.Array:
    """The part of `mass` that stays when ε is taken from the bottom of a pile that reaches `up_to` at its top."""
    return settle(jnp.clip(up_to - epsilon, 0, mass) / jnp.where(mass > 0, mass, 1))


def _lower_dense(seen: Outcomes, tried: jax.Array, epsilon: jax.Array, top: Leaf, absorbing: int) -> Outcomes:
    joint = seen.weight.reshape(*tried.shape, absorbing, seen.span)
    to_state, to_reward = settle((total(joint, -1), total(joint, -2)))
    staying = joint * _share_kept(to_state, to_state, epsilon)[..., None]
    joint = settle(jnp.concatenate([staying, total(joint - staying, -2)[..., None, :]], -2))
    kept = joint * _share_kept(to_reward, running_total(to_reward), epsilon)[..., None, :]
    raised = settle(total(joint - kept, -1) + (~tried[..., None] & (np.arange(absorbing + 1) == absorbing)))
    weight = kept + raised[..., None] * (jnp.arange(seen.span) == top)
    return seen.replace(weight=settle(weight.reshape(*tried.shape, -1)))


def _lower_sparse(seen: Outcomes, tried: jax.Array, epsilon: jax.Array, top: Leaf, absorbing: int) -> Outcomes:
    state, shift, weight = seen.next_state, seen.shift, seen.weight

    def mass(related: jax.Array) -> jax.Array:
        return total(related * weight[..., None, :], -1)

    to_state = mass(state[..., None] == state[..., None, :])
    stays = _share_kept(to_state, to_state, epsilon)
    own, other = shift[..., None], shift[..., None, :]
    keeps = _share_kept(mass(other == own), mass(other <= own), epsilon)
    best = total(weight * (1 - stays) * (1 - keeps), -1) + ~tried
    weights = [weight * stays * keeps, weight * stays * (1 - keeps), weight * (1 - stays) * keeps, best[..., None]]
    codes = [(state, shift), (state, top), (absorbing, shift), (jnp.full_like(state[..., :1], absorbing), top)]
    return Outcomes(jnp.concatenate(weights, -1), jnp.concatenate([t * seen.span + r for t, r in codes], -1), seen.span)
