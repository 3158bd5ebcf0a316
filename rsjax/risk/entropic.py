"""Entropic risk and entropic value at risk."""

import math

import jax
import jax.numpy as jnp

from rsjax.core.checks import check_number
from rsjax.core.node import Leaf
from rsjax.risk.base import RiskMeasure


def certainty_equivalent(values: jax.Array, probs: jax.Array, aversion: Leaf) -> jax.Array:
    """−log E[exp(−aversion·X)] / aversion over the last axis, and the mean at aversion 0.

    It is measured from the extreme value that has positive probability, so nothing overflows.
    """
    sign = jnp.where(aversion < 0, -1, 1)
    rate = jnp.where(aversion == 0, 1, jnp.abs(aversion))
    signed, possible = sign * values, probs > 0
    extreme = jnp.where(possible, signed, jnp.inf).min(-1)
    extreme = jax.lax.stop_gradient(jnp.where(jnp.isfinite(extreme), extreme, 0))
    exponent = jnp.where(possible, -rate * (signed - extreme[..., None]), 0)
    # Near 1, the expectation is known better by its distance from 1.
    distance, expectation = (probs * jnp.expm1(exponent)).sum(-1), (probs * jnp.exp(exponent)).sum(-1)
    near = distance > -0.5
    logarithm = jnp.where(near, jnp.log1p(jnp.where(near, distance, 0)), jnp.log(jnp.where(near, 1, expectation)))
    return jnp.where(aversion == 0, (probs * values).sum(-1), sign * (extreme - logarithm / rate))


class Entropic(RiskMeasure):
    """−log E[exp(−aversion·Z)] / aversion. A positive aversion is averse, 0 is the mean, and a negative one seeks risk.

    >>> from rsjax.mdp import Distribution
    >>> round(float(Entropic(1)(Distribution([1, 2, 3], [0.2, 0.3, 0.5]))), 4)
    1.9728
    """

    aversion: Leaf

    def __post_init__(self) -> None:
        check_number("aversion", self.aversion, hint="Positive is risk-averse, 0 is the mean, negative seeks risk.")

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        return certainty_equivalent(atoms, probs, self.aversion)

    def lipschitz(self, low: float, high: float) -> float:
        rate = abs(float(self.aversion))
        if rate * (high - low) > 700:
            return math.inf
        return math.expm1(rate * (high - low)) / rate if rate else high - low

    @property
    def spec(self) -> str:
        return f"entropic:{float(self.aversion):.12g}"

    def describe(self) -> str:
        attitude = "risk-averse" if self.aversion > 0 else "risk-seeking" if self.aversion < 0 else "the mean"
        return f"the certainty equivalent of exponential utility at aversion {float(self.aversion):.6g} ({attitude})"
