"""Floating-point conventions: precision on the host, and long sums."""

import functools
import hashlib
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.checks import is_traced
from rsjax.core.node import Node, Scalar

P = ParamSpec("P")
T = TypeVar("T")


def once_on_host(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` at once, in float64, and return NumPy, if no argument is traced. That holds inside `jit` too."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_traced(args, kwargs):
            return function(*args, **kwargs)
        with jax.core.eval_context(), jax.enable_x64(True):
            wide_args, wide_kwargs = jax.tree.map(_widened, new_views(to_host((args, kwargs))))
            return to_host(function(*wide_args, **wide_kwargs))

    return wrapped


def float64_on_host(function: Callable[P, T]) -> Callable[P, T]:
    """Like `once_on_host`, but always traced inside `jit`: for calls of users' code, which may close over tracers."""
    on_host = once_on_host(function)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_traced(args, kwargs, jax.lax.full((), 0, np.int32)):
            return on_host(*args, **kwargs)
        new_args, new_kwargs = new_views((args, kwargs))
        return function(*new_args, **new_kwargs)

    return wrapped


def new_views(tree: T) -> T:
    """The same pytree with new NumPy array objects, which share the old ones' memory.

    JAX remembers, by identity, the precision in which it first traced a NumPy array. An array that is used both in and
    out of `jax.enable_x64` would silently come back in float32, so each side takes its own view.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def _widened(leaf: object) -> object:
    return leaf.astype(float) if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == np.float32 else leaf


def to_host(tree: T) -> T:
    """The same pytree with NumPy leaves. Scalars become NumPy scalars."""
    return jax.tree.map(lambda x: np.asarray(x)[()] if isinstance(x, jax.Array) and not is_traced(x) else x, tree)


def to_device(tree: T) -> T:
    """The same pytree with JAX leaves, which tracers can index."""
    return jax.tree.map(jnp.asarray, tree)


class Sum(Node):
    """A running total with Kahan's compensation: float32 stays accurate over millions of small additions."""

    total: jax.Array
    excess: jax.Array  # What rounding has added to `total`, to be taken off the next term.

    @classmethod
    def of(cls, value: Scalar) -> Self:
        """A total that starts at `value`."""
        total = jnp.asarray(value, float)
        return cls(total, jnp.zeros_like(total))

    def add(self, term: Scalar) -> Self:
        """The total with one more finite term."""
        term = term - self.excess
        total = self.total + term
        return type(self)(total, (total - self.total) - term)


def digest(*parts: bytes) -> str:
    """A short hash, by which arrays and files are told apart."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
