"""Floating-point conventions: precision on the host, ties, and long sums."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.checks import is_traced
from rsjax.core.node import Leaf, Node

P = ParamSpec("P")
T = TypeVar("T")

_MOST_UNROLLED_CHOICES = 8


def float64_on_host(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in float64 and return NumPy, unless it is being traced, when the caller's precision holds."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_traced(args, kwargs, jax.lax.full((), 0, np.int32)):
            return function(*args, **kwargs)
        with jax.enable_x64(True):
            return to_host(function(*args, **kwargs))

    return wrapped


def to_host(tree: T) -> T:
    """The same pytree with NumPy leaves. Scalars become NumPy scalars."""
    return jax.tree.map(lambda x: np.asarray(x)[()] if isinstance(x, jax.Array) and not is_traced(x) else x, tree)


def to_device(tree: T) -> T:
    """The same pytree with JAX leaves, which tracers can index."""
    return jax.tree.map(jnp.asarray, tree)


def tie_tolerance(dtype: Any) -> float:
    """The relative difference below which two numbers count as equal."""
    return 1e-12 if jnp.dtype(dtype) == jnp.float64 else 2e-6


def first_minimum(values: jax.Array, *, axis: int = 0, scale: Leaf = 1.0) -> tuple[jax.Array, jax.Array]:
    """The minimum along `axis` and the first index that ties with it.

    A value ties if it is within `tie_tolerance` times ``scale + |minimum|``, so that rounding does not decide.
    Mask entries with +inf.
    """
    count = values.shape[axis]
    unrolled = count <= _MOST_UNROLLED_CHOICES  # XLA fuses selections, and does not fuse reductions.
    parts = [jax.lax.index_in_dim(values, i, axis, keepdims=False) for i in range(count)] if unrolled else []
    least = functools.reduce(jnp.minimum, parts) if unrolled else values.min(axis)
    limit = least + tie_tolerance(values.dtype) * (scale + jnp.abs(least))
    if not unrolled:
        order = jax.lax.broadcasted_iota(jnp.int32, values.shape, axis % values.ndim)
        return least, jnp.where(values <= jnp.expand_dims(limit, axis), order, count - 1).min(axis)
    index = jnp.full(least.shape, count - 1, jnp.int32)
    for i in reversed(range(count - 1)):
        index = jnp.where(parts[i] <= limit, i, index)
    return least, index


def first_maximum(values: jax.Array, *, axis: int = 0, scale: Leaf = 1.0) -> tuple[jax.Array, jax.Array]:
    """The maximum along `axis` and the first index that ties with it. Mask entries with -inf."""
    least, index = first_minimum(-values, axis=axis, scale=scale)
    return -least, index


class Sum(Node):
    """A running total with Kahan's compensation: float32 stays accurate over millions of small additions."""

    total: jax.Array
    excess: jax.Array
    """What rounding has added to `total`, to be taken off the next term."""

    @classmethod
    def of(cls, value: Leaf) -> Self:
        """A total that starts at `value`."""
        total = jnp.asarray(value, float)
        return cls(total, jnp.zeros_like(total))

    def add(self, term: Leaf) -> Self:
        """The total with one more finite term."""
        term = term - self.excess
        total = self.total + term
        return type(self)(total, (total - self.total) - term)
