"""Optimisation barriers."""

from typing import TypeVar

import jax

from rsjax.core.xla.target import for_cpu

T = TypeVar("T")


def materialise(tree: T) -> T:
    """The same values, computed once and stored in memory.

    This is an optimisation barrier. Without it XLA fuses a cheap-looking producer into each of its readers, and repeats
    it for every element that they read. On a GPU it does nothing, since a barrier there costs a kernel of its own.
    """
    return jax.lax.optimization_barrier(tree) if for_cpu() else tree
