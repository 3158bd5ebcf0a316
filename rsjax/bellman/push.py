"""One step of the forward recursion on an occupancy [S, levels], by a dense kernel or by sparse outcomes.

A rule is [S, levels] actions or [S, levels, A] probabilities. The result has `levels` columns.
"""

import functools
import operator

import jax
import jax.numpy as jnp

from rsjax.core.kernels import matmul, resize


def push_dense(kernel: jax.Array, rule: jax.Array, occupancy: jax.Array, levels: int) -> jax.Array:
    """The next occupancy, from the kernel [S, A, S, M]."""
    states, actions, _, span = kernel.shape
    chosen = rule[:, None] == jnp.arange(actions)[:, None] if rule.ndim == 2 else jnp.swapaxes(rule, 1, 2)
    weights = (occupancy[:, None] * chosen).reshape(states * actions, -1)
    moved = matmul(kernel.reshape(states * actions, -1).T, weights).reshape(states, span, -1)
    shifts = range(min(span, levels))
    return functools.reduce(operator.add, (resize(moved[:, shift], levels, before=shift) for shift in shifts))


def push_sparse(
    next_state: jax.Array, shift: jax.Array, probability: jax.Array, rule: jax.Array, occupancy: jax.Array, levels: int
) -> jax.Array:
    """The next occupancy, from [S, A, O] outcomes."""
    states, actions, outcomes = probability.shape
    state, level = jnp.arange(states)[:, None], jnp.arange(occupancy.shape[1])

    def add(index: jax.Array, moved: jax.Array) -> jax.Array:
        if rule.ndim == 2:
            where, mass = (state, rule, index), occupancy
        else:
            action = index // outcomes
            where, mass = (state, action, index % outcomes), occupancy * rule[:, :, action]
        return moved.at[next_state[where], level + shift[where]].add(mass * probability[where], mode="drop")

    count = outcomes if rule.ndim == 2 else actions * outcomes
    return jax.lax.fori_loop(0, count, add, jnp.zeros((states, levels), occupancy.dtype))
