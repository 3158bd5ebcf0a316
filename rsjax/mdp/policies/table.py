"""Policies: functions of (step, observation, reward so far)."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, InputError, Node, Scalar, check_count, finite_array, is_traced, static
from rsjax.core.numerics import stages
from rsjax.core.numerics.arrays import look_up, take_columns
from rsjax.mdp.inputs import probability_array
from rsjax.mdp.lattice import Lattice


class Policy(Node):
    """A policy of the augmented MDP (Section 5): π_h(a | observation, reward so far).

    A subclass is a pytree that gives `action_probs`. A threshold that it acts on is one of its own fields.
    """

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A probabilities at `step` (from 0).

        In an MDP the observation is the state's index, and `so_far` the sum of the earlier rewards, each discounted.
        They are rounded only if the problem has a `resolution`.
        """
        raise NotImplementedError


class TablePolicy(Policy):
    """A policy stored as tables over (step, state, column), where the column follows the reward so far.

    At step h and level y the column is ``y + offset[h]``, clipped to the table. A table with one column is a Markov
    policy. Use `markov` or `from_levels` unless the width changes with the step, or the columns are a window of the
    levels.

    Attributes:
        blocks: The tables of consecutive steps. Each is [steps, S, columns] action indices, or
            [steps, S, columns, A] probabilities.
        offset: [H] integers. This is where a CVaR policy holds its threshold.
        num_actions: A.
        lattice: The lattice that gives levels their meaning. None for a Markov policy.
    """

    blocks: tuple[Array, ...]
    offset: Array
    num_actions: int = static()
    lattice: Lattice | None = static(default=None)

    @classmethod
    def markov(cls, table: Any, num_actions: int | None = None) -> Self:
        """The policy with [H, S] action indices, or [H, S, A] probabilities, whatever the reward so far."""
        return cls._checked(table, 2, num_actions, None)

    @classmethod
    def from_levels(cls, table: Any, lattice: Lattice, num_actions: int | None = None) -> Self:
        """The policy with [H, S, levels] action indices, or [H, S, levels, A] probabilities.

        It needs a column for each of the ``lattice.levels[-2]`` levels of the last step, or one column for all.
        """
        if not isinstance(lattice, Lattice):
            raise InputError(f"lattice is a {type(lattice).__name__}; give the lattice of the MDP or the task.")
        policy = cls._checked(table, 3, num_actions, lattice)
        (steps, _, columns), levels = policy.blocks[0].shape[:3], lattice.levels[-2]
        if steps != len(lattice.low) or 1 < columns < levels:
            raise InputError(
                f"the policy's table has {steps} steps and {columns} columns; its lattice needs {len(lattice.low)} "
                f"steps and {levels:,} columns, one for each level of the reward so far. For a window of levels, "
                "give its offset to TablePolicy(blocks, offset, num_actions, lattice)."
            )
        return policy

    @classmethod
    def _checked(cls, table: Any, axes: int, num_actions: int | None, lattice: Lattice | None) -> Self:
        traced = is_traced(table)
        table = jnp.asarray(table) if traced else finite_array("the policy's table", table)
        if not table.size:
            raise InputError(f"the policy's table has shape {table.shape}, so it is empty.")
        if table.ndim == axes:
            if traced and num_actions is None:
                raise InputError("num_actions is needed for a traced table of actions; pass it.")
            count = int(table.max()) + 1 if num_actions is None else check_count("num_actions", num_actions)
            if not traced and (wrong := (table != np.round(table)) | (table < 0) | (table >= count)).any():
                raise InputError(
                    f"the policy's table holds {table[wrong][0]:g}; actions are indices from 0 to {count - 1}."
                )
            if traced:  # The cast would turn NaN or 256 into action 0. A check will refuse -1.
                table = table + jnp.int32(0)
                table = jnp.where((table == jnp.round(table)) & (table >= 0) & (table < count), table, -1)
            table = table.astype(action_dtype(count))
        elif table.ndim == axes + 1:
            count, table = table.shape[-1], table * 1.0
            table = table if traced else probability_array("the policy's table", table)
            if not traced and ((table < 0).any() or np.abs(table.sum(-1) - 1).max() > 1e-4):
                raise InputError("the policy's action probabilities must be at least 0 and sum to 1 on the last axis.")
            table = table if traced else table / table.sum(-1, keepdims=True)
        else:
            inner = "H, S" if axes == 2 else "H, S, levels"
            raise InputError(f"the policy's table has shape {table.shape}; it must be ({inner}) or ({inner}, A).")
        return cls((table[:, :, None] if axes == 2 else table,), np.zeros(len(table), np.int32), count, lattice)

    def __repr__(self) -> str:
        kind = "Markov" if self.is_markov else "acts on the reward so far"
        return f"TablePolicy({self.horizon} steps, {'randomised' if self.randomised else 'deterministic'}, {kind})"

    @property
    def horizon(self) -> int:
        """H."""
        return self.offset.shape[-1]

    @property
    def num_states(self) -> int:
        """S."""
        return self.blocks[0].shape[-2 - self.randomised]

    @property
    def randomised(self) -> bool:
        """Whether the tables hold probabilities."""
        return bool(jnp.issubdtype(self.blocks[0].dtype, jnp.floating))

    @property
    def is_markov(self) -> bool:
        """Whether the tables have no column for the reward so far."""
        return all(block.shape[-1 - self.randomised] == 1 for block in self.blocks)

    def _stages(self) -> list[range]:
        """Stages of the horizon, each of which lies within one block."""
        return stages(self.horizon, self._firsts())

    def _lookup(self, stage: range, step: Index, state: Index, level: Index) -> jax.Array:
        """The action, or the A probabilities, at a step of `stage`."""
        block, first = self._block(stage)
        return look_up(block, step - first, state, self._column(block, step, level))

    def _rule(self, stage: range, step: Index, levels: int) -> jax.Array:
        """The decision rule of a step of `stage`: [S, levels] actions or [S, levels, A] probabilities."""
        block, first = self._block(stage)
        table = block[step - first]
        if block.shape[2] == 1:
            return jnp.broadcast_to(table, (len(table), levels, *table.shape[2:]))
        return take_columns(table, self._column(block, step, jnp.arange(levels, dtype=jnp.int32)))

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A probabilities at `step`, in the state with index `observation`."""
        level: Index = 0
        if self.lattice is not None:
            base = jnp.asarray(np.asarray(self.lattice.base, np.float64))[step]
            level = jnp.round(so_far / self.lattice.step - base).astype(jnp.int32)
        firsts = self._firsts()
        entries = [self._lookup(range(*bounds), step, observation, level) for bounds in itertools.pairwise(firsts)]
        entry = jnp.select([jnp.asarray(step) < end for end in firsts[1:]], entries)
        return entry if self.randomised else jax.nn.one_hot(entry, self.num_actions)

    def _firsts(self) -> list[int]:
        return list(itertools.accumulate((len(block) for block in self.blocks), initial=0))

    def _block(self, stage: range) -> tuple[jax.Array, int]:
        firsts = self._firsts()
        index = max(i for i, first in enumerate(firsts) if first <= stage.start)
        return jnp.asarray(self.blocks[index]), firsts[index]

    def _column(self, block: jax.Array, step: Index, level: Index) -> Array:
        return column_of(level, jnp.asarray(self.offset)[step], block.shape[2])


def column_of(level: Any, offset: Any, width: int) -> Any:
    """The column of a table that serves a level: ``level + offset``, clipped. It may be an int, or any array."""
    column = level + offset
    return min(max(column, 0), width - 1) if isinstance(column, int) else column.clip(0, width - 1)


def step_tables(policy: TablePolicy) -> list[np.ndarray]:
    """The table of each step of a policy that is not traced, in NumPy."""
    return [table for block in policy.blocks for table in np.asarray(block)]


def action_dtype(num_actions: int) -> type[np.signedinteger]:
    """The narrowest type for a table of actions."""
    return np.int8 if num_actions <= 127 else np.int32
