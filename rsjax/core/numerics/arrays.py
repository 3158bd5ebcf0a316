"""Sums, products, minima and look-ups that are fast for tiny arrays as well as for large ones."""

import functools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rsjax.core.node import Array, Index, Scalar
from rsjax.core.xla.compiling import jit
from rsjax.core.xla.tuning import for_cpu, materialise

MOST_UNROLLED_TERMS = 16
_MOST_SELECTED_COLUMNS = 32
_MOST_UNROLLED_CHOICES = 8


def add_up(terms: Iterable[Array]) -> jax.Array:
    """The sum of at least one array."""
    return jnp.asarray(functools.reduce(operator.add, terms))


def matmul(left: Array, right: Array) -> jax.Array:
    """``left @ right`` for stacks of matrices, at full precision on every device.

    A short inner axis is written out as a sum of products, which XLA fuses with its neighbours and vectorises
    across runs. A library call for each tiny matrix costs many times the arithmetic.
    """
    inner = left.shape[-1]
    if inner > MOST_UNROLLED_TERMS:
        return jnp.matmul(left, right, precision="highest")
    return add_up(left[..., i : i + 1] * right[..., i : i + 1, :] for i in range(inner))


def total(values: Array, axis: int = 0) -> jax.Array:
    """The sum along `axis`, written out where the axis is short."""
    if values.shape[axis] > MOST_UNROLLED_TERMS:
        return jnp.sum(values, axis, dtype=values.dtype)
    parts = (jax.lax.index_in_dim(values, i, axis, keepdims=False) for i in range(values.shape[axis]))
    return add_up(parts)


def running_total(values: Array) -> jax.Array:
    """The cumulative sum along the last axis."""
    size = values.shape[-1]
    if size > MOST_UNROLLED_TERMS:
        return jnp.cumsum(values, -1)
    return add_up(jnp.where(np.arange(size) >= i, values[..., i : i + 1], 0) for i in range(size))


def take_columns(table: jax.Array, index: Array) -> jax.Array:
    """``table[:, index]`` for a vector of indices that are in range. Few columns are selected, not gathered."""
    if table.shape[1] > _MOST_SELECTED_COLUMNS or table.dtype.itemsize > 1:
        return table.at[:, index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    index = materialise(index.astype(jnp.int8))
    taken = table[:, :1]
    for column in range(1, table.shape[1]):
        taken = jnp.where(index == column, table[:, column : column + 1], taken)
    return materialise(taken)


def take_rows(table: jax.Array, *index: Index) -> jax.Array:
    """``table[index]`` for indices that are in range. They are computed once, and not for each entry of a row."""
    return table.at[materialise(index)].get(mode="promise_in_bounds")


def look_up(table: jax.Array, *index: Index) -> jax.Array:
    """``table[index]`` for single indices that are not negative.

    On a GPU, joining the indices for a gather takes a kernel of its own, and one index into a flat table does not.
    """
    sizes = table.shape[: len(index)]
    if for_cpu() or math.prod(sizes) >= 2**31:
        return table[index]
    flat = jnp.ravel_multi_index([jnp.asarray(part, jnp.int32) for part in index], sizes, mode="clip")
    return table.reshape(-1, *table.shape[len(index) :]).at[flat].get(mode="promise_in_bounds")


def resize(values: jax.Array, width: int, *, before: int = 0) -> jax.Array:
    """Put `before` zeros ahead of the last axis, then pad it with zeros or cut it to `width`."""
    padding = [(0, 0, 0)] * (values.ndim - 1) + [(before, width - before - values.shape[-1], 0)]
    return jax.lax.pad(values, jnp.zeros((), values.dtype), padding)


def cumulate(probs: jax.Array) -> jax.Array:
    """The CDF along the last axis. For a batch of short distributions, a product is much faster than `jnp.cumsum`."""
    return jnp.matmul(probs, jnp.tri(probs.shape[-1], dtype=probs.dtype).T, precision="highest")


def random_words(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random 32-bit words. They are drawn flat, since XLA takes many seconds to compile a draw with short last axes."""
    return jax.random.bits(key, (math.prod(shape),), jnp.uint32).reshape(shape)


def terms_of(cell: np.ndarray, term: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """For `sum_terms`: [R, *shape], the entries of `term` that belong to each flat `cell` of a table. -1 pads."""
    order = np.argsort(cell, kind="stable")
    rank = np.arange(len(cell)) - np.searchsorted(cell[order], cell[order])
    terms = np.full((rank.max() + 1, math.prod(shape)), -1, np.int32)
    terms[rank, cell[order]] = term[order]
    return terms.reshape(-1, *shape)


@jit
def sum_terms(values: jax.Array, terms: Array, shares: Array | None = None) -> jax.Array:
    """The table whose cells are sums of the flat `values`. Unlike a scatter, it computes only the values it needs.

    With `shares`, shaped like `terms`, each term is multiplied by its own.

    >>> sum_terms(jnp.array([1, 2, 4]), terms_of(np.array([2, 0, 2]), np.arange(3), (3,))).tolist()
    [2, 0, 5]
    """
    found = jnp.where(terms >= 0, values.ravel()[jnp.maximum(terms, 0)], 0)
    return total(found if shares is None else found * shares)


def tie_tolerance(dtype: DTypeLike) -> float:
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
