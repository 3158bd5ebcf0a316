"""Any policy as a table."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.numerics import stages
from rsjax.mdp.model import MDP
from rsjax.mdp.policies.table import Policy, TablePolicy


def tabulate(mdp: MDP, policy: Policy) -> TablePolicy:
    """`policy` as a table on the lattice of `mdp`."""
    lattice = mdp.lattice
    if isinstance(policy, TablePolicy):
        if policy.lattice is None or (policy.lattice.base == lattice.base and policy.lattice.step == lattice.step):
            return policy if policy.num_actions == mdp.num_actions else policy.replace(num_actions=mdp.num_actions)
        if policy.lattice.step == lattice.step:
            moved = np.subtract(lattice.base, policy.lattice.base)[:-1].astype(np.int32)
            return TablePolicy(policy.blocks, policy.offset + moved, mdp.num_actions, lattice)
    return tabulate_whole(mdp, policy)


def tabulate_whole(mdp: MDP, policy: Policy) -> TablePolicy:
    """The action probabilities of `policy` at every step, state and level."""
    lattice = mdp.lattice

    def block(stage: range) -> jax.Array:
        levels = np.arange(lattice.levels[stage[-1]])
        so_far = lattice.step * (np.asarray(lattice.base[stage.start : stage.stop], np.float64)[:, None] + levels)
        over_levels = jax.vmap(policy.action_probs, (None, None, 0))
        over_states = jax.vmap(over_levels, (None, 0, None))
        return jax.vmap(over_states, (0, None, 0))(jnp.asarray(stage), jnp.arange(mdp.num_states), so_far) * 1.0

    blocks = tuple(block(stage) for stage in stages(mdp.horizon))
    return TablePolicy(blocks, np.zeros(mdp.horizon, np.int32), mdp.num_actions, lattice)
