"""The greedy policy of a linear agent on a problem with no table."""

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Scalar, static
from rsjax.core.numerics import at_step, first_minimum
from rsjax.features.pairs import PairFeatures
from rsjax.mdp.policies.table import Policy


class LinearPolicy(Policy):
    """Takes the action with the least Q_h(s, y, a) = max(ψ(s, a)ᵀw_h(y) − β‖ψ(s, a)‖ in the Λ_h⁻¹ norm, floor_h).

    y is the reward so far less the threshold, and w_h(y) is interpolated on a grid. For Linear-CVaR, Q is the expected
    shortfall. For LSVI-UCB it is the negative of the value, and the grid has one point. `rsjax.io.save_policy` stores
    these policies, and ``policy(step, observation, so_far)`` gives an action.

    Attributes:
        features: ψ.
        weight: [H, regressions, D, points of the grid], for the whitened features ψᵀroot.
        root: [T, regressions, D, D] with Λ⁻¹ = root rootᵀ, or its diagonal for one-hot features.
        bonus: β.
        floor: [H].
        threshold: b.
        first: The first y of the grid, as a multiple of `resolution`, its spacing.
    """

    features: PairFeatures
    weight: Array
    root: Array
    bonus: Scalar
    floor: Array
    threshold: Scalar
    first: int = static()
    resolution: float = static()

    @property
    def horizon(self) -> int:
        """H."""
        return self.floor.shape[-1]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.features.num_actions

    def __call__(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The index of the action at `step` (from 0). `so_far` is the sum of the earlier rewards."""
        return self.action_probs(step, observation, so_far).argmax()

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        return _action_probs(self, step, jnp.asarray(observation), so_far)

    def q(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A values of Q."""
        rows = self._rows(step, jnp.asarray(self.weight)[step], self.features.point(jnp.asarray(observation)))
        column = jnp.clip((so_far - self.threshold) / self.resolution - self.first, 0, rows.shape[1] - 1)
        left = jnp.floor(column).astype(jnp.int32)
        return rows[:, left] + (column - left) * (rows[:, jnp.minimum(left + 1, rows.shape[1] - 1)] - rows[:, left])

    def _rows(self, step: Index, weight: Array, point: jax.Array) -> jax.Array:
        """Q at every y of the grid, [A, points], under the weights of one step."""
        fit, norm = self.features.predict(weight, at_step(self.root, step), point)
        return jnp.maximum(fit - self.bonus * norm, jnp.asarray(self.floor)[step])


@jax.jit
def _action_probs(policy: LinearPolicy, step: Index, observation: jax.Array, so_far: Scalar) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        least, action = first_minimum(policy.q(step, observation, so_far), scale=policy.resolution)
    # Neither features that are NaN nor a step after the last may pass for a choice.
    return jnp.where(jnp.isnan(least) | (step >= policy.horizon), jnp.nan, jax.nn.one_hot(action, policy.num_actions))
