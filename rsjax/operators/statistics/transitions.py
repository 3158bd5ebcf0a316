"""One form for the steps of an episode and for the visits of many, so that an estimator's equations serve both."""

from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, Node, PyTree
from rsjax.core.numerics import map_in_batches, running_total, total
from rsjax.mdp import Trajectory, Visits
from rsjax.mdp.rollout import inverse_cdf
from rsjax.operators.binomial import share, words_of

T = TypeVar("T")


class Transitions(Node):
    """Cells (step, state, level, action), and how often each of C outcomes followed each of them.

    A trajectory has one cell for each step, [H], with one outcome. Visits have the cells [H, S, A], at any level.
    """

    step: Array
    state: Array
    level: Array
    action: Array
    next_state: Array  # [..., C], as are the rest.
    shift: Array
    paid: Array | None
    count: Array  # True for a trajectory.

    @classmethod
    def of(cls, data: Trajectory | Visits | Self) -> Self:
        """The transitions of a trajectory or of visits."""
        if isinstance(data, Visits):
            data = data.on_lattice()
            step, state, action = np.indices(data.count.shape[:-1], np.int32, sparse=True)
            return cls(step, state, 0 * step, action, data.next_state, data.shift, data.paid, data.count)
        if not isinstance(data, Trajectory):
            return data
        steps, states = np.arange(len(data.action), dtype=np.int32), jnp.asarray(data.observation)
        outcomes = jax.tree.map(lambda each: each[:, None], (states[1:], data.shift, data.paid, steps >= 0))
        return cls(steps, states[:-1], data.level[:-1], data.action, *outcomes)

    @property
    def size(self) -> jax.Array:
        """The number of transitions from each cell."""
        return total(self.count, -1)

    @property
    def share(self) -> Array:
        """Each outcome's share of those."""
        return self.count if self.count.dtype == bool else self.count / jnp.maximum(self.size, 1)[..., None]

    def outcome(self, column: Index) -> Self:
        """The same cells [H], each with one of its outcomes."""
        parts = {name: getattr(self, name) for name in ("next_state", "shift", "paid", "count")}
        return self.replace(**jax.tree.map(lambda rows: jnp.asarray(rows)[self.step, column, None], parts))

    def mean(self, step: int, function: Callable[[Self], jax.Array]) -> jax.Array:
        """The mean of a `function` of one outcome, over the transitions of one step."""
        if (columns := self.count.shape[-1]) == 1:
            return function(self)
        each = jax.vmap(lambda column: function(self.outcome(column)), out_axes=-1)(jnp.arange(columns))
        return total(each * self.share[step], -1)


def _cells(visits: Visits) -> tuple[Array, Callable[[Index], Transitions]]:
    """The counts [H, S, A, C, L], and a function from a flat index into [S, A, L] for each step to its transitions."""
    visits = visits.on_lattice()
    count = jnp.asarray(visits.count[..., None] if visits.by_level is None else visits.by_level)
    steps, tables = np.arange(len(count), dtype=np.int32), (visits.next_state, visits.shift, visits.paid)

    def at(cell: Index) -> Transitions:
        state, action, level = jnp.unravel_index(cell + 0 * steps, (*count.shape[1:3], count.shape[4]))
        to, shift, paid = jax.tree.map(lambda table: jnp.asarray(table)[steps % len(table), state, action], tables)
        return Transitions(steps, state, level, action, to, shift, paid, count[steps, state, action, :, level])

    return count, at


def map_cells(visits: Visits, term: Callable[[Transitions], T], entries: int) -> T:
    """`term` of every (state, action, level) at all H steps: [H, cells, ...]. A call takes `entries` numbers."""
    count, at = _cells(visits)
    cells = jnp.arange(count[0, :, :, 0].size, dtype=jnp.int32)
    terms = map_in_batches(lambda cell: term(at(cell)), (cells,), entries)
    return jax.tree.map(lambda each: each.swapaxes(0, 1), terms)


def sum_over(visits: Visits, term: Callable[[Transitions, Index], T], *, by_outcome: bool = False) -> T:
    """The sum of ``term(transitions, turn)`` over the visited cells, one for each step at a time.

    So there are never more turns than episodes. A step that has no cell left gets one whose counts are 0. With
    `by_outcome`, each turn has one outcome of its cells.
    """
    count, at = _cells(visits)
    seen = (count.swapaxes(3, 4) if by_outcome else total(count, 3)).reshape(len(count), -1) > 0
    rank, size = jnp.cumsum(seen, 1, dtype=jnp.int32), seen.shape[1]
    slots = jnp.zeros(seen.shape, jnp.int32).at[np.arange(len(seen))[:, None], jnp.where(seen, rank - 1, size)]
    order, last = slots.set(jnp.arange(size, dtype=jnp.int32), mode="drop"), rank[:, -1:]

    def add(turn: Index, sums: T | None) -> T:
        cell, column = jnp.divmod(order[:, turn], count.shape[3] if by_outcome else 1)
        found = at(cell).outcome(column) if by_outcome else at(cell)
        terms = term(found.replace(count=found.count * (turn < last)), turn)
        return terms if sums is None else jax.tree.map(jnp.add, sums, terms)

    return jax.lax.fori_loop(0, last.max(), add, jax.tree.map(jnp.zeros_like, jax.eval_shape(add, 0, None)))


def sum_over_draws(
    key: jax.Array, probs: list[jax.Array], count: Array, term: Callable[[int, jax.Array, jax.Array], jax.Array]
) -> list[jax.Array]:
    """For each step, the sum of ``term(step, z, copies)`` over ``count[step]`` draws z from each row of its `probs`.

    A round draws one z, then how many of the other draws equal it, and takes z out of the distribution. That is the
    multinomial law, in as many rounds as there are different draws.
    """
    shapes = [each.shape[:-1] for each in probs]
    ends = np.cumsum([np.prod(shape) for shape in shapes])

    def by_step(flat: jax.Array) -> list[jax.Array]:
        return list(map(jnp.reshape, jnp.split(flat, ends[:-1]), shapes))

    def draw(carry: tuple[jax.Array, jax.Array, list[jax.Array], list[jax.Array]]) -> PyTree:
        key, left, probs, sums = carry
        key, first, others = jax.random.split(key, 3)
        cdfs = [jnp.moveaxis(running_total(each), -1, 0) for each in probs]
        zs = list(map(inverse_cdf, cdfs, by_step(jax.random.uniform(first, left.shape))))
        own = [p * (z[..., None] == np.arange(p.shape[-1])) for p, z in zip(probs, zs, strict=True)]
        rest = list(map(jnp.subtract, probs, own))
        masses = (jnp.concatenate([total(p, -1).ravel() for p in each]) for each in (rest, own))
        rows = np.arange(len(left))
        left, before = share(words_of(others), rows, 0 * rows, jnp.maximum(left - 1, 0), *masses), left
        terms = map(term, range(len(zs)), zs, by_step(before - left))
        return key, left, rest, list(map(jnp.add, sums, terms))

    left = jnp.repeat(count, np.diff(ends, prepend=0))
    sums = [jnp.zeros_like(term(step, jnp.zeros(each, int), jnp.zeros(each))) for step, each in enumerate(shapes)]
    return jax.lax.while_loop(lambda carry: (carry[1] > 0).any(), draw, (key, left, probs, sums))[3]
