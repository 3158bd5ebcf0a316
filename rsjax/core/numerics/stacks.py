"""Stacks: pytrees whose every leaf has a leading axis, such as the models of a class or their policies."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.checks import is_traced
from rsjax.core.node import Index

T = TypeVar("T")

BATCH_ENTRIES = 2**20


def member(stack: T, index: Index) -> T:
    """A copy of entry `index` of a stack. The index may be traced, and an array of indices gives a stack."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index] if is_traced(index) else leaf[index], stack)


def as_stack(tree: T) -> T:
    """The stack whose only entry is `tree`."""
    return jax.tree.map(lambda leaf: (leaf if is_traced(leaf) else np.asarray(leaf))[None], tree)


def map_in_batches(function: Callable[..., T], stacks: tuple[Any, ...], entries: int) -> T:
    """`jax.vmap` of `function` in batches of equal size, each of about a million numbers if one call has `entries`.

    The last batch is padded, so that only one is compiled.
    """
    count = len(jax.tree.leaves(stacks)[0])
    batches = min(count, math.ceil(count * entries / BATCH_ENTRIES))
    order = np.arange(batches * math.ceil(count / batches)).reshape(batches, -1).clip(max=count - 1)
    results = jax.lax.map(lambda indices: jax.vmap(function)(*member(stacks, indices)), order)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)
