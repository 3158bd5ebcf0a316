"""A policy that acts on the true reward so far, with no lattice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, Scalar, static
from rsjax.mdp.policies.table import Policy, action_dtype


class Runs(NamedTuple):
    """One step's [S, cells] actions, with each run of cells that share an action stored once."""

    counts: np.ndarray  # [S]: the runs of each state.
    first_cell: np.ndarray
    action: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> Self:
        """The runs of a table."""
        begins = np.concatenate([np.ones((len(table), 1), bool), table[:, 1:] != table[:, :-1]], 1)
        state, cell = np.nonzero(begins)
        return cls(np.bincount(state).astype(np.int32), cell.astype(np.int32), table[state, cell])


class BudgetPolicy(Policy):
    """A deterministic policy of the state and the *budget*: what is still to be earned to reach a threshold.

    At step h, with the true discounted reward so far y, the budget in the money of that step is
    ``(threshold − y) / discount ** h``. The budgets of each state are cut into cells of equal width, and the first and
    the last cell go on without end. With no horizon one table serves every step.

    Attributes:
        threshold: The budget at the start, in reward units.
        edge: [T, S], the budget at which the first cell begins.
        first_run: [T·S + 1]. The runs of (step, state) are those from entry ``step * S + state`` to the next.
        first_cell: The cell at which each run begins.
        action: The action of each run.
        width: The width of a cell.
        cells: Their number.
        discount: The problem's discount.
        horizon: H, or `math.inf`.
        num_actions: A.
        certificate: What `rsjax.solve` proved of this policy: a hash of the problem, the measure's SPEC, and a lower
            and an upper bound in reward units. `replace` drops it.
    """

    threshold: Scalar
    edge: Array
    first_run: Array
    first_cell: Array
    action: Array
    width: float = static()
    cells: int = static()
    discount: float = static()
    horizon: float = static()
    num_actions: int = static()
    certificate: tuple[str, str, float, float] | None = static(default=None)

    randomised = False

    @classmethod
    def _of(cls, steps: Sequence[Runs], edge: np.ndarray, **fields: Any) -> Self:
        counts, first_cell, action = map(np.concatenate, zip(*steps, strict=True))
        first_run = np.concatenate([np.zeros(1, np.int32), np.cumsum(counts, dtype=np.int32)])
        action = action.astype(action_dtype(fields["num_actions"]))
        return cls(edge=edge, first_run=first_run, first_cell=first_cell, action=action, **fields)

    def __repr__(self) -> str:
        steps = "no horizon" if self.horizon == math.inf else f"{self.horizon} steps"
        return f"BudgetPolicy({steps}, deterministic, acts on the true reward so far)"

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, and with no certificate."""
        return super().replace(**{"certificate": None, **changes})

    @property
    def num_states(self) -> int:
        """S."""
        return self.edge.shape[1]

    @property
    def is_markov(self) -> bool:
        """Whether no state's action depends on the budget."""
        return len(self.action) == self.edge.size

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A probabilities at `step`. `so_far` is the sum of the earlier rewards, discounted and not rounded."""
        edge, first_run, first_cell, action = map(
            jnp.asarray, (self.edge, self.first_run, self.first_cell, self.action)
        )
        row = jnp.minimum(step, len(edge) - 1) * edge.shape[1] + observation
        worth = jnp.maximum(jnp.asarray(self.discount, float) ** step, jnp.finfo(float).tiny * 1e8)
        cell = ((self.threshold - so_far) / worth - edge.ravel()[row]) / self.width

        def bisect(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = (ends[0] + ends[1]) // 2
            reached = first_cell[middle] <= cell
            return jnp.where(reached, middle, ends[0]), jnp.where(reached, ends[1], middle)

        run = jax.lax.fori_loop(0, self.cells.bit_length(), bisect, (first_run[row], first_run[row + 1]))[0]
        return jax.nn.one_hot(action[run], self.num_actions)

    def _runs_at(self, step: int) -> tuple[slice, np.ndarray]:
        """Where the runs of a step lie, and the state of each. This and the other host methods need NumPy fields."""
        states = self.edge.shape[1]
        firsts = self.first_run[min(step, len(self.edge) - 1) * states :][: states + 1]
        return slice(firsts[0], firsts[-1]), np.repeat(np.arange(states), np.diff(firsts))

    def _cell(self, step: int, state: Any, so_far: Any) -> Any:
        with np.errstate(over="ignore"):
            budget = (self.threshold - so_far) / np.float64(max(self.discount**step, 1e-300))
            cell = (budget - self.edge[min(step, len(self.edge) - 1), state]) / self.width
        return np.clip(cell, 0, self.cells - 1).astype(np.int64)

    def _run_of(self, step: int, state: np.ndarray, so_far: np.ndarray) -> np.ndarray:
        """The index of the run that serves each (state, reward so far)."""
        runs, owner = self._runs_at(step)
        keys, wanted = owner * self.cells + self.first_cell[runs], state * self.cells + self._cell(step, state, so_far)
        return runs.start + np.searchsorted(keys, wanted, "right") - 1

    def _act(self, step: int, state: int, so_far: float) -> int:
        """The action of one state."""
        first, end = self.first_run[min(step, len(self.edge) - 1) * self.edge.shape[1] + state :][:2]
        passed = np.searchsorted(self.first_cell[first:end], self._cell(step, state, so_far), "right")
        return int(self.action[first + passed - 1])

    def _budgets(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The least budget of each run of a step, and the budget at which the next run takes over."""
        runs, state = self._runs_at(step)
        cell = self.first_cell[runs]
        begins = np.where(cell > 0, self.edge[min(step, len(self.edge) - 1), state] + self.width * cell, -np.inf)
        return begins, np.append(np.where(cell[1:] > 0, begins[1:], np.inf), np.inf)
