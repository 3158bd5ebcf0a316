"""Confidence sets over a finite class: each candidate's loss, its distance from the best one, and optimism.

A set is given by each candidate's *violation*: how far it is outside the set, which is at most 0 for a member. Under
least squares that follows from the *distance* Σᵢ (f(zᵢ) − f̂(zᵢ))² over the past inputs zᵢ, where f̂ fits them best:
Eqs. (1) and (8). The cost of an update grows with neither the episode nor the square of the number of candidates.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Node, PyTree, Scalar, check_shapes, jit
from rsjax.core.numerics import (
    Sum,
    first_maximum,
    first_minimum,
    map_in_batches,
    matmul,
    once_on_host,
    take_rows,
    tie_tolerance,
    total,
)
from rsjax.core.xla.tuning import greatest, least, materialise, summed
from rsjax.operators.statistics.transitions import Transitions

_LOG_FLOOR = -30.0
_TINY_VIOLATION = 1e-30
MOST_COUNTED = 1e30


class Statistic(Node):
    """Sums over the data, with one field, `guide`, that decides how the next transition is read.

    A guide changes at random episodes. If it is held at its value at the last plan, then the order of the episodes
    since then does not matter, and their counts are all that an update needs.
    """

    guide: ClassVar[str] = "distance"


def guides(state: PyTree) -> list[jax.Array]:
    """The guide of each `Statistic` in `state`."""
    return [getattr(part, part.guide) for part in jax.tree.leaves(state, _is_statistic) if _is_statistic(part)]


def with_guides(state: PyTree, held: list[jax.Array] | None) -> PyTree:
    """`state` with the `guides` of an earlier one, if any are held."""
    if not (rest := list(held or ())):
        return state
    parts, layout = jax.tree.flatten(state, _is_statistic)
    parts = [part.replace(**{part.guide: rest.pop(0)}) if _is_statistic(part) else part for part in parts]
    return jax.tree.unflatten(layout, parts)


def _is_statistic(part: object) -> bool:
    return isinstance(part, Statistic)


def repeated(count: Array, terms: jax.Array, reference: Index) -> jax.Array:
    """`count` [...] times the `terms` [..., candidates], less those of the candidate `reference` if they are finite.

    A sum of 10¹⁵ terms has no digits left for a radius, and the sum of their differences has.
    """
    own = jnp.take_along_axis(terms, jnp.broadcast_to(reference, terms.shape[:-1])[..., None], -1)
    return jnp.where(count[..., None] > 0, count[..., None] * (terms - jnp.where(jnp.isinf(own), 0, own)), 0)


class Losses(Statistic):
    """Running totals of the losses of candidates, which lie along the last axis.

    Only differences matter, so the least total is taken off at every update. The totals that decide membership then
    stay near the radius, and float32 keeps its accuracy over millions of episodes.

    Once every candidate has an infinite loss, the data have refuted the class and its confidence set is empty for good.
    The totals then start again with a cap on each term, so that an agent can still tell which candidate is least wrong.
    """

    guide: ClassVar[str] = "refuted"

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
        waiting = jnp.isinf(self.lowest) & ~self.refuted  # Under a held guide, they start again at the next plan.
        lowest = jnp.where(waiting, jnp.inf, least(totals))
        return type(self)(totals, lowest, self.refuted | jnp.isinf(lowest))

    def squared_errors(self, count: Array, predicted: jax.Array, target: Array) -> jax.Array:
        """The terms of `count` samples with this mean `target`, less those of the best candidate."""
        own = jnp.take_along_axis(predicted, self.best[..., None], -1)
        return count[..., None] * (predicted - own) * (predicted + own - 2 * target[..., None])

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


class ModelRegression(Statistic):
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

    def add(self, probs: jax.Array, seen: Transitions, phi: Array, predicted: jax.Array, target: Array) -> Self:
        """The regression with one more sample a step: φ [H, C], the predictions [H, models] and the target [H]."""
        losses, cell = self.losses.add((predicted - target[:, None]) ** 2), (seen.step, seen.state, seen.action)
        centre = losses.best
        added = jax.tree.map(lambda sums: sums[cell], self.gram).add(_products(phi, predicted, target, centre))
        gram = jax.tree.map(lambda sums, new: sums.at[cell].set(new, unique_indices=True), self.gram, added)
        return self._fitted(probs, losses, gram, centre)

    def terms(self, seen: Transitions, phi: Array, predicted: jax.Array, target: Array) -> tuple[jax.Array, jax.Array]:
        """What many samples a step, with this mean target, add to the losses and to `gram`."""
        products = seen.size[:, None, None] * _products(phi, predicted, target, self.losses.best)
        gram = jnp.zeros_like(self.gram.total).at[seen.step, seen.state, seen.action].set(products, unique_indices=True)
        return self.losses.squared_errors(seen.size, predicted, target), gram

    def add_terms(self, probs: jax.Array, errors: jax.Array, gram: jax.Array) -> Self:
        """The regression with a sum of `terms`."""
        return self._fitted(probs, losses := self.losses.add(errors), self.gram.add(gram), losses.best)

    @classmethod
    def _fitted(cls, probs: jax.Array, losses: Losses, gram: Sum, centre: jax.Array) -> Self:
        # With c the best model and e = Σ (target − c's prediction)·φ: distance = loss(θ) − loss(c) + 2⟨P_θ − P_c, e⟩.
        steps = jnp.arange(len(centre))
        fitted = materialise(probs[steps % len(probs), ..., centre])
        residual = (gram.total[..., -1] - total(gram.total[..., :-1] * fitted[..., None], 3)).reshape(len(steps), -1)
        flat = probs.reshape(len(probs), -1, probs.shape[-1])
        pull = residual @ flat[0] if len(probs) == 1 else jnp.einsum("hu,hun->hn", residual, flat)
        shifted = materialise(losses.excess + 2 * pull)
        return cls(losses, gram, shifted - shifted[steps, centre, None])


def _products(phi: Array, predicted: jax.Array, target: Array, centre: jax.Array) -> jax.Array:
    """One sample's part of `gram`. A constant taken from φ and the target changes no residual, and keeps it small."""
    row = jnp.concatenate([phi, target[:, None]], 1) - predicted[jnp.arange(len(phi)), centre, None]
    return row[:, :-1, None] * row[:, None]


