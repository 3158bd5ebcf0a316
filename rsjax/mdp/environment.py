"""Problems with no table, given as pure functions."""

from typing import TYPE_CHECKING, Any

import jax

from rsjax.core import Node


class Environment(Node):
    """An episodic problem given by pure `reset` and `step` functions, in the style of gymnax.

    Its fields are gymnax's ``params``. A subclass also gives, as static fields or class attributes, `horizon`,
    `num_actions` and `return_range`. The runner ends every episode at the horizon, so `step` reports only true
    termination. After termination the observation stays as it is and every reward is 0.
    """

    if TYPE_CHECKING:  # Not fields here, so that a subclass may give them in either way.

        @property
        def horizon(self) -> int:
            """The number of steps."""

        @property
        def num_actions(self) -> int:
            """Actions are the indices below this."""

        @property
        def return_range(self) -> tuple[float, float]:
            """The least and greatest return that a learner needs to represent."""

    def reset(self, key: jax.Array) -> tuple[jax.Array, Any]:
        """The first observation (a float vector) and state (any pytree)."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[jax.Array, Any, jax.Array, jax.Array]:
        """The next observation, the next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError
