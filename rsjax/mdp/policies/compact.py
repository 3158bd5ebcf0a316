"""A deterministic policy in the form that the native kernels write and read.

Beyond some column, a state of a CVaR policy has one action, its tail. The kernels store only the head of each row,
before that column. `full_form` gives an ordinary `TablePolicy` with the tails filled in, which also remembers the short
form. In a compiled program that only plays and scores the policy, the full table is never read, so XLA drops it.
"""

import copy
import itertools

import jax.numpy as jnp

from rsjax.core import Array, Index, Node
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.policies.table import Policy, TablePolicy


class CompactPolicy(Node):
    """The head and the tail of each row of a deterministic policy's tables."""

    heads: tuple[Array, ...]  # As `TablePolicy.blocks`, but the entries from a row's end on are undefined.
    offset: Array  # As `TablePolicy.offset`.
    ends: Array | None = None  # [H, S], the column at which each row's tail begins. None if every row is whole.
    tails: Array | None = None  # [H, S], the action from there on.


def full_form(compact: CompactPolicy, num_actions: int, lattice: Lattice) -> TablePolicy:
    """The policy with the tail of every row filled in."""
    if compact.ends is None or compact.tails is None:
        return TablePolicy(compact.heads, compact.offset, num_actions, lattice)
    blocks, bounds = [], itertools.pairwise(itertools.accumulate(map(len, compact.heads), initial=0))
    for head, (first, end) in zip(compact.heads, bounds, strict=True):
        in_head = jnp.arange(head.shape[2], dtype=jnp.int32) < compact.ends[first:end, :, None]
        blocks.append(jnp.where(in_head, head, compact.tails[first:end, :, None].astype(head.dtype)))
    policy = TablePolicy(tuple(blocks), compact.offset, num_actions, lattice)
    # It is no field, so a copy with other blocks, or one that JAX rebuilds from its leaves, does not inherit it.
    vars(policy)["_compact"] = compact
    return policy


def compact_form(policy: Policy) -> CompactPolicy | None:
    """The compact form of a deterministic `TablePolicy`, and None for any other policy."""
    if type(policy) is not TablePolicy or policy.randomised:
        return None
    return vars(policy).get("_compact", CompactPolicy(policy.blocks, policy.offset)).replace(offset=policy.offset)


def with_offset(policy: TablePolicy, offset: Index) -> TablePolicy:
    """``policy.replace(offset=offset)``, but keeping the compact form."""
    moved = copy.copy(policy)
    vars(moved)["offset"] = offset
    return moved