class TableRegression(Statistic):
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
        flat, predicted, sampled = _read(table, inputs)
        losses, counts = self.losses.add((predicted - materialise(target)[..., None]) ** 2), self.counts + sampled

        # The square in the distance is expanded into products of matrices. Centring the table keeps their terms small.
        flat, centre, weights = flat - flat.mean(1, keepdims=True), losses.best, counts.astype(flat.dtype)
        shifted = materialise(weights @ flat**2 - 2 * (weights * take_rows(flat.T, centre)) @ flat)
        return type(self)(losses, counts, shifted - jnp.take_along_axis(shifted, centre[..., None], -1))

    def terms(self, table: jax.Array, inputs: tuple[Index, ...], target: jax.Array, count: Array) -> list[jax.Array]:
        """What `count` samples with this mean target add to the losses and to `counts`."""
        _, predicted, sampled = _read(table, inputs)
        return [self.losses.squared_errors(count, predicted, materialise(target)), sampled * count]

    def add_terms(self, table: jax.Array, terms: list[jax.Array]) -> Self:
        """The regressions with a sum of `terms`. At such counts an expanded square would lose the distance."""
        flat, losses, counts = table.reshape(-1, table.shape[-1]), self.losses.add(terms[0]), self.counts + terms[1]

        def distance(weights: jax.Array, centre: jax.Array) -> jax.Array:
            return total(weights[:, None] * (flat - flat[:, centre, None]) ** 2)

        found = map_in_batches(distance, (counts.reshape(-1, len(flat)), losses.best.ravel()), flat.size)
        return type(self)(losses, counts, found.reshape(self.distance.shape))


def _read(table: jax.Array, inputs: tuple[Index, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The table as [inputs, candidates], its rows at these inputs, and a mask of those."""
    flat, point = table.reshape(-1, table.shape[-1]), jnp.ravel_multi_index(inputs, table.shape[:-1], mode="clip")
    return flat, take_rows(flat, point), point[..., None] == jnp.arange(len(flat))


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
