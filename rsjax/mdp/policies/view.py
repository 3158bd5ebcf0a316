"""One policy out of a stack, without a copy of its tables. Choosing it in every episode then costs nothing."""

import itertools
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Index, Scalar
from rsjax.core.numerics import member, to_device
from rsjax.mdp.policies.table import Policy, TablePolicy, column_of


def view_of(stack: Policy, index: Index) -> Policy:
    """Entry `index` of a stack of policies: a view of tables, and a copy of anything else."""
    return PolicyView.of(stack, index) if isinstance(stack, TablePolicy) else member(stack, index)


class PolicyView(TablePolicy):
    """A `TablePolicy` whose blocks are those of a whole stack, of which it is entry `index`."""

    index: Index = 0

    @classmethod
    def of(cls, stack: TablePolicy, index: Index) -> Self:
        """Entry `index` of `stack`."""
        return cls(stack.blocks, jnp.asarray(stack.offset)[index], stack.num_actions, stack.lattice, index)

    def copy(self) -> TablePolicy:
        """The same policy with tables of its own."""
        return TablePolicy(member(to_device(self.blocks), self.index), self.offset, self.num_actions, self.lattice)

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        return self.copy().action_probs(step, observation, so_far)

    def _rule(self, stage: range, step: Index, levels: int) -> jax.Array:
        return self.copy()._rule(stage, step, levels)

    def _lookup(self, stage: range, step: Index, state: Index, level: Index) -> jax.Array:
        block, first = self._block(stage)
        return block[self.index, step - first, state, column_of(level, self.offset[step], block.shape[3])]

    def _firsts(self) -> list[int]:
        return list(itertools.accumulate((block.shape[1] for block in self.blocks), initial=0))
