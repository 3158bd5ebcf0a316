"""Loops over the steps of an episode, and over stacks: pytrees whose every leaf has a leading axis.

The arrays of a recursion grow or shrink from step to step. The horizon is therefore cut into stages. Within a
stage the width is fixed and the loop is a scan, so compile time does not grow with the horizon; a short horizon
gets one stage a step, and no padding.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.checks import is_traced
from rsjax.core.node import Array, Index, PyTree

Carry = TypeVar("Carry")
T = TypeVar("T")

MOST_UNROLLED_STEPS = 8
_STAGES = 3
BATCH_ENTRIES = 2**20


def stages(horizon: int, cuts: Iterable[int] = ()) -> list[range]:
    """Consecutive ranges of steps that cover the horizon, with a boundary at each of `cuts`.

    >>> stages(30)
    [range(0, 10), range(10, 20), range(20, 30)]
    """
    count = horizon if horizon <= MOST_UNROLLED_STEPS else _STAGES
    bounds = sorted({horizon * i // count for i in range(count + 1)} | set(cuts))
    return [range(first, end) for first, end in pairwise(bounds)]


def scan_stage(
    body: Callable[[Carry, Index], tuple[Carry, Any]], carry: Carry, stage: range, *, reverse: bool = False
) -> tuple[Carry, Any]:
    """`jax.lax.scan` over the steps of a stage. A single step is called directly, with a Python int."""
    if len(stage) == 1:
        carry, output = body(carry, stage[0])
        return carry, jax.tree.map(lambda x: x[None], output)
    return jax.lax.scan(body, carry, jnp.arange(stage.start, stage.stop, dtype=jnp.int32), reverse=reverse)


def backward(
    back_up: Callable[[Carry, Index, range], tuple[Carry, Any]],
    value: Carry,
    parts: Sequence[range],
    enter: Callable[[Carry, range], Carry] = lambda value, stage: value,
) -> tuple[Carry, tuple[Any, ...]]:
    """The backward loop, which every recursion over steps uses.

    It computes ``value, output = back_up(value, step, stage)`` from the last step of the stages `parts` to the first.
    `enter` gives the value the shape that it keeps throughout a stage. The result is the first step's value, and each
    stage's stacked outputs.
    """
    outputs = []
    for stage in reversed(parts):
        body = functools.partial(lambda stage, value, step: back_up(value, step, stage), stage)
        value, output = scan_stage(body, enter(value, stage), stage, reverse=True)
        outputs.append(output)
    return value, tuple(reversed(outputs))


def at_step(array: Array, step: Index) -> jax.Array:
    """Row `step` of an array whose first axis is the horizon, or has length 1 and serves every step."""
    return jnp.asarray(array)[step if len(array) > 1 else 0]


def at_step_on_host(array: Array | Sequence[np.ndarray], step: int) -> np.ndarray:
    """The same row as `at_step` gives, in NumPy, for an array and a step that are not traced."""
    return np.asarray(array[step if len(array) > 1 else 0])


def member(stack: T, index: Index) -> T:
    """A copy of entry `index` of a stack. The index may be traced, and an array of indices gives a stack."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index] if is_traced(index) else leaf[index], stack)


def as_stack(tree: T) -> T:
    """The stack whose only entry is `tree`."""
    return jax.tree.map(lambda leaf: (leaf if is_traced(leaf) else np.asarray(leaf))[None], tree)


def map_in_batches(function: Callable[..., T], stacks: tuple[PyTree, ...], entries: int) -> T:
    """`jax.vmap` of `function` in batches of equal size, each of about a million numbers if one call has `entries`.

    The last batch is padded, so that only one is compiled.
    """
    count = len(jax.tree.leaves(stacks)[0])
    batches = min(count, math.ceil(count * entries / BATCH_ENTRIES))
    order = np.arange(batches * math.ceil(count / batches)).reshape(batches, -1).clip(max=count - 1)
    results = jax.lax.map(lambda indices: jax.vmap(function)(*member(stacks, indices)), order)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)
