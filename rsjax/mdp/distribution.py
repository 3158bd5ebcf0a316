"""The law of an episode's return."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, Node, finite_array, is_traced, static
from rsjax.mdp.model import Sense


class Distribution(Node):
    """A law on finitely many atoms. The constructor checks and sorts values that are not traced.

    Attributes:
        atoms: [N], ascending. Traced atoms must already be in order.
        probs: [N].
        sense: With "cost" the atoms are costs, the worst outcomes are the largest, and risk measures answer in costs.
    """

    atoms: Array
    probs: Array
    sense: Sense = static(default="reward")

    def __post_init__(self) -> None:
        if is_traced(self.atoms, self.probs):
            return
        atoms, probs = finite_array("atoms", self.atoms), finite_array("probs", self.probs)
        if atoms.ndim != 1 or atoms.shape != probs.shape:
            raise InputError(f"atoms has shape {atoms.shape} and probs {probs.shape}; give two vectors of one length.")
        if (probs < -1e-9).any() or abs(probs.sum() - 1) > 1e-4:
            raise InputError(f"probs sum to {probs.sum():.6g}; they must be at least 0 and sum to 1.")
        order = np.argsort(atoms, kind="stable")
        vars(self).update(atoms=atoms[order], probs=np.maximum(probs[order], 0) / np.maximum(probs, 0).sum())

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.probs) != 1:
            return super().__repr__()
        support = self.atoms[self.probs > 0]
        return (
            f"Distribution({len(support):,} {self.sense}s from {support[0]:g} to {support[-1]:g}, "
            f"mean {float(self.atoms @ self.probs):.6g})"
        )

    @classmethod
    def from_samples(cls, samples: Any) -> Self:
        """The empirical law of a vector of returns."""
        atoms = jnp.sort(samples) if is_traced(samples) else finite_array("samples", samples)
        return cls(atoms, np.full(len(atoms), 1 / len(atoms)))

    def cdf(self) -> Array:
        """P(Z ≤ atom) at each atom."""
        return self.probs.cumsum(-1)

    def in_sense(self, sense: Sense) -> Self:
        """The same law with its atoms as rewards or as costs."""
        return self if sense == self.sense else type(self)(0.0 - self.atoms[::-1], self.probs[::-1], sense)
