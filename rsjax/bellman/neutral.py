"""The risk-neutral solution on the true rewards. Budgets are counted from it, and no answer may be worse than it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Index
from rsjax.core.numerics import at_step, backward, first_maximum, once_on_host
from rsjax.mdp import MDP, EndlessPolicy, TablePolicy, action_dtype
from rsjax.mdp.reach import own_rewards


class Neutral(NamedTuple):
    """The best mean from each step and state, in the money of that step. With no horizon, each array has one row."""

    value: np.ndarray  # [H + 1, S].
    action: np.ndarray  # [H, S].
    variance: np.ndarray  # [H + 1, S], of the return under these actions.

    def mean(self, mdp: MDP) -> float:
        """The best mean from the start."""
        return float(mdp.start @ self.value[0])

    def policy(self, mdp: MDP) -> Any:
        """The policy that has it."""
        return markov(mdp, self.action)


def markov(mdp: MDP, actions: np.ndarray) -> TablePolicy | EndlessPolicy:
    """The Markov policy with these [steps, S] actions."""
    actions = actions.astype(action_dtype(mdp.num_actions))
    if mdp.endless:
        return EndlessPolicy(actions, mdp.num_actions)
    return TablePolicy((actions[:, :, None],), np.zeros(len(actions), np.int32), mdp.num_actions)


def plan_neutral(mdp: MDP) -> Neutral:
    """Backward induction on the mean, for an MDP with a horizon."""
    value, action, variance = once_on_host(_backward)(mdp._with(shift=None))
    return Neutral(np.vstack([value, 0 * value[0]]), action, np.vstack([variance, np.zeros(mdp.num_states)]))


@jax.jit
def _backward(mdp: MDP) -> tuple[jax.Array, jax.Array, jax.Array]:
    def back_up(later: tuple[jax.Array, jax.Array], step: Index, _: range) -> tuple[Any, Any]:
        to, probs = at_step(mdp.next_state, step), at_step(mdp.probability, step)
        totals = own_rewards(mdp, step) + mdp.discount * later[0][to]
        q = jnp.where(at_step(mdp.allowed, step), (probs * totals).sum(-1), -jnp.inf)
        value, action = first_maximum(q, axis=1, scale=0.0)
        taken = jnp.arange(mdp.num_states), action
        totals = own_rewards(mdp, step)[taken] + mdp.discount * later[0][to[taken]]
        squares = (totals - value[:, None]) ** 2 + mdp.discount**2 * later[1][to[taken]]
        variance = jnp.where(probs[taken] > 0, probs[taken] * squares, 0).sum(-1)
        return (value, variance), (value, action.astype(action_dtype(mdp.num_actions)), variance)

    return backward(back_up, (jnp.zeros(mdp.num_states),) * 2, [range(mdp.horizon)])[1][0]
