"""The least-squares fit of a mixture's weights, and the ellipsoid around it."""

import math
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Index, Node, Scalar
from rsjax.core.numerics import Sum, at_step, matmul, total
from rsjax.core.xla.factorisations import for_each_matrix
from rsjax.operators.statistics.ridge import add_sample


class MixtureFit(Node):
    """Ridge regression of targets y on the d bases' predictions x of them, for weights θ that sum to 1.

    Since θ sums to 1, the mean x̄ of x can be taken from both sides. With x̃ = x − x̄,

        Λ = I + Σᵢ x̃ᵢx̃ᵢᵀ,    θ̂ = 1/d + Λ⁻¹ Σᵢ x̃ᵢ(yᵢ − x̄ᵢ).

    There is one regression for all the steps, or one for each: T is 1 or H.
    """

    root: Sum  # [T, d, d], with Λ⁻¹ = root rootᵀ.
    weight: Sum  # [T, d, 1], θ̂ − 1/d.
    log_det: Sum  # [T], log det Λ.

    @classmethod
    def empty(cls, regressions: int, bases: int) -> Self:
        """The fit to no data."""
        root = jnp.broadcast_to(jnp.eye(bases), (regressions, bases, bases))
        return cls(Sum.of(root), Sum.of(jnp.zeros((regressions, bases, 1))), Sum.of(jnp.zeros(regressions)))

    @property
    def theta(self) -> jax.Array:
        """θ̂, as [T, d]."""
        return self.weight.total[..., 0] + 1 / self.weight.total.shape[1]

    def add(self, x: jax.Array, y: jax.Array) -> Self:
        """The fit with one more episode: the predictions [H, d] and the targets [H]."""
        mean = x.mean(1, keepdims=True)
        samples = (x - mean)[:, None], (y[:, None] - mean)[:, None]
        if len(self.root.total) == len(y):
            return self._update(*samples)
        one_by_one = jax.tree.map(lambda sample: sample[:, None], samples)
        return jax.lax.scan(lambda fit, sample: (fit._update(*sample), None), self, one_by_one)[0]

    def tight_radius(self, delta: Scalar) -> jax.Array:
        """[T]: a β that keeps the true θ within every ellipsoid at all times, with probability 1 − `delta`.

        Each target must lie in a range of width 1 that is known beforehand, so that its noise is ½-sub-Gaussian. The
        bound is the self-normalised one of Abbasi-Yadkori, Pál and Szepesvári (2011), with ‖θ − 1/d‖² ≤ 1 − 1/d.
        """
        regressions, bases, _ = self.root.total.shape
        return (jnp.sqrt(2 * jnp.log(regressions / delta) + self.log_det.total) / 2 + math.sqrt(1 - 1 / bases)) ** 2

    def distance(self, theta: jax.Array) -> jax.Array:
        """[T]: ‖θ − θ̂‖² in the Λ norm, for weights [T, d]."""
        return total(for_each_matrix(jnp.linalg.solve, self.root.total, theta - self.theta) ** 2, 1)

    def extremes(self, step: Index, x: jax.Array, radius: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Bounds on θ·x, for x [d, ...], over the weights of the simplex that are within the `radius` [T] at a step."""
        least, most = x.min(0), x.max(0)
        unit = rescaled(x, least, most)  # Penalties can be too large or too small to square.
        centred = (unit - (mean := total(unit) / len(x))).reshape(len(x), -1)
        fitted = mean + total(at_step(self.weight.total, step) * centred).reshape(mean.shape)
        norm = total(matmul(at_step(self.root.total, step).T, centred) ** 2).reshape(mean.shape)
        bonus = jnp.sqrt(at_step(radius, step) * norm)
        lower, upper = (least + (most - least) * jnp.clip(end, 0, 1) for end in (fitted - bonus, fitted + bonus))
        return lower, upper

    def _update(self, x: jax.Array, y: jax.Array) -> Self:
        root, weight, leverage = add_sample(self.root, self.weight, x, y, keep=jnp.asarray)
        return type(self)(root, weight, self.log_det.add(jnp.log1p(leverage)))


def rescaled(values: jax.Array, least: jax.Array, most: jax.Array) -> jax.Array:
    """`values` on a scale from 0 at `least` to 1 at `most`. The gap between two tiny penalties can underflow to 0."""
    return jnp.clip((values - least) / jnp.maximum(most - least, jnp.finfo(values.dtype).tiny), 0, 1)
