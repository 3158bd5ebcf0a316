"""Draws from Dirichlet distributions, for posteriors over models."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core.xla.tuning import materialise
from rsjax.native.calls import Shape, call

_FEWEST_GATHERED = 2**17  # With fewer Gamma draws, the arrays stay in the cache and gathering gains nothing.


def sample_dirichlet(key: jax.Array, concentration: jax.Array) -> jax.Array:
    """One draw from the Dirichlet distribution with these parameters, for each vector along the last axis."""
    return materialise(jax.nn.softmax(log_gamma(key, concentration.ravel()).reshape(concentration.shape)))


def log_gamma(key: jax.Array, shape: jax.Array) -> jax.Array:
    """Logarithms of Gamma(shape) draws, for a vector of shapes, by Marsaglia and Tsang's method.

    `jax.random.loggamma` runs a loop with its own keys for each entry, which on a CPU takes many times as long as the
    planning that the draws are for. Here an entry's random numbers follow from the key, its index and the attempt. So
    the entries can be drawn in any order, and both back ends make the same draws.
    """
    arguments = jax.random.key_data(key)[:2], jnp.asarray(shape, float)
    return (
        native.dispatch(_kernel, _definition, *arguments) if native.backend() == "native" else _definition(*arguments)
    )


def _kernel(words: jax.Array, shape: jax.Array) -> jax.Array:
    return call("gamma", [words, shape], [Shape(shape.shape, shape.dtype)])[0]


def _definition(words: jax.Array, shape: jax.Array) -> jax.Array:
    key, index = jax.random.wrap_key_data(words, impl="threefry2x32"), jnp.arange(len(shape), dtype=jnp.uint32)
    centre = shape + 2 / 3  # This draws Gamma(shape + 1); a power of a uniform then takes the 1 off.
    drawn = jnp.full(shape.shape, jnp.nan)
    if len(shape) >= _FEWEST_GATHERED:
        # Under 5% of first attempts fail, so gather those and repeat only them. The last loop takes any excess.
        drawn = materialise(_attempt(jax.random.fold_in(key, 1), index, centre))
        failed, room = jnp.isnan(drawn), len(shape) // 16
        # `jnp.flatnonzero` finds the same entries, and makes the whole draw about a sixth slower on a CPU.
        slots = jnp.where(failed, jnp.cumsum(failed) - 1, room)
        again = jnp.full(room, len(shape), index.dtype).at[slots].set(index, mode="drop")
        redrawn = _complete(key, again, centre.at[again].get(mode="clip"), jnp.full(room, jnp.nan))
        drawn = drawn.at[again].set(redrawn, mode="drop")
    return _complete(key, index, centre, drawn) + jnp.log1p(-_uniform(jax.random.fold_in(key, 0), index)) / shape


def _uniform(key: jax.Array, index: jax.Array) -> jax.Array:
    """These entries of ``jax.random.uniform(key, ...)``."""
    high, low = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, index)).T
    if jnp.result_type(float) == np.float32:
        return ((high ^ low) >> 9) * 2.0**-23
    return high.astype(float) * 2.0**-32 + (low >> 12).astype(float) * 2.0**-52


def _attempt(key: jax.Array, index: jax.Array, centre: jax.Array) -> jax.Array:
    """One proposal for each entry: its logarithm, or NaN if it is rejected."""
    first, second = (_uniform(jax.random.fold_in(key, part), index) for part in (0, 1))
    normal = materialise(math.sqrt(2) * jax.lax.erf_inv(2 * first - (1 - jnp.finfo(first.dtype).epsneg)))
    log_cube = materialise(3 * jnp.log1p(normal / jnp.sqrt(9 * centre)))
    threshold = normal**2 / 2 + centre * (log_cube - jnp.expm1(log_cube))
    return jnp.where(jnp.log(second) < threshold, jnp.log(centre) + log_cube, jnp.nan)


def _complete(key: jax.Array, index: jax.Array, centre: jax.Array, drawn: jax.Array) -> jax.Array:
    """`drawn`, with each NaN drawn again until it is accepted."""

    def pending(progress: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.isnan(progress[1]).any() & (progress[0] < 100)

    def again(progress: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, drawn = progress
        return count + 1, jnp.where(jnp.isnan(drawn), _attempt(jax.random.fold_in(key, count), index, centre), drawn)

    return jax.lax.while_loop(pending, again, (jnp.int32(1), drawn))[1]
