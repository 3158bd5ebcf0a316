"""The accumulated loss of every candidate of a finite class."""

from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Node, Scalar
from rsjax.core.numerics import tie_tolerance
from rsjax.core.xla.barriers import materialise
from rsjax.core.xla.reductions import least

_LOG_FLOOR = -30.0
_TINY_VIOLATION = 1e-30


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
