"""A learner's policy on the true reward so far, with a grid of its own."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, InputError, Scalar, static
from rsjax.mdp.policies.budget import BudgetPolicy, Runs
from rsjax.mdp.policies.table import Policy, TablePolicy


class GridPolicy(Policy):
    """A table over (step, state, cell), where the cells are equal parts of the true, discounted reward so far.

    The reward so far y lies in cell ``floor((y − origin[step, state]) * density)``. The first and the last cell go on
    without end. Unlike a lattice, the grid is made of arrays, so a learner can choose it anew from its data.

    Attributes:
        table: [H, S, cells] action indices, or [H, S, cells, A] probabilities.
        origin: [H, S], the reward so far at which the first cell begins.
        density: The number of cells in one unit of reward.
        discount: The problem's discount.
        num_actions: A.
    """

    table: Array
    origin: Array
    density: Scalar
    discount: float = static()
    num_actions: int = static()

    @classmethod
    def _of(cls, policy: TablePolicy, discount: float) -> Self:
        """The policy that reads a table at the point of its lattice that is nearest to the true reward so far."""
        width, lattice = max(block.shape[2] for block in policy.blocks), policy.lattice
        ends = ([(0, 0), (0, 0), (0, width - block.shape[2]), (0, 0)][: block.ndim] for block in policy.blocks)
        table = jnp.concatenate([jnp.pad(block, end, "edge") for block, end in zip(policy.blocks, ends, strict=True)])
        spacing, base = (1.0, 0.0) if lattice is None else (lattice.step, np.asarray(lattice.base[:-1], np.float64))
        # A round reward is often halfway between two points, and rounding errors must not decide its cell.
        origin = spacing * (base - 0.499 - jnp.asarray(policy.offset, float))
        origin = jnp.broadcast_to(origin[:, None], table.shape[:2])
        return cls(table, origin, jnp.asarray(1 / spacing, float), discount, policy.num_actions)

    def __repr__(self) -> str:
        kind = "randomised" if self.randomised else "deterministic"
        return f"GridPolicy({self.horizon} steps, {kind}, acts on the true reward so far)"

    @property
    def horizon(self) -> int:
        """H."""
        return self.origin.shape[-2]

    @property
    def num_states(self) -> int:
        """S."""
        return self.origin.shape[-1]

    @property
    def randomised(self) -> bool:
        """Whether the table holds probabilities."""
        return self.table.ndim == self.origin.ndim + 2

    @property
    def is_markov(self) -> bool:
        """Whether there is only one cell."""
        return self.table.shape[self.origin.ndim] == 1

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A probabilities at `step`. `so_far` is the sum of the earlier rewards, discounted and not rounded."""
        entry = self._act(step, observation, so_far, jnp)
        return entry if self.randomised else jax.nn.one_hot(entry, self.num_actions)

    def _act(self, step: Index, state: Index, so_far: Scalar, xp: Any = np) -> Any:
        """The action, or the A probabilities, of each state and reward so far."""
        cell = xp.floor((so_far - xp.asarray(self.origin)[step, state]) * self.density)
        return xp.asarray(self.table)[step, state, cell.clip(0, self.table.shape[2] - 1).astype(np.int32)]

    def _in_runs(self) -> BudgetPolicy:
        """A deterministic policy in NumPy, as runs of the budget −y. That budget stays in the money of step 0."""
        cells, width = self.table.shape[2], 1 / float(self.density)
        sizes = {"cells": cells, "horizon": self.horizon, "num_actions": self.num_actions}
        runs, edge = [Runs.of(rule[:, ::-1]) for rule in self.table], -cells * width - np.asarray(self.origin, float)
        return BudgetPolicy._of(runs, edge, threshold=0.0, width=width, discount=1.0, **sizes)

    def _check_arrays(self) -> None:
        """Require the arrays of one policy."""
        table, origin = np.asarray(self.table), np.asarray(self.origin)
        fits = origin.ndim == 2 and table.shape[:2] == origin.shape and table.ndim > 2 and table.size > 0
        fits = fits and table.shape[3:] in ((), (self.num_actions,)) and np.ndim(self.density) == 0
        fits = fits and bool(self.density > 0) and bool(np.isfinite(origin).all())
        if not (fits and 0 <= table.min() <= table.max() <= max(self.num_actions - 1, 1)):
            raise InputError(
                f"the policy has a table of shape {table.shape} and origins of shape {origin.shape}, which do not make "
                "one policy, or it holds an action that does not exist. Take a single policy out of a batch."
            )
