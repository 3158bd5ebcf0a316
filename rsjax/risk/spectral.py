"""Spectral risk measures: weighted means of the quantiles, in which worse outcomes weigh no less than better ones."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri

from rsjax.core import Scalar, check_count, check_number
from rsjax.core.numerics import resize, running_total, total
from rsjax.risk.base import RiskMeasure


class SpectralMeasure(RiskMeasure):
    """∫ φ(u) F⁻¹(u) du over [0, 1], for a non-increasing spectrum φ with integral 1. A subclass gives `distortion`."""

    monetary: ClassVar[bool] = True

    def distortion(self, u: Scalar) -> jax.Array:
        """g(u) = ∫ φ over [0, u], elementwise: the weight of the worst `u` of the outcomes. It is concave."""
        raise NotImplementedError

    def density(self, u: Scalar) -> jax.Array:
        """The spectrum φ(u), elementwise. The ends are read from just inside, so it is always finite."""
        u = jnp.asarray(u, float)
        margin = float(jnp.finfo(u.dtype).eps)
        return jax.jvp(self.distortion, (jnp.clip(u, margin, 1 - margin),), (jnp.ones_like(u),))[1]

    def mixture(self, count: int = 16) -> tuple[jax.Array, jax.Array]:
        """Taus and weights with ρ ≈ Σ weight·CVaR at tau: `count` of them, or the measure's own if it has any.

        The mixture's distortion equals this one at the taus, which crowd towards 0, and is linear between them.
        """
        knots = jnp.asarray(np.linspace(0, 1, check_count("count", count) + 1) ** 2)
        slopes = jnp.diff(self.distortion(knots)) / jnp.diff(knots)
        return knots[1:], jnp.maximum(-jnp.diff(slopes, append=0.0), 0) * knots[1:]

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        cdf = running_total(probs)
        weight = self.distortion(cdf / cdf.max())
        return total(atoms * (weight - resize(weight, len(weight), before=1)))


class PowerSpectral(SpectralMeasure):
    """The spectrum k(1 − u)^(k − 1) for an `exponent` k ≥ 1. For a whole k, the expected worst of k episodes.

    >>> from rsjax.mdp import Distribution
    >>> float(PowerSpectral(2)(Distribution([0, 1], [0.5, 0.5])))
    0.25
    """

    exponent: Scalar
    _spec: ClassVar[str] = "power:{exponent}"

    def __post_init__(self) -> None:
        check_number(
            "exponent", self.exponent, at_least=1, hint="1 is the mean, and larger is more averse.", batch=True
        )

    def distortion(self, u: Scalar) -> jax.Array:
        return jnp.where(u < 1, -jnp.expm1(self.exponent * jnp.log1p(-jnp.where(u < 1, u, 0.0))), 1.0)

    def lipschitz(self, low: float, high: float) -> float:
        return (high - low) * float(self.exponent)

    def describe(self) -> str:
        return f"the mean of the quantiles under a power spectrum with exponent {float(self.exponent):.6g}"


class ExponentialSpectral(SpectralMeasure):
    """The spectrum λ·exp(−λu) / (1 − exp(−λ)) for a `rate` λ > 0."""

    rate: Scalar
    _spec: ClassVar[str] = "exponential:{rate}"

    def __post_init__(self) -> None:
        check_number("rate", self.rate, above=0, hint="Near 0 is the mean, and larger is more averse.", batch=True)

    def distortion(self, u: Scalar) -> jax.Array:
        return jnp.expm1(-1.0 * self.rate * u) / jnp.expm1(-1.0 * self.rate)

    def lipschitz(self, low: float, high: float) -> float:
        return (high - low) * float(self.rate) / -math.expm1(-float(self.rate))

    def describe(self) -> str:
        return f"the mean of the quantiles under an exponential spectrum with rate {float(self.rate):.6g}"


class Wang(SpectralMeasure):
    """Wang's transform, g(u) = Φ(Φ⁻¹(u) + shift). A normal law gets its mean less `shift` standard deviations.

    Its spectrum is unbounded, so it has no Lipschitz constant unless the shift is 0.
    """

    shift: Scalar
    _spec: ClassVar[str] = "wang:{shift}"

    def __post_init__(self) -> None:
        check_number("shift", self.shift, at_least=0, hint="0 is the mean, and larger is more averse.", batch=True)

    def distortion(self, u: Scalar) -> jax.Array:
        inside = (u > 0) & (u < 1)
        return jnp.where(inside, ndtr(ndtri(jnp.where(inside, u, 0.5)) + self.shift), u)

    def lipschitz(self, low: float, high: float) -> float | None:
        return None if self.shift > 0 else high - low

    def describe(self) -> str:
        return f"the mean under Wang's transform with shift {float(self.shift):.6g}"
