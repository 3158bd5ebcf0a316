"""The rewards of a step, and the least and greatest return to which they can add up."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index
from rsjax.core.numerics import at_step, backward, once_on_host
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.model import MDP


def step_rewards(mdp: MDP, step: Index, rounded: bool) -> jax.Array:
    """The [S, A, O] discounted rewards of a step: the lattice's if `rounded`, and else the MDP's own."""
    if rounded:
        return lattice_rewards(mdp.lattice, step, at_step(mdp.shift, step))
    rewards = at_step(mdp.reward, step)
    if mdp.terminal_reward is not None:
        last = mdp.discount * jnp.asarray(mdp.terminal_reward)[at_step(mdp.next_state, mdp.horizon - 1)]
        rewards += jnp.where(step == mdp.horizon - 1, last, 0)
    return jnp.asarray(mdp.discount ** np.arange(mdp.horizon, dtype=np.float64))[step] * rewards


def lattice_rewards(lattice: Lattice, step: Index | slice, shift: Array) -> jax.Array:
    """The rewards that have these shifts at a step."""
    return lattice.step * (jnp.asarray(np.asarray(lattice.low, np.float64))[step] + shift)


@jax.jit(static_argnums=1)
def return_bounds(mdp: MDP, rounded: bool) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest return that some policy gets with positive probability, in reward units."""

    def back_up(ends: jax.Array, step: Index, _: range) -> tuple[jax.Array, None]:
        rewards = step_rewards(mdp, step, rounded)  # `ends` is minus the least, and the greatest, from each state on.
        totals = jnp.stack([-rewards, rewards]) + ends[:, at_step(mdp.next_state, step)]
        return jnp.where(at_step(mdp.probability, step) > 0, totals, -jnp.inf).max((2, 3)), None

    ends = backward(back_up, jnp.zeros((2, mdp.num_states)), [range(mdp.horizon)])[0]
    lowest, highest = jnp.where(mdp.start > 0, ends, -jnp.inf).max(1)
    return 0.0 - lowest, highest


def reachable_returns(mdp: MDP) -> tuple[float, float]:
    """The `return_bounds` of the unrounded rewards, in float64, for an MDP that is not traced."""
    lowest, highest = once_on_host(return_bounds)(mdp, False)
    return float(lowest) + 0.0, float(highest)
