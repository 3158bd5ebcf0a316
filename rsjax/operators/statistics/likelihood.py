"""The likelihood of counts of outcomes under a differentiable family on the unit cube, and its maximum."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Scalar
from rsjax.core.xla.factorisations import for_each_matrix

_LEAST_PROBABILITY = 1e-30
_LEAST_EXPECTED = 0.01  # Scoring treats an outcome as expected at least this many times, so that its steps stay finite.
_STEP_LENGTHS = np.array([4, 2, 1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 1 / 512])
_MOST_ITERATIONS, _LEAST_GAIN = 50, 1e-3
_GRIDS = 24
_AT_BOUND = 1e-7


def log_likelihood(counts: Array, probs: Array) -> jax.Array:
    """Σ counts·log(probs), less its value at the observed frequencies. The last axis is that of the outcomes.

    Each term is written so that it is small near its frequency. Then millions of counts lose nothing in float32.
    """
    expected, seen = counts.sum(-1, keepdims=True) * jnp.maximum(probs, _LEAST_PROBABILITY), jnp.maximum(counts, 1e-9)
    excess = (expected - counts) / seen
    logarithm = jnp.where(excess > -0.5, jnp.log1p(excess), jnp.log(expected / seen))
    return jnp.where(counts > 0, counts * (logarithm - excess), -expected).sum()


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The log-likelihood ℓ of `counts`, as a function of a point of the unit cube."""

    probabilities: Callable[[jax.Array], jax.Array]  # From a point to a table shaped like `counts`.
    counts: jax.Array

    def __call__(self, point: jax.Array) -> jax.Array:
        value = log_likelihood(self.counts, self.probabilities(point))
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def curvature(self, point: jax.Array, least: Scalar) -> tuple[jax.Array, jax.Array]:
        """The gradient of ℓ and the Fisher information, if every outcome is expected at least `least` times."""
        visits = self.counts.sum(-1, keepdims=True)
        expected = visits * self.probabilities(point)
        slopes = jax.vmap(lambda along: jax.jvp(self.probabilities, (point,), (along,))[1])(jnp.eye(len(point)))
        slopes = (visits * jnp.where(jnp.isfinite(slopes), slopes, 0)).reshape(len(point), -1)
        scaled = slopes / jnp.maximum(expected, least).ravel()
        errors = self.counts - jnp.maximum(expected, least)
        return scaled @ errors.ravel(), scaled @ slopes.T

    def maximise(self, starts: jax.Array, least_gain: float = _LEAST_GAIN) -> tuple[jax.Array, jax.Array]:
        """The best point that Fisher scoring reaches from any of `starts` [n, d], and ℓ there."""

        def score(state: Any) -> Any:
            point, value, iteration, _ = state
            gradient, fisher = self.curvature(point, _LEAST_EXPECTED)
            tried = jnp.clip(
                point + _STEP_LENGTHS[:, None] * ascent(fisher + jnp.eye(len(point)), gradient, point), 0, 1
            )
            values = jax.vmap(self)(tried)
            best = jnp.where(values.max() > value, tried[values.argmax()], point)
            return best, jnp.maximum(values.max(), value), iteration + 1, values.max() - value

        def climb(start: jax.Array) -> Any:
            first = start, self(start), 0, jnp.asarray(jnp.inf, float)
            return jax.lax.while_loop(
                lambda state: (state[2] < _MOST_ITERATIONS) & (state[3] > least_gain), score, first
            )

        points, values, *_ = jax.vmap(climb)(starts)
        return points[values.argmax()], values.max()

    def evidence(self, point: jax.Array) -> jax.Array:
        """A lower bound on the logarithm of the likelihood's mean under a fixed prior. It is best at ℓ's maximum.

        The prior gives 1/((m + 1)(m + 2)) to the grid with 2^m + 1 points along each axis, for m = 0, 1, …, and shares
        that evenly. The mean is at least any one term: here the best of the grids' points that are nearest to `point`.
        """
        m = np.arange(_GRIDS)
        costs = len(point) * np.log(2.0**m + 1) + np.log((m + 1) * (m + 2))
        return (jax.lax.map(lambda cells: self(jnp.round(point * cells) / cells), jnp.asarray(2.0**m)) - costs).max()


def ascent(metric: jax.Array, gradient: jax.Array, point: jax.Array) -> jax.Array:
    """metric⁻¹·gradient, among the coordinates that it does not push out of the unit cube."""

    def leaves(direction: jax.Array) -> jax.Array:
        return jnp.where(direction < 0, point <= _AT_BOUND, point >= 1 - _AT_BOUND)

    def solve(free: jax.Array) -> jax.Array:
        inner = jnp.where(free[:, None] & free, metric, 0) + jnp.diag(jnp.where(free, ridge, 1))
        return for_each_matrix(jnp.linalg.solve, inner[None], jnp.where(free, gradient, 0)[None])[0]

    ridge = 16 * jnp.finfo(metric.dtype).eps * jnp.diag(metric)  # Rounding must not make the metric singular.
    free = ~leaves(gradient)
    return solve(free & ~leaves(solve(free)))
