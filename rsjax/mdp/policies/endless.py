"""A Markov policy for a problem with no horizon."""

import math

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Scalar, static
from rsjax.mdp.policies.table import Policy


class EndlessPolicy(Policy):
    """A Markov policy whose last rule serves for ever. With one rule it is stationary, and needs no step count.

    Attributes:
        rules: [steps, S] action indices, or [steps, S, A] probabilities.
        num_actions: A.
    """

    rules: Array
    num_actions: int = static()

    horizon = math.inf
    is_markov = True

    def __repr__(self) -> str:
        kind = "stationary" if self.stationary else f"stationary from step {len(self.rules) - 1}"
        return f"EndlessPolicy({'randomised' if self.randomised else 'deterministic'}, {kind})"

    @property
    def num_states(self) -> int:
        """S."""
        return self.rules.shape[1]

    @property
    def randomised(self) -> bool:
        """Whether the rules hold probabilities."""
        return self.rules.ndim == 3

    @property
    def stationary(self) -> bool:
        """Whether one rule serves every step."""
        return len(self.rules) == 1

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A probabilities at `step`, in the state with index `observation`."""
        entry = jnp.asarray(self.rules)[jnp.minimum(step, len(self.rules) - 1), observation]
        return entry if self.randomised else jax.nn.one_hot(entry, self.num_actions)
