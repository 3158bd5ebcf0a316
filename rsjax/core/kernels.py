"""Array operations in the forms that XLA compiles well, for tiny arrays and for large ones."""

import functools
import operator

import jax
import jax.numpy as jnp

_MOST_UNROLLED_TERMS = 16


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """``left @ right`` for stacks of matrices, at full precision on every device.

    A short inner axis is written out as a sum of products, which XLA fuses with its neighbours and vectorises
    across runs. A library call for each tiny matrix costs many times the arithmetic.
    """
    inner = left.shape[-1]
    if inner > _MOST_UNROLLED_TERMS:
        return jnp.matmul(left, right, precision="highest")
    return functools.reduce(operator.add, (left[..., i : i + 1] * right[..., i : i + 1, :] for i in range(inner)))


def total(values: jax.Array, axis: int = 0) -> jax.Array:
    """The sum along `axis`, written out where the axis is short."""
    if values.shape[axis] > _MOST_UNROLLED_TERMS:
        return values.sum(axis, dtype=values.dtype)
    parts = (jax.lax.index_in_dim(values, i, axis, keepdims=False) for i in range(values.shape[axis]))
    return functools.reduce(operator.add, parts)


def running_total(values: jax.Array) -> jax.Array:
    """The cumulative sum of a vector."""
    size = values.shape[0]
    if size > _MOST_UNROLLED_TERMS:
        return jnp.cumsum(values)
    return total(jnp.tri(size, dtype=values.dtype) * values, 1)


def resize(values: jax.Array, width: int, *, before: int = 0) -> jax.Array:
    """Put `before` zeros ahead of the last axis, then pad it with zeros or cut it to `width`."""
    padding = [(0, 0, 0)] * (values.ndim - 1) + [(before, width - before - values.shape[-1], 0)]
    return jax.lax.pad(values, jnp.zeros((), values.dtype), padding)
