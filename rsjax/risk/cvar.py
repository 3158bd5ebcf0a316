"""The mean and conditional value at risk."""

import jax
import jax.numpy as jnp

from rsjax.core.checks import check_number
from rsjax.core.kernels import running_total, total
from rsjax.core.node import Leaf
from rsjax.risk.base import RiskMeasure


class Mean(RiskMeasure):
    """The expected return."""

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        return total(atoms * probs)

    def lipschitz(self, low: float, high: float) -> float:
        return high - low

    @property
    def spec(self) -> str:
        return "mean"

    def describe(self) -> str:
        return "the mean"


class CVaR(RiskMeasure):
    """The mean of the worst `tau` of the returns: max over b of b − E[(b − Z)⁺] / tau. The boundary atom is split.

    >>> from rsjax.mdp import Distribution
    >>> float(CVaR(0.5)(Distribution([1, 2, 3, 4], [0.25] * 4)))
    1.5
    """

    tau: Leaf

    def __post_init__(self) -> None:
        check_number("tau", self.tau, above=0, at_most=1, hint="It is the mass of the worst outcomes: 0.1 for 10%.")

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        weights = jnp.clip(self.tau - (running_total(probs) - probs), 0, probs)
        return total(atoms * weights) / self.tau

    def lipschitz(self, low: float, high: float) -> float:
        return (high - low) / float(self.tau)

    @property
    def spec(self) -> str:
        return f"cvar:{float(self.tau):.12g}"

    def describe(self) -> str:
        return f"the mean of the worst {100 * float(self.tau):.6g}%"
