"""Exploration bonuses from counts. That of a regression is a multiple of `Ridge.norm`."""

import jax
import jax.numpy as jnp

from rsjax.core import Array, Index, Node, Scalar
from rsjax.core.numerics import at_step, total
from rsjax.core.xla.barriers import materialise
from rsjax.operators.statistics.counts import Counts


def hoeffding_bonus(counts: Counts, scale: Scalar, log_term: Scalar) -> jax.Array:
    """The bonus scale · √(L / n) of each step, state and action, where L is `log_term`.

    By Hoeffding's inequality, the mean of n draws from a range R is within R·√(L / 2n) of its expectation with
    probability 1 − 2·exp(−L). So `scale` is usually a multiple of a range, such as ``task.range_to_go``. A pair that
    was never tried counts as n = 1.

    >>> hoeffding_bonus(Counts(jnp.array([[[[3, 1], [0, 0]]]]), None, 2), 3.0, 1.0)
    Array([[[1.5, 3. ]]], dtype=float32)
    """
    return jnp.sqrt(log_term / jnp.maximum(counts.visits(), 1)) * scale


class BernsteinBonus(Node):
    """A bonus that depends on the next step's values, so that the induction computes it as it goes.

    With V the optimistic values, V′ pessimistic values of the same policy and R their range, it is

        scale · (√(2L·Var(V) / n) + √(2L·E(V − V′)² / n) + R·L / n).

    Make one with `bernstein_bonus`, and pass it as the bonus of `backward_induction` or `value_iteration`.

    Attributes:
        scale: The multiplier.
        rate: L / n, [T, S, A].
        tried: Whether n is positive, [T, S, A].
    """

    scale: Scalar
    rate: Array
    tried: jax.Array

    def _back_up(
        self, step: Index, weight: Array, optimistic: jax.Array, pessimistic: jax.Array, extent: Scalar
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The means of two arrays of next values, whose third axis is that of the outcomes, and the bonus."""
        mean = materialise(total(weight * optimistic, 2))
        rate = jnp.expand_dims(at_step(self.rate, step), range(2, mean.ndim))
        deviation = jnp.sqrt(total(weight * (optimistic - mean[:, :, None]) ** 2, 2))
        gap = jnp.sqrt(total(weight * (optimistic - pessimistic) ** 2, 2))
        bonus = (jnp.sqrt(2 * rate) * (deviation + gap) + extent * rate) * self.scale
        return mean, total(weight * pessimistic, 2), materialise(bonus)


def bernstein_bonus(counts: Counts, scale: Scalar, log_term: Scalar) -> BernsteinBonus:
    """The `BernsteinBonus` of these counts, where L is `log_term`. It is small where the next values vary little."""
    return BernsteinBonus(scale, log_term / jnp.maximum(counts.visits(), 1), counts.visits() > 0)
