"""A local search for the highest value in a likelihood region."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.core import Scalar
from rsjax.operators.statistics.likelihood import Likelihood, ascent

_FIRST_STEP, _DECAY = 4.0, 0.5  # In radii of the region. A long step lands where a linear value would be highest.
_BISECTIONS = 14


def climb(
    value: Callable[[jax.Array], jax.Array],
    likelihood: Likelihood,
    centre: jax.Array,
    floor: Scalar,
    starts: jax.Array,
    steps: int,
) -> jax.Array:
    """The point of the highest `value` that `steps` steps of gradient ascent meet from any of `starts` [n, d].

    The region is {point of the unit cube: ℓ(point) ≥ `floor`}, and `centre` is the maximum of ℓ. The gradient is taken
    in a metric in which the region is about a unit ball, so the search works alike however small the region is. A
    point outside is drawn towards the centre until it is inside. If the region is empty the answer is the centre.
    """
    import optax  # It takes a while to import, and little else needs it.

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

    def step(state: Any, _: None) -> Any:
        point = inside(state[0])
        height, gradient = jax.value_and_grad(value)(point)
        update, memory = optimiser.update(gradient, state[1], point)
        return (optax.projections.projection_box(optax.apply_updates(point, update), 0, 1), memory), (point, height)

    points, heights = jax.vmap(lambda start: jax.lax.scan(step, (start, optimiser.init(start)), length=steps + 1)[1])(
        starts
    )
    return points.reshape(-1, len(centre))[jnp.nanargmax(heights)]


def _outward(slope: jax.Array, centre: jax.Array) -> jax.Array:
    """The slope of ℓ along the coordinates in which its maximum lies on a face of the cube."""
    return jnp.where((centre <= 0) | (centre >= 1), slope, 0)
