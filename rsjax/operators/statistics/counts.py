"""Counts of what has followed each step, state and action, and the bonuses made from them."""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, InputError, Node, PyTree, Scalar, check_shapes, static
from rsjax.core.numerics import at_step, total
from rsjax.core.xla.tuning import materialise
from rsjax.mdp import Lattice, Task, Trajectory, Visits
from rsjax.native.calls import Shape, call, typed
from rsjax.operators.induction import Greedy, greedy_minimum, of_action
from rsjax.operators.outcomes import OutcomeWeights, RealWeights, check_episode

# A gathered element costs about as much as this many multiply-adds in a matrix product.
_GATHER_COST = 8
_MOST_COMPARED_ENTRIES = 1024


class Counts(Node):
    """How often each outcome has followed each (step, state, action). `model` gives the empirical model, count / n.

    Small problems have a slot for every (next state, reward). Others have O slots, given to outcomes as they
    are first seen, so that memory follows the problem's own size. Where true rewards are paid, a slot also holds its
    reward, so the counts depend on no lattice and no discount.

    Attributes:
        count: [T, S, A, C] integers, or floats in a run that leaps. T is 1 where the steps are pooled.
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

    def add(self, task: Task, trajectory: Trajectory | Visits) -> Self:
        """The counts with one more episode, or with the `Visits` of many."""
        if isinstance(trajectory, Visits):
            check_shapes(task, count=(trajectory.count, "H S A C"))
            return self._add_visits(trajectory)
        check_episode(task, trajectory)
        return self._add_episode(task, trajectory)

    def visits(self) -> jax.Array:
        """n(h, s, a), as floats: [T, S, A]."""
        return total(self.count, -1).astype(float)

    def model(self) -> OutcomeWeights:
        """The empirical model: the counts over n. A pair that was never tried has no weight at all."""
        return OutcomeWeights(self.count, self.code, self.span, jnp.maximum(self.visits(), 1))

    def _add_episode(self, task: Task, trajectory: Trajectory) -> Self:
        episode = trajectory.observation, trajectory.action, trajectory.shift
        kernel = native.serves(task) and self.count.dtype == jnp.int32
        return native.dispatch(_kernel, Counts._add, self, *episode) if kernel else self._add(*episode)

    def _add_visits(self, visits: Visits) -> Self:
        visits = visits.on_lattice()
        sums, code, _ = tally(self.count.shape, self.code, None, visits, visits.next_state * self.span + visits.shift)
        return self.replace(count=self.count + sums, code=code)

    def _add(self, states: Array, actions: Array, shifts: Array) -> Self:
        horizon, pooled = len(actions), len(self.count) < len(actions)
        seen = states[1:] * self.span + shifts
        pair = (jnp.arange(horizon) * (not pooled), states[:-1], actions)
        if self.code is not None:
            return self._record_steps(pair, seen)
        if self.count[0].size * horizon > _MOST_COMPARED_ENTRIES:
            return self.replace(count=self.count.at[*pair, seen].add(1))
        entry = materialise((pair[1] * self.count.shape[2] + pair[2]) * self.count.shape[-1] + seen)
        entries = np.arange(self.count[0].size).reshape(self.count.shape[1:])
        hits = (entry[:, None, None, None] == entries).astype(jnp.int32)
        return self.replace(count=self.count + (total(hits) if pooled else hits))

    def _record_steps(self, pair: tuple[Array, ...], outcome: PyTree) -> Self:
        if len(self.count) == len(pair[0]):
            return self._record(pair, outcome)
        # Pooled steps go one by one, since two new outcomes of one pair must not take the same slot.
        return jax.lax.scan(lambda counts, row: (counts._record(*row), None), self, (pair, outcome))[0]

    def _record(self, pair: tuple[Array, ...], outcome: PyTree) -> Self:
        code = jnp.asarray(self.code)
        where = (*pair, slot_of(code[pair], outcome))
        return self.replace(count=self.count.at[where].add(1), code=code.at[where].set(outcome))


class RealCounts(Counts):
    """`Counts` of the next state and the true reward before the discount. A slot's code is its next state."""

    code: jax.Array
    reward: jax.Array
    lattice: Lattice = static()
    discount: float = static()

    def _add_visits(self, visits: Visits) -> Self:
        sums, code, reward = tally(self.count.shape, self.code, self.reward, visits, visits.next_state)
        return self.replace(count=self.count + sums, code=code, reward=reward)

    def _add_episode(self, task: Task, trajectory: Trajectory) -> Self:
        states, steps = jnp.asarray(trajectory.observation), jnp.arange(task.horizon, dtype=jnp.int32)
        pair = steps % len(self.count), states[:-1], trajectory.action
        return self._record_steps(pair, (states[1:], jnp.asarray(trajectory.paid, float)))

    def _record(self, pair: tuple[Array, ...], outcome: PyTree) -> Self:
        state, paid = outcome
        where = (*pair, slot_of(self.code[pair], state, self.reward[pair] == paid[..., None]))
        code, reward = self.code.at[where].set(state), self.reward.at[where].set(paid)
        return self.replace(count=self.count.at[where].add(1), code=code, reward=reward)

    def model(self) -> RealWeights:
        n = jnp.maximum(self.visits(), 1)
        return RealWeights(
            self.count, self.code, 1, n, reward=self.reward, lattice=self.lattice, discount=self.discount
        )


