"""Forward pushes that begin within an episode: the law of the reward-to-go from a few places at each step."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, check_shapes
from rsjax.core.numerics import at_step, resize, total
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policies.compact import CompactPolicy
from rsjax.mdp.policies.table import action_dtype
from rsjax.native import calls
from rsjax.operators.forward.steps import push_sparse


def onward_laws(mdp: MDP, policy: TablePolicy, state: Array, level: Array, wanted: Array) -> jax.Array:
    """[H, places, N]: at each step h, the laws of the sum of the shifts from step h + 1 on.

    Each law takes one push of an occupancy [S, N], so the memory is linear in the number of returns.

    Args:
        mdp: The model.
        policy: A table on its lattice.
        state: [H, places], the states at step h + 1.
        level: [H, places], the levels there.
        wanted: [H, places]. The other places cost nothing, and get zeros.
    """
    check_shapes(mdp, state=(state, "H places"), level=(level, "H places"), wanted=(wanted, "H places"))
    if policy.randomised or not native.serves(mdp):
        return _definition(mdp, policy, state, level, wanted)
    return native.dispatch(_after_waiting, _definition, mdp, policy, state, level, wanted)


def every_rule(policy: TablePolicy, levels: int) -> jax.Array:
    """The decision rules of all the steps: [H, S, levels] actions or [H, S, levels, A] probabilities."""
    parts = [jax.vmap(lambda h, s=stage: policy._rule(s, h, levels))(jnp.asarray(stage)) for stage in policy._stages()]
    return jnp.concatenate(parts)


def _definition(mdp: MDP, policy: TablePolicy, state: Array, level: Array, wanted: Array) -> jax.Array:
    size = mdp.lattice.size
    rules = every_rule(policy, size)

    def advance(step: Index, occupancy: jax.Array) -> jax.Array:
        to, shift, chance = (at_step(array, step) for array in (mdp.next_state, mdp.shift, mdp.probability))
        return push_sparse(to, shift, chance, rules[step], occupancy, size)

    def push(place: tuple[jax.Array, ...]) -> jax.Array:
        step, state, level, wanted = place
        occupancy = jnp.zeros((mdp.num_states, size)).at[state, level].set(wanted * 1.0)
        occupancy = jax.lax.fori_loop(jnp.where(wanted, step + 1, mdp.horizon), mdp.horizon, advance, occupancy)
        return jax.lax.dynamic_slice_in_dim(resize(total(occupancy), 2 * size), level, size)

    steps = np.indices(state.shape, np.int32)[0]
    laws = jax.lax.map(push, tuple(jnp.ravel(array) for array in (steps, state, level, wanted)))
    return laws.reshape(*state.shape, size)


def _after_waiting(mdp: MDP, policy: TablePolicy, state: Array, level: Array, wanted: Array) -> jax.Array:
    """The same laws from the kernel of `forward_push`, which always begins at step 0 and level 0.

    The model gets one more action, which stays in its state and pays nothing, and the policy a first column that takes
    it. Offsets hold a push in that column up to its step, and then add its level. So all pushes share the tables.
    """

    def with_waiting(table: Array, entry: Array | int) -> jax.Array:
        return jnp.concatenate([table, jnp.broadcast_to(entry, table[:, :, :1].shape).astype(table.dtype)], 2)

    world = mdp._with(
        next_state=with_waiting(mdp.next_state, np.arange(mdp.num_states)[:, None, None]),
        shift=with_waiting(mdp.shift, 0),
        probability=with_waiting(mdp.probability, np.arange(mdp.num_outcomes) == 0),
    )
    # A level before a table's first column takes that column's action, so copies of it keep such levels from waiting.
    margin, dtype = 0 if policy.is_markov else mdp.lattice.levels[-2], action_dtype(mdp.num_actions + 1)
    heads = tuple(
        jnp.concatenate(
            [jnp.full(block[..., :1].shape, mdp.num_actions, dtype), block[..., :1].repeat(margin, 2), block], 2
        )
        for block in policy.blocks
    )

    def push(step: Array, state: Array, level: Array, wanted: Array) -> jax.Array:
        moving = 1 + margin + jnp.maximum(policy.offset + level, -margin)
        offset = jnp.where(jnp.arange(mdp.horizon) > step, moving, 0)
        start = wanted & (jnp.arange(mdp.num_states) == state)
        return calls.push(world._with(start=start), CompactPolicy(heads, offset))

    return jax.vmap(jax.vmap(push, (None, 0, 0, 0)))(jnp.arange(mdp.horizon), state, level, wanted)
