"""Many episodes of one policy, as counts."""

from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Array, Node, Scalar
from rsjax.mdp.rollout import NO_TABLE


class Visits(Node):
    """How often each transition occurred in some episodes of one policy on a table. `Agent.update_many` is given this.

    Each state and action has C columns of outcomes, and two columns may hold the same one. A column that no episode
    reached holds zeros. T is H, or 1 where a column's outcome is the same at every step. Counts are floats, since they
    pass 2³¹.

    Attributes:
        episodes: The number of episodes.
        count: [H, S, A, C].
        next_state: [T, S, A, C].
        shift: [T, S, A, C], the reward's index on the lattice. On true rewards, call `on_lattice` to get it.
        paid: [T, S, A, C], the rewards before the discount, if the lattice does not stand for them. Otherwise None.
        by_level: [H, S, A, C, L], `count` by the level before the step, for an agent that `needs_levels`. L is the
            number of levels at the last step.
        rounding: While there is no `shift`: the shift below each reward, and how many of `count` got the one above.
    """

    episodes: Scalar
    count: Array
    next_state: Array
    shift: Array = NO_TABLE
    paid: Array | None = None
    by_level: Array | None = None
    rounding: tuple[Array, Array] | None = None

    @property
    def pooled(self) -> jax.Array:
        """[1, S, A, C], `count` summed over the steps. As a product, that is many times faster on a CPU."""
        return jnp.tensordot(jnp.ones((1, len(self.count))), self.count, 1, precision="highest")

    def on_lattice(self) -> Self:
        """The same visits with a `shift`. On true rewards each column becomes two, one for each shift beside it."""
        if self.rounding is None or self.paid is None:
            return self
        below, raised = self.rounding
        count, shift = jnp.append(self.count - raised, raised, -1), jnp.append(below, below + (raised > 0), -1)
        next_state, paid = jnp.tile(self.next_state, 2), jnp.tile(self.paid, 2)
        return type(self)(self.episodes, count, next_state, shift, paid)
