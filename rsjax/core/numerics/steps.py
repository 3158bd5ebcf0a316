"""Loops over the steps of an episode.

The arrays of a recursion grow or shrink from step to step. The horizon is therefore cut into stages. Within a
stage the width is fixed and the loop is a scan, so compile time does not grow with the horizon; a short horizon
gets one stage a step, and no padding.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.node import Array, Index

Carry = TypeVar("Carry")

MOST_UNROLLED_STEPS = 8
_STAGES = 3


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
