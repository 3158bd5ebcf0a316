"""Optimism over a finite class: the best of the candidates that are in a confidence set.

A set is given by each candidate's *violation*: how far it is outside the set, which is at most 0 for a member.
"""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Node, Scalar, check_shapes
from rsjax.core.numerics import first_minimum, once_on_host, tie_tolerance
from rsjax.core.xla.barriers import materialise
from rsjax.core.xla.reductions import greatest, least, summed


class Ranking(Node):
    """Candidates sorted by their value. Values do not depend on the data, so they are sorted once.

    Attributes:
        order: The candidates, from the least preferred to the most.
        rank: The place in `order` of each candidate.
    """

    order: Array
    rank: Array

    @classmethod
    def of(cls, values: Array, scale: Scalar = 1.0) -> Self:
        """The ranking by `values`. Of values that differ only by rounding at this `scale`, the first is preferred."""
        check_shapes(None, values=(values, "candidates"))
        return cls(*_sort(values, scale))


def most_optimistic(ranking: Ranking, violation: jax.Array) -> jax.Array:
    """The index of the candidate with the highest value among those whose violation is at most 0.

    This is the argmax of line 4 of Algorithms 1 and 2. If the set is empty, those that violate it least compete.

    >>> int(most_optimistic(Ranking.of(jnp.array([1.0, 3.0, 2.0])), jnp.array([-1.0, 0.5, 0.0])))
    2
    """
    check_shapes(None, rank=(ranking.rank, "candidates"), violation=(violation, "candidates"))
    violation = materialise(jnp.where(jnp.isnan(violation), jnp.inf, violation))
    limit = jnp.maximum(least(violation), 0)
    best = greatest(violation, ranking.rank, of=lambda violation, rank: jnp.where(violation <= limit, rank, 0))
    return materialise(jnp.asarray(ranking.order)[best])


def version_spaces(constraints: Sequence[jax.Array]) -> list[jax.Array]:
    """The version spaces that have these violations at each step, in the form that `along_chains` reads."""
    return materialise(list(constraints))


def count_members(violation: jax.Array) -> jax.Array:
    """The size of the set."""
    return summed(violation, of=lambda violation: (violation <= 0).astype(jnp.int32))


def along_chains(
    rule_of: Sequence[Array], rest_of: Sequence[Array], steps: list[jax.Array], link: Callable[..., jax.Array]
) -> jax.Array:
    """A backward pass over the chains (f_1, …, f_H) of a value class, for each tail of a policy class.

    `steps` has a number for each step's [rules, next candidates, candidates]. From the last step on, `link` joins a
    step's [tails, next candidates, candidates] to the result so far. The last result is [tails, candidates for f_1].
    """
    rest = steps[-1][0]
    for step in reversed(range(len(steps) - 1)):
        rest = materialise(link(steps[step][rule_of[step + 1]], rest[rest_of[step + 1]]))
    return rest


def least_violating_chain(steps: Sequence[jax.Array], first: Index) -> list[Index]:
    """A chain from the candidate `first`, given each step's violations [next candidates, candidates].

    Each next candidate is the first of those from which the rest of the chain has the least largest violation.
    """
    ahead: list[jax.Array] = []
    rest = steps[-1][0]
    for step in reversed(steps[:-1]):
        ahead.insert(0, rest)
        rest = materialise(jnp.maximum(step, rest[:, None]).min(0))
    chain = [first]
    for step, rest in zip(steps, ahead, strict=False):
        chain.append(materialise(first_minimum(jnp.maximum(step[:, chain[-1]], rest))[1]))
    return chain


@once_on_host
@jax.jit
def _sort(values: jax.Array, scale: Scalar) -> tuple[jax.Array, jax.Array]:
    ascending = jnp.argsort(values)
    ordered = values[ascending]
    apart = jnp.diff(ordered, prepend=ordered[0]) > tie_tolerance(values.dtype) * (scale + jnp.abs(ordered))
    order = ascending[jnp.lexsort((-ascending, apart.cumsum()))]
    return order.astype(jnp.int32), jnp.argsort(order).astype(jnp.int32)
