"""Confidence sets over a finite class: each candidate's loss, its distance from the best one, and optimism.

A set is given by each candidate's *violation*: how far it is outside the set, which is at most 0 for a member. Under
least squares that follows from the *distance* Σᵢ (f(zᵢ) − f̂(zᵢ))² over the past inputs zᵢ, where f̂ fits them best:
Eqs. (1) and (8). The cost of an update grows with neither the episode nor the square of the number of candidates.
"""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Node, PyTree, Scalar, check_shapes, jit
from rsjax.core.numerics import Sum, first_maximum, first_minimum, matmul, once_on_host, take_rows, tie_tolerance, total
from rsjax.core.xla.tuning import greatest, least, materialise, summed
from rsjax.mdp import Trajectory

_LOG_FLOOR = -30.0
_TINY_VIOLATION = 1e-30
MOST_COUNTED = 1e30


class Losses(Node):
    """Running totals of the losses of candidates, which lie along the last axis.

    Only differences matter, so the least total is taken off at every update. The totals that decide membership then
    stay near the radius, and float32 keeps its accuracy over millions of episodes.

    Once every candidate has an infinite loss, the data have refuted the class and its confidence set is empty for good.
    The totals then start again with a cap on each term, so that an agent can still tell which candidate is least wrong.
    """

    totals: jax.Array
    lowest: jax.Array
    refuted: jax.Array

    @classmethod
    def zeros(cls, *shape: int) -> Self:
        """The totals before any data."""
        return cls(jnp.zeros(shape), jnp.zeros(shape[:-1]), jnp.zeros(shape[:-1], bool))

    @property
    def excess(self) -> jax.Array:
        """Each total less the least."""
        return jnp.where(jnp.isinf(self.lowest)[..., None], 0, self.totals - self.lowest[..., None])

    @property
    def best(self) -> jax.Array:
        """The first candidate whose total ties with the least."""
        count, tolerance = self.totals.shape[-1], tie_tolerance(self.totals.dtype)
        order = jnp.arange(count, dtype=jnp.int32)
        first = least(self.excess, order, of=lambda excess, order: jnp.where(excess <= tolerance, order, count))
        return materialise(first)

    @property
    def log_floor(self) -> jax.Array:
        """The least that the log-probability of one observation may count for."""
        return jnp.where(self.refuted, _LOG_FLOOR, -jnp.inf).astype(self.totals.dtype)

    def add(self, terms: jax.Array) -> Self:
        """The totals with one more loss for each candidate. A loss may be +inf."""
        totals = materialise(self.excess + terms)
        lowest = least(totals)
        return type(self)(totals, lowest, self.refuted | jnp.isinf(lowest))

    def violation(self, radius: Scalar) -> jax.Array:
        """The excess beyond `radius`. It is positive for every candidate of a refuted class."""
        return jnp.maximum(self.excess - radius, jnp.where(self.refuted, _TINY_VIOLATION, -jnp.inf)[..., None])


def most_uncertain(predictions: jax.Array, distance: jax.Array, radius: Scalar) -> tuple[jax.Array, jax.Array]:
    """The most by which the candidates within `radius` disagree, and the first x at which they do: Eqs. (2) and (9).

    `predictions` are probabilities [..., X, candidates], and `distance` is [..., candidates].
    """
    inputs = materialise(predictions), distance[..., None, :]
    highest = greatest(*inputs, of=lambda value, distance: jnp.where(distance <= radius, value, 0))
    lowest = least(*inputs, of=lambda value, distance: jnp.where(distance <= radius, value, 1))
    return materialise(first_maximum(highest - lowest, axis=highest.ndim - 1))


