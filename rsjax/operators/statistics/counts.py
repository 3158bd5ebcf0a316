"""Counting what has followed each step, state and action."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, InputError, Node, static
from rsjax.core.numerics import total
from rsjax.core.xla.barriers import materialise
from rsjax.mdp import Lattice, Task, Trajectory
from rsjax.native import calls
from rsjax.operators.entry import check_episode
from rsjax.operators.outcomes import OutcomeWeights, RealWeights

# A gathered element costs about as much as this many multiply-adds in a matrix product.
_GATHER_COST = 8
_MOST_COMPARED_ENTRIES = 1024


class Counts(Node):
    """How often each outcome has followed each (step, state, action). `model` gives the empirical model, count / n.

    Small problems have a slot for every (next state, reward). Others have O slots, given to outcomes as they
    are first seen, so that memory follows the problem's own size. Where true rewards are paid, a slot also holds its
    reward, so the counts depend on no lattice and no discount.

    Attributes:
        count: [T, S, A, C] integers. T is 1 where the steps are pooled.
        code: [T, S, A, C], as in `OutcomeWeights`, with -1 in a free slot. None with a slot for every outcome.
        span: M.

    >>> import rsjax
    >>> problem = rsjax.envs.zero_mean(horizon=2)
    >>> task, policy = rsjax.agents.Task.of(problem), rsjax.TablePolicy.markov(np.zeros((2, 3)), 2)
    >>> counts = Counts.empty(task).add(task, rsjax.mdp.rollout(problem.mdp, policy, jax.random.key(0)))
    >>> counts.visits().shape, float(counts.visits().sum())
    ((2, 3, 2), 2.0)
    """

    count: jax.Array
    code: jax.Array | None
    span: int = static()

    @classmethod
    def empty(cls, task: Task, *, pooled: bool = False, dense: bool = False) -> "Counts":
        """No counts yet. `pooled` shares them between the steps of a stationary problem.

        `dense` asks for a slot for every next state and shift, whatever the size.
        """
        shape, span = (separate_steps(task, pooled), task.num_states, task.num_actions), task.lattice.span
        empty = jnp.zeros((*shape, task.num_outcomes), jnp.int32)
        if task.true_rewards and not dense:
            return RealCounts(empty, empty - 1, 1, empty.astype(float), task.lattice, task.discount)
        if pooled and (task.discount < 1):
            raise InputError(
                "dense counts are of shifts, which a discount changes at each step; they cannot be pooled."
            )
        if dense or task.num_states * span <= _GATHER_COST * task.num_outcomes:
            return cls(jnp.zeros((*shape, task.num_states * span), jnp.int32), None, span)
        return cls(empty, empty - 1, span)

    def add(self, task: Task, trajectory: Trajectory) -> Self:
        """The counts with one more episode."""
        check_episode(task, trajectory)
        episode = trajectory.observation, trajectory.action, trajectory.shift
        return native.dispatch(calls.count, Counts._add, self, *episode) if native.serves(task) else self._add(*episode)

    def visits(self) -> jax.Array:
        """n(h, s, a), as floats: [T, S, A]."""
        return total(self.count, -1).astype(float)

    def model(self) -> OutcomeWeights:
        """The empirical model: the counts over n. A pair that was never tried has no weight at all."""
        return OutcomeWeights(self.count, self.code, self.span, jnp.maximum(self.visits(), 1))

    def _add(self, states: Array, actions: Array, shifts: Array) -> Self:
        horizon, pooled = len(actions), len(self.count) < len(actions)
        seen = states[1:] * self.span + shifts
        place = (jnp.arange(horizon) * (not pooled), states[:-1], actions)
        if self.code is None and self.count[0].size * horizon <= _MOST_COMPARED_ENTRIES:
            entry = materialise((place[1] * self.count.shape[2] + place[2]) * self.count.shape[-1] + seen)
            hits = entry[:, None, None, None] == np.arange(self.count[0].size).reshape(self.count.shape[1:])
            hits = hits.astype(jnp.int32)
            return self.replace(count=self.count + (total(hits) if pooled else hits))
        if self.code is None:
            return self.replace(count=self.count.at[*place, seen].add(1))
        if not pooled:
            return self._record(place, seen)
        # One episode can meet two new outcomes of one pair, and they must not take the same slot.
        return jax.lax.scan(lambda counts, row: (counts._record(*row), None), self, (place, seen))[0]

    def _record(self, place: tuple[Array, ...], seen: Array) -> Self:
        assert self.code is not None
        where = (*place, slot_of(self.code[place], seen))
        return self.replace(count=self.count.at[where].add(1), code=self.code.at[where].set(seen))


class RealCounts(Counts):
    """`Counts` of the next state and the true reward before the discount. A slot's code is its next state."""

    reward: jax.Array
    lattice: Lattice = static()
    discount: float = static()

    def add(self, task: Task, trajectory: Trajectory) -> Self:
        check_episode(task, trajectory)

        def record(counts: Self, row: Any) -> tuple[Self, None]:
            place, state, paid = row
            assert counts.code is not None
            where = (*place, slot_of(counts.code[place], state, counts.reward[place] == paid[..., None]))
            code, reward = counts.code.at[where].set(state), counts.reward.at[where].set(paid)
            return counts.replace(count=counts.count.at[where].add(1), code=code, reward=reward), None

        states, steps = jnp.asarray(trajectory.observation), jnp.arange(task.horizon, dtype=jnp.int32)
        rows = (
            (steps % len(self.count), states[:-1], trajectory.action),
            states[1:],
            jnp.asarray(trajectory.paid, float),
        )
        # One episode can meet two new outcomes of one pair, and they must not take the same slot.
        return (record(self, rows) if len(self.count) == task.horizon else jax.lax.scan(record, self, rows))[0]

    def model(self) -> RealWeights:
        divisor = jnp.maximum(self.visits(), 1)
        return RealWeights(
            self.count, self.code, 1, divisor, reward=self.reward, lattice=self.lattice, discount=self.discount
        )


def separate_steps(task: Task, pooled: bool) -> int:
    """T: the number of steps that keep their own data."""
    if pooled and not task.stationary:
        raise InputError(
            "pooled is true, but this problem changes with the step, as it does with a terminal reward or with "
            "discounted rewards that are rounded to a resolution; set it to false."
        )
    return 1 if pooled else task.horizon


def slot_of(codes: Array, code: Array, fits: Array | bool = True) -> jax.Array:
    """The slot of `codes` [..., C] that holds `code` [...] and `fits`, else the first free one. Free slots hold -1."""
    return jnp.argmax(((codes == code[..., None]) & fits) | (codes < 0), -1).astype(jnp.int32)
