"""One step of the forward recursion on an occupancy [S, levels], by a dense kernel or by sparse outcomes.

A rule is [S, levels] actions or [S, levels, A] probabilities. The result has `levels` columns.
"""

import jax
import jax.numpy as jnp

from rsjax.core.kernels import MOST_UNROLLED_TERMS, add_up, matmul, resize, settle


def push_dense(kernel: jax.Array, rule: jax.Array, occupancy: jax.Array, levels: int) -> jax.Array:
    """The next occupancy, from the kernel [S, A, S, M]."""
    states, actions, _, span = kernel.shape
    chosen = rule[:, None] == jnp.arange(actions)[:, None] if rule.ndim == 2 else jnp.swapaxes(rule, 1, 2)
    weights = (occupancy[:, None] * chosen).reshape(states * actions, -1)
    flat = kernel.reshape(states * actions, states, span)
    if states * actions <= MOST_UNROLLED_TERMS and states * actions * span <= 2 * MOST_UNROLLED_TERMS:
        padded = settle(resize(weights, levels + span - 1, before=span - 1))
        windows = (padded[:, span - 1 - shift :][:, :levels] for shift in range(span))
        return settle(add_up(matmul(flat[:, :, shift].T, window) for shift, window in enumerate(windows)))
    moved = settle(matmul(flat.reshape(len(flat), -1).T, weights)).reshape(states, span, -1)
    return add_up(resize(moved[:, shift], levels, before=shift) for shift in range(min(span, levels)))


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
