"""A local search for the highest value in a likelihood region."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.core import Scalar
from rsjax.operators.statistics.likelihood import Likelihood, ascent

_FIRST_STEP, _DECAY = 4.0, 0.5  # In radii of the region. A long step lands where a linear value would be highest.
_EXPLORING = 0.5
_BISECTIONS = 14
_MOST_FORWARD = 4  # Up to this dimension, forward differentiation of a planner is quicker, and needs far less memory.


def climb(
    value: Callable[[jax.Array, jax.Array], tuple[jax.Array, Any]],
    likelihood: Likelihood,
    floor: Scalar,
    known: jax.Array,
    key: jax.Array,
    *,
    starts: int,
    steps: int,
) -> tuple[jax.Array, jax.Array, Any]:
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
    import optax  # It takes a while to import, and little else needs it.

    centre = known[0]
    radius = jnp.maximum(likelihood(centre) - floor, 1e-3)
    slope, fisher = likelihood.curvature(centre, radius / 2)
    metric = fisher / (2 * radius) + jnp.diag(_outward(slope, centre) ** 2 / radius**2 + 1 / len(centre))

    def natural(gradient: Any, point: Any) -> jax.Array:
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        gradient = gradient / jnp.maximum(jnp.abs(gradient).max(), 1e-30)
        direction = ascent(metric, gradient, point)
        return direction * jax.lax.rsqrt(jnp.maximum(direction @ gradient, 1e-30))

    def inside(point: jax.Array) -> jax.Array:
        def halve(_: Any, ends: Any) -> Any:
            middle = (ends[0] + ends[1]) / 2
            holds = likelihood(middle) >= floor
            return jnp.where(holds, middle, ends[0]), jnp.where(holds, ends[1], middle)

        nearer = jax.lax.fori_loop(0, _BISECTIONS, halve, (centre, point))[0]
        return jnp.where(likelihood(point) >= floor, point, nearer)

    schedule = optax.exponential_decay(_FIRST_STEP, 1, _DECAY)
    optimiser = optax.chain(optax.stateless(natural), optax.scale_by_schedule(schedule))

    differentiate: Any = jax.jacfwd if len(centre) <= _MOST_FORWARD else jax.grad

    def with_height(point: jax.Array, exploring: jax.Array) -> Any:
        found = value(point, exploring)
        return found[0], found

    def step(state: Any, exploring: jax.Array) -> Any:
        point = inside(jnp.clip(state[0], 0, 1))
        gradient, (height, found) = differentiate(with_height, has_aux=True)(point, exploring)
        update, memory = optimiser.update(gradient, state[1], point)
        return (optax.apply_updates(point, update), memory), (point, height, found)

    def ascend(start: jax.Array) -> Any:
        return jax.lax.scan(step, (start, optimiser.init(start)), jnp.zeros(steps + 1).at[0].set(_EXPLORING))[1]

    # A gradient with the metric's diagonal as its variance gives a direction that is long where the region is wide.
    noise = jax.random.normal(key, (starts, len(centre))) * jnp.sqrt(jnp.diag(metric))
    others = centre + jax.vmap(natural, (0, None))(noise, centre)
    met = jax.vmap(ascend)(jnp.concatenate([known, others])[:starts])
    best = jnp.unravel_index(jnp.nanargmax(met[1]), met[1].shape)
    return jax.tree.map(lambda leaf: leaf[best], met)


def _outward(slope: jax.Array, centre: jax.Array) -> jax.Array:
    """The slope of ℓ along the coordinates in which its maximum lies on a face of the cube."""
    return jnp.where((centre <= 0) | (centre >= 1), slope, 0)
