"""Features of the observation alone, and the square that Linear-CVaR takes of any features."""

import math
from typing import Any

import jax
import numpy as np

from rsjax.core import Array, Node


class Basis(Node):
    """Features f(observation) that each action weighs for itself: φ(s, a) = f(s) ⊗ onehot(a).

    Each action then has a regression of its own, which costs far less than one on the whole of φ. A subclass gives
    ``__call__``, and `index` if its features are one-hot.
    """

    def __call__(self, observation: Array) -> jax.Array:
        """The vector f(observation)."""
        raise NotImplementedError

    def index(self, observation: Array) -> jax.Array | None:
        """Which feature is 1, if all the others are always 0, and otherwise None. Λ is then kept as a diagonal."""
        return None

    def _square(self, observation: Array) -> jax.Array:
        """A vector with the inner products of f ⊗ f."""
        return symmetric_square(self(observation))


def symmetric_square(features: Any) -> Any:
    """φ ⊗ φ along the last axis, with each product once: d(d + 1)/2 numbers with the same inner products.

    >>> float((symmetric_square(np.array([1, 2])) @ symmetric_square(np.array([3, 1]))).round(9))
    25.0
    """
    row, column = np.triu_indices(features.shape[-1])
    return features[..., row] * features[..., column] * np.where(row == column, 1, math.sqrt(2))