class ModelRegression(Node):
    """A regression for each step, in which model θ predicts ⟨P_θ(· | s, a), φ⟩ for a function φ of the C outcomes."""

    losses: Losses  # The squared errors, [H, models].
    gram: Sum  # [H, S, A, C, C + 1], the sums of φφᵀ and, in the last column, of φ times the target.
    distance: jax.Array  # [H, models].

    @classmethod
    def empty(cls, horizon: int, probs: Array) -> Self:
        """The regression before any data, for the models' probabilities [T, S, A, C, models]."""
        _, states, actions, outcomes, count = probs.shape
        gram = Sum.of(jnp.zeros((horizon, states, actions, outcomes, outcomes + 1)))
        return cls(Losses.zeros(horizon, count), gram, jnp.zeros((horizon, count)))

    @staticmethod
    def predict(probs: Array, phi: Array) -> jax.Array:
        """The predictions [H, X, models], from the visited pairs' [H, C, models] and X functions [H, C, X]."""
        return materialise(matmul(jnp.swapaxes(phi, 1, 2), materialise(probs)))

    def add(self, probs: jax.Array, trajectory: Trajectory, phi: Array, predicted: jax.Array, target: Array) -> Self:
        """The regression with one more sample a step: φ [H, C], the predictions [H, models] and the target [H]."""
        steps, losses = jnp.arange(len(phi)), self.losses.add((predicted - target[:, None]) ** 2)
        centre = losses.best
        # A constant added to φ and to the target changes no residual, and this one keeps the sums small.
        row = jnp.concatenate([phi, target[:, None]], 1) - predicted[steps, centre, None]
        cell = steps, trajectory.observation[:-1], trajectory.action
        added = jax.tree.map(lambda sums: sums[cell], self.gram).add(row[:, :-1, None] * row[:, None])
        gram = jax.tree.map(lambda sums, new: sums.at[cell].set(new, unique_indices=True), self.gram, added)

        # With c the best model and e = Σ (target − c's prediction)·φ: distance = loss(θ) − loss(c) + 2⟨P_θ − P_c, e⟩.
        fitted = materialise(probs[steps % len(probs), ..., centre])
        residual = (gram.total[..., -1] - total(gram.total[..., :-1] * fitted[..., None], 3)).reshape(len(steps), -1)
        flat = probs.reshape(len(probs), -1, probs.shape[-1])
        pull = residual @ flat[0] if len(probs) == 1 else jnp.einsum("hu,hun->hn", residual, flat)
        shifted = materialise(losses.excess + 2 * pull)
        return type(self)(losses, gram, shifted - shifted[steps, centre, None])


class TableRegression(Node):
    """Regressions over candidates that are tables of predictions, [inputs..., candidates], with any leading axes."""

    losses: Losses  # The squared errors, [..., candidates].
    counts: jax.Array  # [..., inputs], how often each input was regressed on.
    distance: jax.Array  # [..., candidates].

    @classmethod
    def empty(cls, shape: tuple[int, ...], table: Array) -> Self:
        """The regressions before any data. `shape` is that of `distance`."""
        return cls(Losses.zeros(*shape), jnp.zeros((*shape[:-1], table[..., 0].size), jnp.int32), jnp.zeros(shape))

    def add(self, table: jax.Array, inputs: tuple[Index, ...], target: jax.Array) -> Self:
        """The regressions with one more sample each: an index for each input axis of `table`, and the target."""
        flat, point = table.reshape(-1, table.shape[-1]), jnp.ravel_multi_index(inputs, table.shape[:-1], mode="clip")
        losses = self.losses.add((take_rows(flat, point) - materialise(target)[..., None]) ** 2)
        counts = self.counts + (point[..., None] == jnp.arange(len(flat)))

        # The square in the distance is expanded into products of matrices. Centring the table keeps their terms small.
        flat, centre, weights = flat - flat.mean(1, keepdims=True), losses.best, counts.astype(flat.dtype)
        shifted = materialise(weights @ flat**2 - 2 * (weights * take_rows(flat.T, centre)) @ flat)
        return type(self)(losses, counts, shifted - jnp.take_along_axis(shifted, centre[..., None], -1))


