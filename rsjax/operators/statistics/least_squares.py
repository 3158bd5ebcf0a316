"""Least squares over a finite class, with each candidate's distance from the best one.

The distance is Σᵢ (f(zᵢ) − f̂(zᵢ))² over the past inputs zᵢ, where f̂ has the least squared error: Eqs. (1) and (8).
Both classes here update it at a cost that grows with neither the episode nor the square of the number of candidates.
"""

from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Node, Scalar, check_shapes
from rsjax.core.numerics import Sum, first_maximum, matmul, take_rows, total
from rsjax.core.xla.barriers import materialise
from rsjax.core.xla.reductions import greatest, least
from rsjax.mdp import Trajectory
from rsjax.operators.statistics.losses import Losses


def most_uncertain(predictions: jax.Array, distance: jax.Array, radius: Scalar) -> tuple[jax.Array, jax.Array]:
    """The most by which the candidates within `radius` disagree, and the first x at which they do: Eqs. (2) and (9).

    `predictions` are probabilities [..., X, candidates], and `distance` is [..., candidates].
    """
    inputs = materialise(predictions), distance[..., None, :]
    highest = greatest(*inputs, of=lambda value, distance: jnp.where(distance <= radius, value, 0))
    lowest = least(*inputs, of=lambda value, distance: jnp.where(distance <= radius, value, 1))
    return materialise(first_maximum(highest - lowest, axis=highest.ndim - 1))


class ModelRegression(Node):
    """A regression for each step, in which model θ predicts ⟨P_θ(· | s, a), φ⟩ for a function φ of the C outcomes."""

    losses: Losses  # The squared errors, [H, models].
    gram: Sum  # [H, S, A, C, C + 1], the sums of φφᵀ and, in the last column, of φ times the target.
    distance: jax.Array  # [H, models].

    @classmethod
    def empty(cls, horizon: int, probs: Array) -> Self:
        """The regression before any data, for the models' probabilities [T, S, A, C, models]."""
        _, states, actions, outcomes, count = probs.shape
        gram = Sum.of(jnp.zeros((horizon, states, actions, outcomes, outcomes + 1)))
        return cls(Losses.zeros(horizon, count), gram, jnp.zeros((horizon, count)))

    @staticmethod
    def predict(probs: Array, phi: Array) -> jax.Array:
        """The predictions [H, X, models], from the visited pairs' [H, C, models] and X functions [H, C, X]."""
        check_shapes(None, probs=(probs, "H C models"), phi=(phi, "H C X"))
        return materialise(matmul(jnp.swapaxes(phi, 1, 2), materialise(probs)))

    def add(self, probs: jax.Array, trajectory: Trajectory, phi: Array, predicted: jax.Array, target: Array) -> Self:
        """The regression with one more sample a step: φ [H, C], the predictions [H, models] and the target [H]."""
        check_shapes(None, phi=(phi, "H C"), predicted=(predicted, "H models"), target=(target, "H"))
        steps, losses = jnp.arange(len(phi)), self.losses.add((predicted - target[:, None]) ** 2)
        centre = losses.best
        # A constant added to φ and to the target changes no residual, and this one keeps the sums small.
        row = jnp.concatenate([phi, target[:, None]], 1) - predicted[steps, centre, None]
        cell = steps, trajectory.observation[:-1], trajectory.action
        added = jax.tree.map(lambda sums: sums[cell], self.gram).add(row[:, :-1, None] * row[:, None])
        gram = jax.tree.map(lambda sums, new: sums.at[cell].set(new, unique_indices=True), self.gram, added)

        # With c the best model and e = Σ (target − c's prediction)·φ: distance = loss(θ) − loss(c) + 2⟨P_θ − P_c, e⟩.
        fitted = materialise(probs[steps % len(probs), ..., centre])
        residual = (gram.total[..., -1] - total(gram.total[..., :-1] * fitted[..., None], 3)).reshape(len(steps), -1)
        flat = probs.reshape(len(probs), -1, probs.shape[-1])
        pull = residual @ flat[0] if len(probs) == 1 else jnp.einsum("hu,hun->hn", residual, flat)
        shifted = materialise(losses.excess + 2 * pull)
        return type(self)(losses, gram, shifted - shifted[steps, centre, None])


class TableRegression(Node):
    """Regressions over candidates that are tables of predictions, [inputs..., candidates], with any leading axes."""

    losses: Losses  # The squared errors, [..., candidates].
    counts: jax.Array  # [..., inputs], how often each input was regressed on.
    distance: jax.Array  # [..., candidates].

    @classmethod
    def empty(cls, shape: tuple[int, ...], table: Array) -> Self:
        """The regressions before any data. `shape` is that of `distance`."""
        return cls(Losses.zeros(*shape), jnp.zeros((*shape[:-1], table[..., 0].size), jnp.int32), jnp.zeros(shape))

    def add(self, table: jax.Array, inputs: tuple[Index, ...], target: jax.Array) -> Self:
        """The regressions with one more sample each: an index for each input axis of `table`, and the target."""
        flat, point = table.reshape(-1, table.shape[-1]), jnp.ravel_multi_index(inputs, table.shape[:-1], mode="clip")
        losses = self.losses.add((take_rows(flat, point) - materialise(target)[..., None]) ** 2)
        counts = self.counts + (point[..., None] == jnp.arange(len(flat)))

        # The square in the distance is expanded into products of matrices. Centring the table keeps their terms small.
        flat, centre, weights = flat - flat.mean(1, keepdims=True), losses.best, counts.astype(flat.dtype)
        shifted = materialise(weights @ flat**2 - 2 * (weights * take_rows(flat.T, centre)) @ flat)
        return type(self)(losses, counts, shifted - jnp.take_along_axis(shifted, centre[..., None], -1))
