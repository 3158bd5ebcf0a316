"""A deterministic policy in the form that the native kernels write and read.

Beyond some column, a state of a CVaR policy has one action, its tail. The kernels store only the head of each row,
before that column. `table_of` gives an ordinary `TablePolicy` with the tails filled in, which also remembers the short
form. In a compiled program that only plays and scores the policy, the full table is never read, so XLA drops it.
"""

import copy
import itertools

import jax.numpy as jnp

from rsjax.core.node import Leaf, Node
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.policy import Policy, TablePolicy


class Rules(Node):
    """The tables of a deterministic policy.

    Attributes:
        heads: As `TablePolicy.blocks`, but the entries from a row's end on are undefined.
        offset: As `TablePolicy.offset`.
        ends: [H, S], the column at which each row's tail begins. None if every row is whole.
        tails: [H, S], the action from there on.
    """

    heads: tuple[Leaf, ...]
    offset: Leaf
    ends: Leaf = None
    tails: Leaf = None


def table_of(rules: Rules, num_actions: int, lattice: Lattice) -> TablePolicy:
    """The policy with these rules."""
    if rules.ends is None:
        return TablePolicy(rules.heads, rules.offset, num_actions, lattice)
    blocks, bounds = [], itertools.pairwise(itertools.accumulate(map(len, rules.heads), initial=0))
    for head, (first, end) in zip(rules.heads, bounds, strict=True):
        in_head = jnp.arange(head.shape[2], dtype=jnp.int32) < rules.ends[first:end, :, None]
        blocks.append(jnp.where(in_head, head, rules.tails[first:end, :, None].astype(head.dtype)))
    policy = TablePolicy(tuple(blocks), rules.offset, num_actions, lattice)
    # It is no field, so a copy with other blocks, or one that JAX rebuilds from its leaves, does not inherit it.
    vars(policy)["_rules"] = rules
    return policy


def rules_of(policy: Policy) -> Rules | None:
    """The rules of a plain, deterministic table, and None for any other policy."""
    if type(policy) is not TablePolicy or policy.randomised:
        return None
    return vars(policy).get("_rules", Rules(policy.blocks, None)).replace(offset=policy.offset)


def with_offset(policy: TablePolicy, offset: Leaf) -> TablePolicy:
    """``policy.replace(offset=offset)``, but keeping the short form."""
    moved = copy.copy(policy)
    vars(moved)["offset"] = offset
    return moved