class Ranking(Node):
    """Candidates sorted by their value. Values do not depend on the data, so they are sorted once.

    Attributes:
        order: The candidates, from the least preferred to the most.
        rank: The position in `order` of each candidate.
    """

    order: Array
    rank: Array

    @classmethod
    def of(cls, values: Array, scale: Scalar = 1.0) -> Self:
        """The ranking by `values`. Of values that differ only by rounding at this `scale`, the first is preferred."""
        check_shapes(None, values=(values, "candidates"))
        return cls(*_sort(values, scale))


def most_optimistic(ranking: Ranking, violation: jax.Array) -> jax.Array:
    """The index of the candidate with the highest value among those whose violation is at most 0.

    This is the argmax of line 4 of Algorithms 1 and 2. If the set is empty, those that violate it least compete.

    >>> int(most_optimistic(Ranking.of(jnp.array([1.0, 3.0, 2.0])), jnp.array([-1.0, 0.5, 0.0])))
    2
    """
    check_shapes(None, rank=(ranking.rank, "candidates"), violation=(violation, "candidates"))
    violation = materialise(jnp.where(jnp.isnan(violation), jnp.inf, violation))
    limit = jnp.maximum(least(violation), 0)
    best = greatest(violation, ranking.rank, of=lambda violation, rank: jnp.where(violation <= limit, rank, 0))
    return materialise(jnp.asarray(ranking.order)[best])


def version_spaces(constraints: Sequence[jax.Array]) -> list[jax.Array]:
    """The version spaces that have these violations at each step, in the form that the passes over chains read."""
    return materialise(list(constraints))


def count_members(violation: jax.Array) -> jax.Array:
    """The size of the set."""
    return summed(violation, of=lambda violation: (violation <= 0).astype(jnp.int32))


def least_violations(policies: PyTree, constraints: list[jax.Array]) -> jax.Array:
    """[tails, f_1]: the minimum, over the chains that start at f_1, of the largest violation along the chain."""
    return _along_chains(policies, constraints, lambda step, rest: jnp.maximum(step, rest[..., None]).min(1))


def count_chains(policies: PyTree, holds: list[jax.Array]) -> jax.Array:
    """[tails, f_1]: the number of chains from f_1 along which every constraint holds."""
    steps = [step * 1.0 for step in holds]
    return _along_chains(policies, steps, lambda *pair: jnp.minimum(jnp.einsum("tij,ti->tj", *pair), MOST_COUNTED))


def _along_chains(policies: PyTree, steps: list[jax.Array], link: Callable[..., jax.Array]) -> jax.Array:
    """A backward pass over the chains (f_1, …, f_H) of a value class, for each tail of a class of `policies`.

    `steps` has a number for each step's [rules, next candidates, candidates]. From the last step on, `link` joins a
    step's [tails, next candidates, candidates] to the result so far.
    """
    rest = steps[-1][0]
    for step in reversed(range(len(steps) - 1)):
        rest = materialise(link(steps[step][policies.rule_of[step + 1]], rest[policies.rest_of[step + 1]]))
    return rest


def least_violating_chain(steps: Sequence[jax.Array], first: Index) -> list[Index]:
    """A chain from the candidate `first`, given each step's violations [next candidates, candidates].

    Each next candidate is the first of those from which the rest of the chain has the least largest violation.
    """
    ahead: list[jax.Array] = []
    rest = steps[-1][0]
    for step in reversed(steps[:-1]):
        ahead.insert(0, rest)
        rest = materialise(jnp.maximum(step, rest[:, None]).min(0))
    chain = [first]
    for step, rest in zip(steps, ahead, strict=False):
        chain.append(materialise(first_minimum(jnp.maximum(step[:, chain[-1]], rest))[1]))
    return chain


@once_on_host
@jit
def _sort(values: jax.Array, scale: Scalar) -> tuple[jax.Array, jax.Array]:
    ascending = jnp.argsort(values)
    ordered = values[ascending]
    apart = jnp.diff(ordered, prepend=ordered[0]) > tie_tolerance(values.dtype) * (scale + jnp.abs(ordered))
    order = ascending[jnp.lexsort((-ascending, apart.cumsum()))]
    return order.astype(jnp.int32), jnp.argsort(order).astype(jnp.int32)
