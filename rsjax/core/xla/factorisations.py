"""Factorising a stack of matrices without the risk of a deadlock."""

from collections.abc import Callable

import jax
from jax.custom_batching import sequential_vmap

from rsjax.core.xla.target import for_cpu


def for_each_matrix(function: Callable[..., jax.Array], *stacks: jax.Array) -> jax.Array:
    """`function` of each matrix of a stack, where `function` calls LAPACK. On a CPU they go one at a time.

    Given a batch, jaxlib hands the matrices to XLA's thread pool and waits, on a thread of that pool. Once as many
    programs do so as there are cores, no thread is left to do the work. A sweep runs just that many.
    """
    return jax.vmap(sequential_vmap(function) if for_cpu() else function)(*stacks)
