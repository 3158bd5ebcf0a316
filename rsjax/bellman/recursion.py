"""The backward recursion over (state, position) that minimises an expected penalty, in a form that can be traced."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.windows import Penalty, Windows
from rsjax.core.node import Leaf, Node, static
from rsjax.core.numerics import first_minimum
from rsjax.core.steps import at_step, scan_stage
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policy import action_dtype


class Minimum(Node):
    """The least expected penalty of an episode, and how to get it.

    Attributes:
        expected: Its value for each start position from `first` on.
        policy: The policy for threshold 0. Subtracting b from its offset gives the policy for threshold b.
        first: The first start position. A start position is minus the threshold's level.
    """

    expected: Leaf
    policy: TablePolicy
    first: int = static()


@jax.jit
def recurse(mdp: MDP, penalty: Penalty) -> Minimum:
    """Minimise the expected penalty. The shapes of the result depend only on the sizes and the lattice."""
    lattice, windows = mdp.lattice, Windows.of_lattice(mdp.lattice, penalty)
    blocks, offset = [], np.zeros(mdp.horizon, np.int32)
    values, origin = jnp.broadcast_to(penalty.values * 1.0, (mdp.num_states, len(penalty.values))), penalty.origin
    for stage in reversed(windows.stages(mdp.probability[0].size)):
        first, width = windows.cover(stage)
        reach = width + max(lattice.high[step] - lattice.low[step] for step in stage)

        def back(padded: jax.Array, step: Leaf, width: int = width) -> tuple[jax.Array, jax.Array]:
            values, actions = _back_up(mdp, step, padded, width, penalty.scale)
            return _extend(values, 0, padded.shape[1], penalty), actions

        padded, block = scan_stage(back, _extend(values, first - origin, reach, penalty), stage, reverse=True)
        values, origin = padded[:, :width], first
        offset[stage.start : stage.stop] = -first
        blocks.append(block)
    first, width = windows.cover(range(1))
    expected = (jnp.asarray(mdp.start)[:, None] * values[:, first - origin :][:, :width]).sum(0)
    return Minimum(expected, TablePolicy(tuple(reversed(blocks)), offset, mdp.num_actions, lattice), first)


def _extend(values: jax.Array, start: int, width: int, penalty: Penalty) -> jax.Array:
    """Columns `start` to ``start + width`` of `values`, which go on either side with the penalty's slopes."""
    size, end = values.shape[1], start + width
    left = values[:, :1] + penalty.left * (start + jnp.arange(max(min(end, 0) - start, 0)))
    right = values[:, -1:] + penalty.right * (max(start - size, 0) + 1 + jnp.arange(max(end - max(start, size), 0)))
    return jnp.concatenate([left, values[:, max(start, 0) : max(end, 0)], right], 1)


def _back_up(mdp: MDP, step: Leaf, padded: jax.Array, width: int, scale: Leaf) -> tuple[jax.Array, jax.Array]:
    def shifted(state: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(padded, (state, shift), (1, width), allow_negative_indices=False)[0]

    barred = jnp.where(at_step(mdp.allowed, step)[..., None], jnp.zeros(width, padded.dtype), jnp.inf)
    values, actions = first_minimum(add_outcomes(mdp, step, shifted, barred), axis=1, scale=scale)
    return values, actions.astype(action_dtype(mdp.num_actions))


def add_outcomes(mdp: MDP, step: Leaf, term: Callable[..., jax.Array], total: jax.Array) -> jax.Array:
    """`total`, [S, A, ...], plus the expectation of ``term(next state, shift)`` over each pair's outcomes."""

    def add(total: jax.Array, outcome: list[jax.Array]) -> tuple[jax.Array, None]:
        state, shift, probability = outcome
        return total + jnp.expand_dims(probability, range(2, total.ndim)) * jax.vmap(jax.vmap(term))(state, shift), None

    tables = (mdp.next_state, mdp.shift, mdp.probability)
    return jax.lax.scan(add, total, [jnp.moveaxis(at_step(table, step), -1, 0) for table in tables])[0]
