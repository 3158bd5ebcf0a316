"""The greedy policy of a linear agent, and the checks of what a user asks of a policy that computes its actions."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, InputError, Scalar, check_count, check_number, finite_array, is_traced, jit, static
from rsjax.core.numerics import at_step, first_minimum
from rsjax.features.pairs import AbsentFeatures, PairFeatures, restored
from rsjax.mdp.policies.base import Policy, Sizes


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

    def __repr__(self) -> str:
        return f"LinearPolicy({self.horizon} steps, {self.num_actions} actions, {self.features.num_features} features)"

    def with_features(self, features: object) -> Self:
        """A policy from a file, with the user's own features that it was trained on. Others are refused."""
        policy = self.replace(features=restored(self.features, features))
        policy._check_arrays()
        return policy

    def __call__(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The index of the action at `step` (from 0). `so_far` is the sum of the earlier rewards."""
        return likeliest_action(self.action_probs(step, observation, so_far))

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        check_question(self, self.features.observation_shape, step, observation, so_far)
        return _action_probs(self, step, jnp.asarray(observation), so_far)

    def _q(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        """The A values of Q."""
        rows = self._rows(step, jnp.asarray(self.weight)[step], self.features.point(jnp.asarray(observation)))
        column = jnp.clip((so_far - self.threshold) / self.resolution - self.first, 0, rows.shape[1] - 1)
        left = jnp.floor(column).astype(jnp.int32)
        return rows[:, left] + (column - left) * (rows[:, jnp.minimum(left + 1, rows.shape[1] - 1)] - rows[:, left])

    def _rows(self, step: Index, weight: Array, point: jax.Array) -> jax.Array:
        """Q at every y of the grid, [A, points], under the weights of one step."""
        fit, norm = self.features.predict(weight, at_step(self.root, step), point)
        return jnp.maximum(fit - self.bonus * norm, jnp.asarray(self.floor)[step])

    def _check_sizes(self, wanted: Sizes) -> None:
        own = self.num_actions, self.features.observation_shape
        if wanted.observation is not None and own != (given := (wanted.num_actions, wanted.observation.shape)):
            raise InputError(
                f"the policy is for (actions, shape of an observation) = {own}, and the problem has {given}."
            )
        super()._check_sizes(wanted)

    def _check_arrays(self) -> None:
        weight, root = np.shape(self.weight), np.shape(self.root)
        sizes = weight[1:3] if isinstance(self.features.source, AbsentFeatures) else self.features.shape
        fits = len(weight) == 4 and weight[:3] == (*np.shape(self.floor), *sizes) and root[:1] in ((1,), weight[:1])
        if not fits or root[1:] != sizes + sizes[1:] * (not self.features.one_hot) or np.ndim(self.threshold):
            raise InputError(
                f"the policy has weights of shape {weight} and roots of shape {root}, which do not make one policy "
                "for its features. Take a single policy out of a batch."
            )
        check_number("resolution", self.resolution, above=0)
        for name in ("weight", "root", "bonus", "threshold"):
            finite_array(name, getattr(self, name))


@jit
def _action_probs(policy: LinearPolicy, step: Index, observation: jax.Array, so_far: Scalar) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        least, action = first_minimum(policy._q(step, observation, so_far), scale=policy.resolution)
    # Neither features that are NaN nor a step after the last may pass for a choice.
    return jnp.where(jnp.isnan(least) | (step >= policy.horizon), jnp.nan, jax.nn.one_hot(action, policy.num_actions))


def check_question(policy: Policy, shape: tuple[int, ...], step: Index, observation: Index, so_far: Scalar) -> None:
    """Require one policy, one of its steps, an observation of this shape, and one reward so far."""
    if np.ndim(policy.threshold):  # type: ignore[attr-defined]
        raise InputError("this is a batch of policies; take one with jax.tree.map(lambda x: x[i], policy).")
    for name, value, wanted in ("step", step, ()), ("observation", observation, shape), ("so_far", so_far, ()):
        if (found := (jnp.asarray(value) if is_traced(value) else finite_array(name, value)).shape) != wanted:
            raise InputError(f"{name} has shape {found}; this policy takes {wanted}. Use jax.vmap for a batch.")
    check_index("step", step, policy.horizon)  # type: ignore[attr-defined]


def check_index(name: str, value: Scalar, count: int) -> None:
    """Require a whole number below `count`, unless it is traced."""
    if not is_traced(value):
        check_count(name, np.asarray(value).tolist(), at_least=0, at_most=count - 1)


def likeliest_action(probs: jax.Array) -> jax.Array:
    """The index of the likeliest action. Probabilities that are NaN are an error, or give −1 if they are traced."""
    if not is_traced(probs) and np.isnan(probs).any():
        raise InputError("the policy has no action here, since its values at this observation are NaN.")
    return jnp.where(jnp.isnan(probs).any(), -1, probs.argmax())