def _kernel(counts: PyTree, states: Array, actions: Array, shifts: Array) -> PyTree:
    """`Counts._add` in place. The kernel writes over its tables, so each run of a batch needs its own."""
    tables = {name: table for name in ("count", "code") if (table := getattr(counts, name)) is not None}
    call = jax.ffi.ffi_call(
        "rsjax_count",
        [Shape(table.shape, np.int32) for table in tables.values()],
        vmap_method="broadcast_all",
        input_output_aliases={1 + index: index for index in range(len(tables))},
    )
    updated = call(*typed(np.int32, actions, counts.count, counts.code, states, shifts), span=np.int32(counts.span))
    return counts.replace(**dict(zip(tables, updated, strict=True)))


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


def tally(shape: tuple[int, ...], code: Array | None, reward: Array | None, visits: Visits, outcome: Array) -> PyTree:
    """The visits in a table of this `shape` [T, S, A, C], and its `code` and `reward` with a slot for each new outcome.

    `outcome` is the code of each column of `visits`. The table's codes are [T, S, A, C], or [T, C] where all the pairs
    share their slots, or None if outcome c has slot c.
    """
    count = visits.pooled if shape[0] == len(outcome) == 1 else visits.count
    slots = jax.tree.map(lambda table: jnp.reshape(table, (-1, shape[-1])), (code, reward))
    given: PyTree = jnp.asarray(count), *slots, None if reward is None else visits.paid, outcome
    forms = (functools.partial(form, shape) for form in (_tally_kernel, _tally))
    sums, *slots = native.dispatch(*forms, *given) if native.backend() == "native" else _tally(shape, *given)
    return sums.reshape(shape), *jax.tree.map(lambda table: table.reshape(jnp.asarray(code).shape), slots)


