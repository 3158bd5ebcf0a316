"""A branch that costs nothing while it is not taken, for one run or for a batch of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from rsjax.core.node import Array

T = TypeVar("T")


def replace_if(condition: Array, make: Callable[[], T], old: T) -> T:
    """``make() if condition else old``. Under `jax.vmap`, `make` runs only if some run needs it.

    `jax.lax.cond` would copy `old`, and under `jax.vmap` would always call `make`. So this is a loop of one turn or
    none. XLA must see that it cannot turn twice, or it moves `make` out of the loop: the runs share one condition.
    """
    condition = jnp.asarray(condition)

    def turn(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        new = jax.tree.map(lambda new, like: jnp.asarray(new, like.dtype), make(), carry[1])
        return jnp.asarray(False), _where_needed(condition, new, carry[1])

    return jax.lax.while_loop(lambda carry: carry[0], turn, (in_any_run(condition), old))[1]


@custom_vmap
def in_any_run(condition: jax.Array) -> jax.Array:
    """`condition`, or under `jax.vmap` whether it holds for any member. A loop on it keeps one counter for all."""
    return condition


@in_any_run.def_vmap
def _in_any_run_of_a_batch(size: int, batched: Any, conditions: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_run(conditions.any()), False


@custom_vmap
def _where_needed(condition: jax.Array, new: Any, old: Any) -> Any:
    """A lone run gets here only if its condition holds."""
    return new


@_where_needed.def_vmap
def _where_needed_in_a_batch(size: int, batched: Any, *arguments: Any) -> Any:
    def choose(condition: jax.Array, new: Any, old: Any) -> Any:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), new, old)

    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
    chosen = jax.vmap(choose, axes, axis_size=size)(*arguments)
    return chosen, jax.tree.map(lambda _: True, chosen)
