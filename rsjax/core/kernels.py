"""Array operations in the forms that XLA compiles well, for tiny arrays and for large ones."""

import functools
import operator
from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

MOST_UNROLLED_TERMS = 16
_MOST_SELECTED_COLUMNS = 32


def add_up(terms: Iterable[jax.Array]) -> jax.Array:
    """The sum of at least one array."""
    return functools.reduce(operator.add, terms)


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """``left @ right`` for stacks of matrices, at full precision on every device.

    A short inner axis is written out as a sum of products, which XLA fuses with its neighbours and vectorises
    across runs. A library call for each tiny matrix costs many times the arithmetic.
    """
    inner = left.shape[-1]
    if inner > MOST_UNROLLED_TERMS:
        return jnp.matmul(left, right, precision="highest")
    return add_up(left[..., i : i + 1] * right[..., i : i + 1, :] for i in range(inner))


def total(values: jax.Array, axis: int = 0) -> jax.Array:
    """The sum along `axis`, written out where the axis is short."""
    if values.shape[axis] > MOST_UNROLLED_TERMS:
        return values.sum(axis, dtype=values.dtype)
    parts = (jax.lax.index_in_dim(values, i, axis, keepdims=False) for i in range(values.shape[axis]))
    return add_up(parts)


def running_total(values: jax.Array) -> jax.Array:
    """The cumulative sum along the last axis."""
    size = values.shape[-1]
    if size > MOST_UNROLLED_TERMS:
        return jnp.cumsum(values, -1)
    return add_up(jnp.where(np.arange(size) >= i, values[..., i : i + 1], 0) for i in range(size))


def take_columns(table: jax.Array, index: jax.Array) -> jax.Array:
    """``table[:, index]`` for a vector of indices that are in range. Few columns are selected, not gathered."""
    if table.shape[1] > _MOST_SELECTED_COLUMNS or table.dtype.itemsize > 1:
        return table.at[:, index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    index = settle(index.astype(jnp.int8))
    taken = table[:, :1]
    for column in range(1, table.shape[1]):
        taken = jnp.where(index == column, table[:, column : column + 1], taken)
    return settle(taken)


def resize(values: jax.Array, width: int, *, before: int = 0) -> jax.Array:
    """Put `before` zeros ahead of the last axis, then pad it with zeros or cut it to `width`."""
    padding = [(0, 0, 0)] * (values.ndim - 1) + [(before, width - before - values.shape[-1], 0)]
    return jax.lax.pad(values, jnp.zeros((), values.dtype), padding)


def settle(tree: T) -> T:
    """The same values, computed once and stored.

    XLA otherwise fuses a cheap-looking producer into each of its readers, and repeats it for every element they read.
    """
    return jax.lax.optimization_barrier(tree)