def _tally(shape: tuple[int, ...], count: Array, code: PyTree, reward: PyTree, paid: PyTree, outcome: Array) -> PyTree:
    """The sums [rows, pairs of a row, C], and the slots [rows, C]. A free slot takes the first outcome with none."""
    if code is None:
        step, state, action, _ = np.indices(count.shape, sparse=True)
        sums = jnp.zeros(shape).at[step % shape[0], state, action, outcome].add(count)
        return sums.reshape(1, -1, shape[-1]), None, None

    def by_row(table: Array) -> jax.Array:
        whole = jnp.broadcast_to(table, count.shape)
        whole = jnp.moveaxis(whole, 0, 2) if shape[0] == 1 else whole  # Pooled steps are further columns.
        return whole.reshape(len(code), math.prod(shape[:-1]) // len(code), -1)

    amount, paid, outcome = jax.tree.map(by_row, (count, paid, outcome))

    def fill(left: jax.Array, slot: PyTree) -> PyTree:
        waiting = left.reshape(len(left), -1) > 0
        first, free = (np.arange(len(left)), waiting.argmax(1)), (slot[0] < 0) & waiting.any(1)
        slot = jax.tree.map(
            lambda old, new: jnp.where(free, new.reshape(len(left), -1)[first], old), slot, (outcome, paid)
        )
        fits = (outcome == slot[0][:, None, None]) & (paid is None or paid == slot[1][:, None, None])
        return left * ~fits, ((left * fits).sum(-1), *slot)

    filled = jax.lax.scan(fill, amount, jax.tree.map(jnp.transpose, (code, reward)))[1]
    return jax.tree.map(lambda table: jnp.moveaxis(table, 0, -1), filled)


def _tally_kernel(
    shape: tuple[int, ...], count: Array, code: PyTree, reward: PyTree, paid: PyTree, outcome: Array
) -> PyTree:
    rows = 1 if code is None else len(code)
    sums = Shape((rows, math.prod(shape[:-1]) // rows, shape[-1]), jnp.result_type(float))
    slots = [Shape(table.shape, table.dtype) for table in (code, reward) if table is not None]
    arrays = *typed(float, count, reward, paid), *typed(np.int32, code, outcome)
    return (*call("tally", arrays, [sums, *slots]), None, None)[:3]


def hoeffding_bonus(counts: Counts, scale: Scalar, log_term: Scalar) -> jax.Array:
    """The bonus scale · √(L / n) of each step, state and action, where L is `log_term`.

    By Hoeffding's inequality, the mean of n draws from a range R is within R·√(L / 2n) of its expectation with
    probability 1 − 2·exp(−L). So `scale` is usually a multiple of a range, such as ``task.range_to_go``. A pair that
    was never tried counts as n = 1.

    >>> hoeffding_bonus(Counts(jnp.array([[[[3, 1], [0, 0]]]]), None, 2), 3.0, 1.0)
    Array([[[1.5, 3. ]]], dtype=float32)
    """
    return jnp.sqrt(log_term / jnp.maximum(counts.visits(), 1)) * scale


class BernsteinBonus(Node):
    """A bonus that depends on the next step's values, so that the induction computes it as it goes.

    With V the optimistic values, V′ pessimistic values of the same policy and R their range, it is

        scale · (√(2L·Var(V) / n) + √(2L·E(V − V′)² / n) + R·L / n).

    Make one with `bernstein_bonus`, and pass it as the bonus of `backward_induction` or `value_iteration`.

    Attributes:
        scale: The multiplier.
        rate: L / n, [T, S, A].
        tried: Whether n is positive, [T, S, A].
    """

    scale: Scalar
    rate: Array
    tried: jax.Array

    def _back_up(
        self, step: Index, weight: Array, optimistic: jax.Array, pessimistic: jax.Array, extent: Scalar
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The means of two arrays of next values, whose third axis is that of the outcomes, and the bonus."""
        mean = materialise(total(weight * optimistic, 2))
        rate = jnp.expand_dims(at_step(self.rate, step), range(2, mean.ndim))
        deviation = jnp.sqrt(total(weight * (optimistic - mean[:, :, None]) ** 2, 2))
        gap = jnp.sqrt(total(weight * (optimistic - pessimistic) ** 2, 2))
        bonus = (jnp.sqrt(2 * rate) * (deviation + gap) + extent * rate) * self.scale
        return mean, total(weight * pessimistic, 2), materialise(bonus)

    def _minimise(
        self, task: Task, step: Index, weight: Array, values: PyTree, worst: Array, extent: Scalar, scale: Scalar
    ) -> Greedy:
        """One step of the shortfall recursion, from each outcome's optimistic and pessimistic `values` [S, A, C, Y].

        The first chooses the actions, and the second follows the same policy, up to the `worst` shortfall.
        """
        lower, upper, less = self._back_up(step, weight[..., None], values[0], values[1], extent)
        best = greedy_minimum(lower - less, at_step(task.allowed, step), scale, floor=0)
        upper = jnp.where(at_step(self.tried, step)[..., None], jnp.minimum(upper + less, worst), worst)
        return best._replace(value=(best.value, of_action(upper, best.action)))


def bernstein_bonus(counts: Counts, scale: Scalar, log_term: Scalar) -> BernsteinBonus:
    """The `BernsteinBonus` of these counts, where L is `log_term`. It is small where the next values vary little."""
    return BernsteinBonus(scale, log_term / jnp.maximum(counts.visits(), 1), counts.visits() > 0)
