"""Recursions that need no lattice: entropic risk, of which the mean is the case of aversion 0."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.node import Leaf
from rsjax.core.numerics import first_maximum
from rsjax.core.steps import at_step
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policy import action_dtype
from rsjax.risk.entropic import certainty_equivalent


def step_rewards(mdp: MDP, step: Leaf, *, rounded: bool) -> jax.Array:
    """The [S, A, O] discounted rewards of a step, as the lattice has them or as they were given."""
    if rounded:
        low = jnp.asarray(np.asarray(mdp.lattice.low, np.float64))[step]
        return mdp.lattice.step * (low + at_step(mdp.shift, step))
    return jnp.asarray(mdp.discount ** np.arange(mdp.horizon))[step] * at_step(mdp.reward, step)


def _average(values: jax.Array, probs: jax.Array, aversion: Leaf) -> jax.Array:
    return (probs * values).sum(-1) if aversion is None else certainty_equivalent(values, probs, aversion)


@jax.jit(static_argnames="rounded")
def plan_markov(mdp: MDP, aversion: Leaf, *, rounded: bool) -> tuple[jax.Array, TablePolicy]:
    """The best entropic risk and a Markov policy that has it. An aversion of None is the mean."""

    def back(values: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        probs, rewards = at_step(mdp.probability, step), step_rewards(mdp, step, rounded=rounded)
        outcomes = rewards + values[at_step(mdp.next_state, step)]
        q = jnp.where(at_step(mdp.allowed, step), _average(outcomes, probs, aversion), -jnp.inf)
        values, actions = first_maximum(q, axis=1, scale=jnp.abs(probs * outcomes).sum(-1).max(-1))
        return values, actions.astype(action_dtype(mdp.num_actions))

    values, actions = jax.lax.scan(back, jnp.zeros(mdp.num_states), jnp.arange(mdp.horizon), reverse=True)
    policy = TablePolicy((actions[:, :, None],), jnp.zeros(mdp.horizon, jnp.int32), mdp.num_actions)
    return _average(values, jnp.asarray(mdp.start), aversion), policy
