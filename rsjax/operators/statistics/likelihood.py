"""The likelihood of counts of outcomes under a differentiable family on the unit cube, and searches on it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, PyTree, Scalar
from rsjax.core.xla.tuning import for_each_matrix

_LEAST_PROBABILITY = 1e-30
_LEAST_EXPECTED = 0.01  # Scoring treats an outcome as expected at least this many times, so that its steps stay finite.
_STEP_LENGTHS = 4, 2, 1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 1 / 512
_MOST_ITERATIONS, _LEAST_GAIN = 50, 1e-3
_GRIDS = {32: 24, 64: 32}  # By the bits of a float. The finest grid must resolve what 10¹⁵ episodes can.
_AT_BOUND = {32: 1e-7, 64: 1e-15}
_FIRST_STEP, _DECAY = 4.0, 0.5  # In radii of the region. A long step lands where a linear value would be highest.
_EXPLORING = 0.5
_BISECTIONS = 14
_MOST_FORWARD = 4  # Up to this dimension, forward differentiation of a planner is quicker, and needs far less memory.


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

        def score(state: PyTree) -> PyTree:
            point, value, iteration, _ = state
            gradient, fisher = self.curvature(point, _LEAST_EXPECTED)
            direction = ascent(fisher + jnp.eye(len(point)), gradient, point)
            tried = jnp.clip(point + np.array(_STEP_LENGTHS)[:, None] * direction, 0, 1)
            values = jax.vmap(self)(tried)
            best = jnp.where(values.max() > value, tried[values.argmax()], point)
            return best, jnp.maximum(values.max(), value), iteration + 1, values.max() - value

        def run(start: jax.Array) -> PyTree:
            first = start, self(start), 0, jnp.asarray(jnp.inf, float)
            return jax.lax.while_loop(
                lambda state: (state[2] < _MOST_ITERATIONS) & (state[3] > least_gain), score, first
            )

        points, values, *_ = jax.vmap(run)(starts)
        return points[values.argmax()], values.max()

    def evidence(self, point: jax.Array) -> jax.Array:
        """A lower bound on the logarithm of the likelihood's mean under a fixed prior. It is best at ℓ's maximum.

        The prior gives 1/((m + 1)(m + 2)) to the grid with 2^m + 1 points along each axis, for m = 0, 1, …, and shares
        that evenly. The mean is at least any one term: here the best of the grids' points that are nearest to `point`.
        """
        m = np.arange(_GRIDS[jnp.finfo(point.dtype).bits])
        costs = len(point) * np.log(2.0**m + 1) + np.log((m + 1) * (m + 2))
        return (jax.lax.map(lambda cells: self(jnp.round(point * cells) / cells), jnp.asarray(2.0**m)) - costs).max()


def ascent(metric: jax.Array, gradient: jax.Array, point: jax.Array) -> jax.Array:
    """metric⁻¹·gradient, among the coordinates that it does not push out of the unit cube."""

    def leaves(direction: jax.Array) -> jax.Array:
        near = _AT_BOUND[jnp.finfo(point.dtype).bits]
        return jnp.where(direction < 0, point <= near, point >= 1 - near)

    def solve(free: jax.Array) -> jax.Array:
        inner = jnp.where(free[:, None] & free, metric, 0) + jnp.diag(jnp.where(free, ridge, 1))
        return for_each_matrix(jnp.linalg.solve, inner[None], jnp.where(free, gradient, 0)[None])[0]

    ridge = 16 * jnp.finfo(metric.dtype).eps * jnp.diag(metric)  # Rounding must not make the metric singular.
    free = ~leaves(gradient)
    return solve(free & ~leaves(solve(free)))


def climb(
    value: Callable[[jax.Array, jax.Array], tuple[jax.Array, PyTree]],
    likelihood: Likelihood,
    floor: Scalar,
    known: jax.Array,
    key: jax.Array,
    *,
    starts: int,
    steps: int,
) -> tuple[jax.Array, jax.Array, PyTree]:
    """The best point that gradient ascent meets in the region {point of the unit cube: ℓ(point) ≥ `floor`}.

    The gradient is taken in a metric in which the region is about a unit ball, so the search works alike however small
    the region is. A point outside is drawn towards the centre until it is inside. If the region is empty the answer is
    the centre.

    Args:
        value: From a point and a rate of exploration to a height and anything else. The rate is positive in the first
            step only, and may change the gradient but not the height.
        likelihood: ℓ.
        floor: The least ℓ in the region.
        known: [n, d], the first starts. The first of them is the centre, which is the maximum of ℓ.
        key: It draws the other starts, from the surface of the ball.
        starts: The number of starts.
        steps: The number of steps from each.

    Returns:
        The point, and what `value` gave there.
    """
    centre = known[0]
    radius = jnp.maximum(likelihood(centre) - floor, 1e-3)
    slope, fisher = likelihood.curvature(centre, radius / 2)
    outward = jnp.where((centre <= 0) | (centre >= 1), slope, 0)  # The slope of ℓ where its maximum is on a face.
    metric = fisher / (2 * radius) + jnp.diag(outward**2 / radius**2 + 1 / len(centre))

    def natural(gradient: jax.Array, point: jax.Array) -> jax.Array:
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        gradient = gradient / jnp.maximum(jnp.abs(gradient).max(), 1e-30)
        direction = ascent(metric, gradient, point)
        return direction * jax.lax.rsqrt(jnp.maximum(direction @ gradient, 1e-30))

    def inside(point: jax.Array) -> jax.Array:
        def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = (ends[0] + ends[1]) / 2
            holds = likelihood(middle) >= floor
            return jnp.where(holds, middle, ends[0]), jnp.where(holds, ends[1], middle)

        nearer = jax.lax.fori_loop(0, _BISECTIONS, halve, (centre, point))[0]
        return jnp.where(likelihood(point) >= floor, point, nearer)

    def with_height(point: jax.Array, exploring: jax.Array) -> PyTree:
        found = value(point, exploring)
        return found[0], found

    def step(point: jax.Array, index: jax.Array) -> PyTree:
        point, differentiate = inside(jnp.clip(point, 0, 1)), jax.jacfwd if len(centre) <= _MOST_FORWARD else jax.grad
        gradient, (height, found) = differentiate(with_height, has_aux=True)(
            point, _EXPLORING * (index == 0).astype(float)
        )
        return point + _FIRST_STEP * _DECAY**index * natural(gradient, point), (point, height, found)

    # A gradient with the metric's diagonal as its variance gives a direction that is long where the region is wide.
    noise = jax.random.normal(key, (starts, len(centre))) * jnp.sqrt(jnp.diag(metric))
    others = centre + jax.vmap(natural, (0, None))(noise, centre)
    indices = jnp.arange(steps + 1, dtype=float)
    met = jax.vmap(lambda start: jax.lax.scan(step, start, indices)[1])(jnp.concatenate([known, others])[:starts])
    best = jnp.unravel_index(jnp.nanargmax(met[1]), met[1].shape)
    return jax.tree.map(lambda leaf: leaf[best], met)
