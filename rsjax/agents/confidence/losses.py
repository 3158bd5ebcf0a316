"""Accumulated losses, and the reductions over a class that every episode needs."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from rsjax.core.kernels import settle
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import tie_tolerance

_PARTS, _NARROWEST = 8, 16
_LOG_FLOOR = -30.0
_BARELY = 1e-30


def _same(values: jax.Array) -> jax.Array:
    return values


def _fold(
    combine: Callable[..., jax.Array],
    reduce: Callable[..., jax.Array],
    *arrays: jax.Array,
    of: Callable[..., Any] = _same,
) -> jax.Array:
    """A reduction of ``of(*arrays)`` along the last axis.

    XLA does not vectorise that on a CPU, so most of it is done by elementwise operations on slices, which `of` joins.
    """

    def part(start: int, end: int) -> jax.Array:
        return of(*(array[..., start:end] for array in arrays))

    count = arrays[0].shape[-1]
    if count < 2 * _NARROWEST:
        return reduce(part(0, count), -1)
    width = max(count // _PARTS // _NARROWEST, 1) * _NARROWEST
    starts = range(0, count - width + 1, width)
    result = _fold(combine, reduce, settle(functools.reduce(combine, (part(start, start + width) for start in starts))))
    end = starts[-1] + width
    return result if end == count else combine(result, _fold(combine, reduce, part(end, count)))


least = functools.partial(_fold, jnp.minimum, jnp.min)
greatest = functools.partial(_fold, jnp.maximum, jnp.max)
summed = functools.partial(_fold, operator.add, functools.partial(jnp.sum, promote_integers=False))


def spread(values: jax.Array, distance: jax.Array, radius: Leaf) -> jax.Array:
    """The range, along the last axis, of the probabilities whose candidates are within `radius`."""
    highest = greatest(values, distance, of=lambda value, distance: jnp.where(distance <= radius, value, 0))
    return highest - least(values, distance, of=lambda value, distance: jnp.where(distance <= radius, value, 1))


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
        return settle(least(self.excess, order, of=lambda excess, order: jnp.where(excess <= tolerance, order, count)))

    @property
    def log_floor(self) -> jax.Array:
        """The least that the log-probability of one observation may count for."""
        return jnp.where(self.refuted, _LOG_FLOOR, -jnp.inf).astype(self.totals.dtype)

    def add(self, terms: jax.Array) -> Self:
        """The totals with one more loss for each candidate. A loss may be +inf."""
        totals = settle(self.excess + terms)
        lowest = least(totals)
        return type(self)(totals, lowest, self.refuted | jnp.isinf(lowest))

    def violation(self, radius: Leaf) -> jax.Array:
        """The excess beyond `radius`. It is positive for every candidate of a refuted class."""
        return jnp.maximum(self.excess - radius, jnp.where(self.refuted, _BARELY, -jnp.inf)[..., None])
