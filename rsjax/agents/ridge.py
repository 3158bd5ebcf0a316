"""Ridge regression of each step's outcome on features, at a cost that does not grow with the episode.

Every regression target in Linear-CVaR and LSVI-UCB is a function of the outcome (next state, reward). So it is enough
to regress the outcome's indicator, and apply the fit to the function: ψᵀΛ⁻¹Σᵢψᵢ V(outcomeᵢ) = ψᵀ W V with
W = Λ⁻¹Σᵢψᵢ onehot(outcomeᵢ)ᵀ.
"""

from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Task
from rsjax.agents.outcomes import Counts, Outcomes, outcome_codes, slot_of
from rsjax.core.checks import is_traced
from rsjax.core.kernels import matmul, settle, total
from rsjax.core.node import Leaf, Node, static
from rsjax.core.numerics import Sum
from rsjax.core.steps import at_step
from rsjax.mdp import Trajectory


class DenseRidge(Node):
    """Recursive least squares in Potter's square-root form.

    Λ⁻¹ is kept as a factor, so it cannot lose positive definiteness, and W is corrected by its prediction error, so
    rounding is not multiplied by the condition number of Λ. With compensated sums, float32 needs no refactoring.

    Attributes:
        root: [H, D, D], with Λ⁻¹ = root rootᵀ.
        weight: W, [H, D, C].
        code: [H, C], the outcomes in the order first seen, or None with a column for every (next state, reward).
        span: M.
    """

    root: Sum
    weight: Sum
    code: jax.Array | None
    span: int = static()

    @classmethod
    def empty(cls, task: Task, features: jax.Array, regulariser: Leaf) -> Self:
        """The fit to no data."""
        horizon, size, span = task.horizon, features.shape[-1], task.lattice.span
        sparse = 4 * task.num_distinct_outcomes <= task.num_states * span
        columns = task.num_distinct_outcomes if sparse else task.num_states * span
        return cls(
            Sum.of(jnp.broadcast_to(jnp.eye(size) / jnp.sqrt(regulariser), (horizon, size, size))),
            Sum.of(jnp.zeros((horizon, size, columns))),
            jnp.full((horizon, columns), -1, jnp.int32) if sparse else None,
            span,
        )

    def add(self, task: Task, features: jax.Array, trajectory: Trajectory) -> Self:
        """The fit with one more episode."""
        root, weight, code = self.root.total, self.weight.total, self.code
        column = outcome_codes(task, trajectory)
        chex.assert_shape(column, (len(root),))
        if code is not None:
            column, seen = slot_of(code, column), column
            code = code.at[jnp.arange(task.horizon), column].set(seen)
        visited, column = settle((features[trajectory.observation[:-1], trajectory.action][:, None], column))
        whitened = settle(matmul(visited, root))
        shrink = settle(1 / (1 + total(whitened**2, -1)[..., None]))
        gain = settle(shrink * matmul(root, jnp.swapaxes(whitened, 1, 2)))
        surprise = settle((column[:, None, None] == jnp.arange(weight.shape[-1])) - matmul(visited, weight))
        damped = settle(whitened / (1 + jnp.sqrt(shrink)))
        return self.replace(root=self.root.add(-gain * damped), weight=self.weight.add(gain * surprise), code=code)

    def uncertainty(self, features: jax.Array) -> jax.Array:
        """‖ψ(s, a)‖ in the Λ⁻¹ norm: [H, S, A]."""
        whitened = matmul(features.reshape(-1, features.shape[-1]), self.root.total)
        return jnp.sqrt(total(whitened**2, -1)).reshape(-1, *features.shape[:2])

    def outcomes(self, step: Leaf) -> Outcomes:
        """W at one step. `spread` turns its expectations into predictions."""
        return Outcomes(at_step(self.weight.total, step), None if self.code is None else self.code[step], self.span)

    def spread(self, features: jax.Array, weights: jax.Array) -> jax.Array:
        """ψᵀw for weights [D, width]: [S, A, width]."""
        return matmul(features, settle(weights))


class DiagonalRidge(Node):
    """The same fit for one-hot features, where Λ is diagonal: n + λ."""

    counts: Counts
    regulariser: Leaf

    def add(self, task: Task, features: None, trajectory: Trajectory) -> Self:
        """The fit with one more episode."""
        return self.replace(counts=self.counts.add(task, trajectory))

    def uncertainty(self, features: None) -> jax.Array:
        """1 / √(n + λ): [H, S, A]."""
        return 1 / jnp.sqrt(self.counts.visits() + self.regulariser)

    def outcomes(self, step: Leaf) -> Outcomes:
        """The counts over n + λ."""
        seen = self.counts.outcomes(step)
        return seen.replace(weight=settle(seen.weight / (total(seen.weight, -1) + self.regulariser)[..., None]))

    def spread(self, features: None, weights: jax.Array) -> jax.Array:
        """The weights are already predictions."""
        return weights


def empty_ridge(task: Task, features: jax.Array | None, regulariser: Leaf) -> DenseRidge | DiagonalRidge:
    """The fit to no data, for features [S, A, D] or for one-hot features (None)."""
    if features is None:
        return DiagonalRidge(Counts.empty(task), jnp.asarray(regulariser, float))
    return DenseRidge.empty(task, features, regulariser)


def informative_features(task: Task) -> Leaf:
    """The problem's features, or None if it has none or they are one-hot, so that the diagonal fit serves."""
    if task.features is None or is_traced(task.features):
        return task.features
    flat = np.asarray(task.features).reshape(-1, task.features.shape[-1])
    one_hot = np.isin(flat, (0, 1)).all() and (flat.sum(1) == 1).all() and (flat.sum(0) <= 1).all()
    return None if one_hot else task.features
