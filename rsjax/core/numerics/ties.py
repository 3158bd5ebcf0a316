"""Minima and maxima in which rounding does not decide between equal values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.core.node import Scalar

_MOST_UNROLLED_CHOICES = 8


def tie_tolerance(dtype: Any) -> float:
    """The relative difference below which two numbers count as equal."""
    return 1e-12 if jnp.dtype(dtype) == jnp.float64 else 2e-6


def first_minimum(values: jax.Array, *, axis: int = 0, scale: Scalar = 1.0) -> tuple[jax.Array, jax.Array]:
    """The minimum along `axis` and the first index that ties with it.

    A value ties if it is within `tie_tolerance` times ``scale + |minimum|``, so that rounding does not decide.
    Mask entries with +inf.
    """
    count = values.shape[axis]
    if count <= _MOST_UNROLLED_CHOICES:  # XLA fuses selections, and does not fuse reductions.
        return first_minimum_of([jax.lax.index_in_dim(values, i, axis, keepdims=False) for i in range(count)], scale)
    least, order = values.min(axis), jax.lax.broadcasted_iota(jnp.int32, values.shape, axis % values.ndim)
    return least, jnp.where(values <= jnp.expand_dims(_tie_limit(least, scale), axis), order, count - 1).min(axis)


def first_minimum_of(parts: list[jax.Array], scale: Scalar = 1.0) -> tuple[jax.Array, jax.Array]:
    """`first_minimum` across a few arrays of one shape, which need not be stacked."""
    least = functools.reduce(jnp.minimum, parts)
    limit, index = _tie_limit(least, scale), jnp.full(least.shape, len(parts) - 1, jnp.int32)
    for i in reversed(range(len(parts) - 1)):
        index = jnp.where(parts[i] <= limit, i, index)
    return least, index


def _tie_limit(least: jax.Array, scale: Scalar) -> jax.Array:
    return least + tie_tolerance(least.dtype) * (scale + jnp.abs(least))


def first_maximum(values: jax.Array, *, axis: int = 0, scale: Scalar = 1.0) -> tuple[jax.Array, jax.Array]:
    """The maximum along `axis` and the first index that ties with it. Mask entries with -inf."""
    least, index = first_minimum(-values, axis=axis, scale=scale)
    return -least, index
