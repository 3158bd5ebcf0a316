"""What a ridge regression gives the planning operators on a problem with no table: its samples, and a bonus."""

from typing import Self

import jax
import jax.numpy as jnp

from rsjax.core import Node, Scalar
from rsjax.features.pairs import PairFeatures
from rsjax.operators.statistics.history import History, Sample


class SampledModel(Node):
    """The fit ψᵀΛ⁻¹ Σᵢ ψᵢ V(outcomeᵢ), as the samples from which it is computed for each V."""

    history: History
    features: PairFeatures
    regulariser: Scalar

    def roots(self) -> jax.Array:
        """The root of each Λ⁻¹, [T, ...]."""

        def grow(factor: jax.Array, samples: Sample, counts: jax.Array) -> jax.Array:
            return self.features.grown(factor, samples.point, samples.action, counts)

        def root(step: jax.Array) -> jax.Array:
            return self.features.inverse(self.history.fold(step, grow, self.features.empty_factor(self.regulariser)))

        return jax.lax.map(root, jnp.arange(len(self.history.size), dtype=jnp.int32))


class FeatureNorm(Node):
    """`scale` times ‖ψ(s, a)‖ in the Λ⁻¹ norm. The states are not listed, so it is evaluated where it is needed."""

    scale: Scalar = 1.0

    __array_ufunc__ = None  # NumPy then leaves a product to the methods below.

    def __mul__(self, factor: Scalar) -> Self:
        return self.replace(scale=self.scale * factor)

    __rmul__ = __mul__
