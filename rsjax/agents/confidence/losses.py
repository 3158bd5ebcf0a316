"""Accumulated losses, and the reductions over a class that every episode needs."""

import functools
import operator
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core.kernels import settle
from rsjax.core.node import Leaf, Node

_PARTS, _NARROWEST = 8, 16
_LOG_FLOOR = -30.0
_BARELY = 1e-30


def _fold(combine: Callable[..., jax.Array], reduce: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
    """A reduction of the last axis, done mostly as elementwise operations on slices: XLA vectorises only those."""
    count = values.shape[-1]
    if count < 2 * _NARROWEST:
        return reduce(values, -1)
    width = max(count // _PARTS, _NARROWEST)
    end = count // width * width
    parts = [values[..., start : start + width] for start in range(0, end, width)]
    result = _fold(combine, reduce, settle(functools.reduce(combine, parts)))
    return result if end == count else combine(result, reduce(values[..., end:], -1))


least = functools.partial(_fold, jnp.minimum, jnp.min)
greatest = functools.partial(_fold, jnp.maximum, jnp.max)
summed = functools.partial(_fold, operator.add, functools.partial(jnp.sum, promote_integers=False))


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
