"""The minimum, maximum and sum over a long last axis, in a form that XLA vectorises on a CPU."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.core.node import Array
from rsjax.core.xla.barriers import materialise
from rsjax.core.xla.target import for_cpu

_PARTS, _NARROWEST = 8, 16


def _fold(
    combine: Callable[..., jax.Array],
    reduce: Callable[..., jax.Array],
    *arrays: Array,
    of: Callable[..., Any] = jnp.asarray,
) -> jax.Array:
    """A reduction of ``of(*arrays)`` along the last axis.

    XLA does not vectorise that on a CPU, so most of it is done by elementwise operations on slices, which `of` joins.
    """

    def part(start: int, end: int) -> jax.Array:
        return of(*(array[..., start:end] for array in arrays))

    count = arrays[0].shape[-1]
    if count < 2 * _NARROWEST or not for_cpu():
        return reduce(part(0, count), -1)
    width = max(count // _PARTS // _NARROWEST, 1) * _NARROWEST
    starts = range(0, count - width + 1, width)
    joined = functools.reduce(combine, (part(start, start + width) for start in starts))
    result = _fold(combine, reduce, materialise(joined))
    end = starts[-1] + width
    return result if end == count else combine(result, _fold(combine, reduce, part(end, count)))


least = functools.partial(_fold, jnp.minimum, jnp.min)


greatest = functools.partial(_fold, jnp.maximum, jnp.max)


summed = functools.partial(_fold, operator.add, functools.partial(jnp.sum, promote_integers=False))
