"""One step of the forward push on an occupancy [S, levels], by dense transitions or by sparse outcomes.

A rule is [S, levels] actions or [S, levels, A] probabilities. The result has `levels` columns.
"""

import chex
import jax
import jax.numpy as jnp

from rsjax.core.numerics import add_up, matmul, resize
from rsjax.core.numerics.arrays import MOST_UNROLLED_TERMS
from rsjax.core.xla.barriers import materialise

_ENTRY_COST = 8  # Scattering one entry costs about as much as adding this many as part of a row.


def push_dense(transitions: jax.Array, rule: jax.Array, occupancy: jax.Array, levels: int) -> jax.Array:
    """The next occupancy, from the transitions [S, A, S, M]."""
    states, actions, _, span = transitions.shape
    weights, flat = _by_pair(rule, occupancy, actions), transitions.reshape(states * actions, states, span)
    if len(flat) <= MOST_UNROLLED_TERMS and len(flat) * span <= 2 * MOST_UNROLLED_TERMS:
        windows = enumerate(_shifted(weights, span, levels))
        return materialise(add_up(matmul(flat[:, :, shift].T, window) for shift, window in windows))
    moved = materialise(matmul(flat.reshape(len(flat), -1).T, weights)).reshape(states, span, -1)
    return add_up(resize(moved[:, shift], levels, before=shift) for shift in range(min(span, levels)))


def push_independent(
    moves: jax.Array, pays: jax.Array, rule: jax.Array, occupancy: jax.Array, levels: int
) -> jax.Array:
    """The next occupancy, from independent laws of the next state [S, A, S] and of the reward [S, A, M]."""
    states, actions, span = pays.shape
    windows = enumerate(_shifted(_by_pair(rule, occupancy, actions), span, levels))
    paid = materialise(add_up(pays[:, :, shift].reshape(-1, 1) * window for shift, window in windows))
    return materialise(matmul(moves.reshape(-1, states).T, paid))


def _by_pair(rule: jax.Array, occupancy: jax.Array, actions: int) -> jax.Array:
    """The occupancy of (state, action, level), as [S·A, levels]."""
    chex.assert_shape(rule, occupancy.shape if rule.ndim == 2 else (*occupancy.shape, actions))
    chosen = rule[:, None] == jnp.arange(actions)[:, None] if rule.ndim == 2 else jnp.swapaxes(rule, 1, 2)
    return (occupancy[:, None] * chosen).reshape(-1, occupancy.shape[1])


def _shifted(weights: jax.Array, span: int, levels: int) -> list[jax.Array]:
    """`weights` moved right by each shift."""
    padded = materialise(resize(materialise(weights), levels + span - 1, before=span - 1))
    return [padded[:, span - 1 - shift :][:, :levels] for shift in range(span)]


def push_sparse(
    next_state: jax.Array, shift: jax.Array, probability: jax.Array, rule: jax.Array, occupancy: jax.Array, levels: int
) -> jax.Array:
    """The next occupancy, from [S, A, O] outcomes."""
    states, actions, outcomes = probability.shape
    width = occupancy.shape[1]
    if rule.ndim == 2 and (actions > _ENTRY_COST or width < _ENTRY_COST * actions):
        state, level = jnp.arange(states)[:, None], jnp.arange(width)

        def add_entries(outcome: jax.Array, moved: jax.Array) -> jax.Array:
            where = state, rule, outcome
            return moved.at[next_state[where], level + shift[where]].add(occupancy * probability[where], mode="drop")

        return jax.lax.fori_loop(0, outcomes, add_entries, jnp.zeros((states, levels), occupancy.dtype))

    weights = materialise(_by_pair(rule, occupancy, actions))
    numbers = jax.lax.ScatterDimensionNumbers((1,), (0,), (0, 1))

    def add_rows(outcome: jax.Array, moved: jax.Array) -> jax.Array:
        places = jnp.stack([next_state[..., outcome].ravel(), shift[..., outcome].ravel()], -1)
        rows = weights * probability[..., outcome].reshape(-1, 1)
        return jax.lax.scatter_add(moved, places, rows, numbers, mode="clip")

    # No shift reaches `levels`, so every row fits.
    return jax.lax.fori_loop(0, outcomes, add_rows, jnp.zeros((states, levels + width), occupancy.dtype))[:, :levels]
