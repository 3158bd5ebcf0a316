"""What a learner has seen of (next state, reward), and expectations under it."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Task
from rsjax.core.errors import InputError
from rsjax.core.kernels import MOST_UNROLLED_TERMS, add_up, matmul, resize, settle, total
from rsjax.core.node import Leaf, Node, static
from rsjax.core.steps import at_step
from rsjax.mdp import Trajectory

# A gathered element costs about as much as this many multiply-adds in a matrix product.
_GATHER_COST = 8
_MOST_SLICED_SHIFTS = 32
_MOST_COMPARED_ENTRIES = 1024


class Outcomes(Node):
    """Weights on C outcomes, each coded as ``next_state * span + shift``.

    Attributes:
        weight: [..., C]. Weights need not be probabilities.
        code: The outcome of each column: [..., C] like `weight`, or [C] for every row, or None if column c is code c.
        span: M.
    """

    weight: jax.Array
    code: jax.Array | None
    span: int = static()

    @property
    def next_state(self) -> Leaf:
        """The next state of each column."""
        return self._codes() // self.span

    @property
    def shift(self) -> Leaf:
        """The reward of each column, as an index."""
        return self._codes() % self.span

    def _codes(self) -> Leaf:
        return np.arange(self.weight.shape[-1]) if self.code is None else jnp.maximum(self.code, 0)

    def read(self, value: jax.Array) -> jax.Array:
        """``value[next_state]`` for each column, from a vector over states."""
        return jnp.repeat(value, self.span) if self.code is None else value[self.next_state]

    def columns(self, value: jax.Array, width: int) -> jax.Array:
        """``value[next_state, u + shift]`` for each column and each u below `width`. It is 0 beyond `value`."""
        padded = resize(value, width + self.span - 1)
        if self.code is None and self.span <= _MOST_SLICED_SHIFTS:
            return jnp.stack([padded[:, shift : shift + width] for shift in range(self.span)], 1).reshape(-1, width)
        window = jnp.vectorize(
            lambda state, shift: jax.lax.dynamic_slice(padded, (state, shift), (1, width))[0], signature="(),()->(w)"
        )
        return window(self.next_state, self.shift)

    def expect(self, value: jax.Array, width: int) -> jax.Array:
        """The weighted sum of `columns`: [..., width]."""
        if self.code is None and self.weight.shape[-1] <= MOST_UNROLLED_TERMS:
            padded = resize(value, width + self.span - 1)
            places = zip(self.next_state, self.shift, strict=True)
            return add_up(self.weight[..., c : c + 1] * padded[t, r : r + width] for c, (t, r) in enumerate(places))
        columns = self.columns(value, width)
        if columns.ndim > 2:
            return total(self.weight[..., None] * columns, -2)
        flat = matmul(self.weight.reshape(-1, len(columns)), settle(columns))
        return flat.reshape(*self.weight.shape[:-1], width)


def outcome_codes(task: Task, trajectory: Trajectory) -> jax.Array:
    """The code of each step's outcome: [H]."""
    return trajectory.observation[1:] * task.lattice.span + trajectory.shift


def slot_of(codes: jax.Array, code: jax.Array) -> jax.Array:
    """The column of `codes` [..., C] that holds `code` [...], else the first free one. Free columns hold -1."""
    return jnp.argmax((codes == code[..., None]) | (codes < 0), -1).astype(jnp.int32)


class Counts(Node):
    """How often each outcome has followed each (step, state, action).

    Small problems have a column for every (next state, reward). Others have O columns, given to outcomes as they
    are first seen, so that memory follows the problem's own size.

    Attributes:
        count: [T, S, A, C] integers. T is 1 where the steps are pooled.
        code: [T, S, A, C], or None with a column for every outcome.
        span: M.
    """

    count: jax.Array
    code: jax.Array | None
    span: int = static()

    @classmethod
    def empty(cls, task: Task, *, pooled: bool = False, dense: bool = False) -> Self:
        """No counts yet. `pooled` shares them between the steps of a stationary problem.

        `dense` asks for a column for every outcome, whatever the size.
        """
        if pooled and not task.stationary:
            raise InputError(
                "pooled is true, but this problem changes with the step or is discounted; set it to false."
            )
        shape, span = (1 if pooled else task.horizon, task.num_states, task.num_actions), task.lattice.span
        if dense or task.num_states * span <= _GATHER_COST * task.num_outcomes:
            return cls(jnp.zeros((*shape, task.num_states * span), jnp.int32), None, span)
        empty = jnp.zeros((*shape, task.num_outcomes), jnp.int32)
        return cls(empty, empty - 1, span)

    def add(self, task: Task, trajectory: Trajectory) -> Self:
        """The counts with one more episode."""
        horizon, pooled = task.horizon, len(self.count) < task.horizon
        seen = outcome_codes(task, trajectory)
        place = (jnp.arange(horizon) * (not pooled), trajectory.observation[:-1], trajectory.action)
        if self.code is None and self.count[0].size * horizon <= _MOST_COMPARED_ENTRIES:
            entry = settle((place[1] * task.num_actions + place[2]) * self.count.shape[-1] + seen)
            hits = entry[:, None, None, None] == np.arange(self.count[0].size).reshape(self.count.shape[1:])
            hits = hits.astype(jnp.int32)
            return self.replace(count=self.count + (total(hits) if pooled else hits))
        if self.code is None:
            return self.replace(count=self.count.at[*place, seen].add(1))
        if not pooled:
            return self._record(place, seen)
        # One episode can meet two new outcomes of one pair, and they must not take the same column.
        return jax.lax.scan(lambda counts, row: (counts._record(*row), None), self, (place, seen))[0]

    def _record(self, place: tuple[jax.Array, ...], seen: jax.Array) -> Self:
        assert self.code is not None
        where = (*place, slot_of(self.code[place], seen))
        return self.replace(count=self.count.at[where].add(1), code=self.code.at[where].set(seen))

    def visits(self) -> jax.Array:
        """n(h, s, a), as floats: [T, S, A]."""
        return total(self.count, -1).astype(float)

    def outcomes(self, step: Leaf) -> Outcomes:
        """One step's counts, as floats: [S, A, C]."""
        code = None if self.code is None else at_step(self.code, step)
        return Outcomes(at_step(self.count, step).astype(float), code, self.span)

    def empirical(self, step: Leaf) -> Outcomes:
        """One step's empirical model. A pair that was never tried has no weight at all."""
        seen = self.outcomes(step)
        return seen.replace(weight=settle(seen.weight / jnp.maximum(total(seen.weight, -1), 1)[..., None]))
