"""Draws from Dirichlet distributions, for posteriors over models."""

import jax
import jax.numpy as jnp

from rsjax.core.xla.tuning import materialise

_FEWEST_GATHERED = 2**17  # With fewer Gamma draws, the arrays stay in the cache and gathering gains nothing.


def sample_dirichlet(key: jax.Array, concentration: jax.Array) -> jax.Array:
    """One draw from the Dirichlet distribution with these parameters, for each vector along the last axis."""
    return materialise(jax.nn.softmax(log_gamma(key, concentration.ravel()).reshape(concentration.shape)))


def log_gamma(key: jax.Array, shape: jax.Array) -> jax.Array:
    """Logarithms of Gamma(shape) draws, for a vector of shapes, by Marsaglia and Tsang's method.

    `jax.random.loggamma` runs a loop with its own keys for each entry, which on a CPU takes many times as long as the
    planning that the draws are for. Here one loop redraws whatever has been rejected.
    """
    centre = shape + 2 / 3  # This draws Gamma(shape + 1); a power of a uniform then takes the 1 off.
    drawn = jnp.full(shape.shape, jnp.nan)
    if len(shape) >= _FEWEST_GATHERED:
        # Under 5% of first attempts fail, so gather those and repeat only them. The last loop takes any excess.
        first_key, rest_key = jax.random.split(jax.random.fold_in(key, 2**31))
        drawn = materialise(_attempt(first_key, centre))
        failed, room = jnp.isnan(drawn), len(shape) // 16
        # `jnp.flatnonzero` finds the same entries, and makes the whole draw about a sixth slower on a CPU.
        slots = jnp.where(failed, jnp.cumsum(failed) - 1, room)
        indices = jnp.full(room, len(shape)).at[slots].set(jnp.arange(len(shape)), mode="drop")
        redrawn = _complete(rest_key, centre.at[indices].get(mode="clip"), jnp.full(room, jnp.nan))
        drawn = drawn.at[indices].set(redrawn, mode="drop")
    return _complete(key, centre, drawn) - jax.random.exponential(jax.random.fold_in(key, 0), shape.shape) / shape


def _attempt(key: jax.Array, centre: jax.Array) -> jax.Array:
    """One proposal for each entry: its logarithm, or NaN if it is rejected."""
    normal_key, uniform_key = jax.random.split(key)
    normal = materialise(jax.random.normal(normal_key, centre.shape))
    log_cube = materialise(3 * jnp.log1p(normal / jnp.sqrt(9 * centre)))
    threshold = normal**2 / 2 + centre * (log_cube - jnp.expm1(log_cube))
    accepted = jnp.log(jax.random.uniform(uniform_key, centre.shape)) < threshold
    return jnp.where(accepted, jnp.log(centre) + log_cube, jnp.nan)


def _complete(key: jax.Array, centre: jax.Array, drawn: jax.Array) -> jax.Array:
    """`drawn`, with each NaN drawn again until it is accepted."""

    def pending(progress: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.isnan(progress[1]).any() & (progress[0] < 100)

    def again(progress: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, drawn = progress
        return count + 1, jnp.where(jnp.isnan(drawn), _attempt(jax.random.fold_in(key, count), centre), drawn)

    return jax.lax.while_loop(pending, again, (jnp.int32(1), drawn))[1]
