"""Every mixture of some known MDPs."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from rsjax.core import Array, InputError, Scalar, check_flag, check_number, finite_array, is_traced, static
from rsjax.core.numerics import once_on_host, total
from rsjax.hypotheses.base import listed
from rsjax.hypotheses.families import mixture_models, product_models
from rsjax.hypotheses.infinite.base import InfiniteModels, codes_of
from rsjax.hypotheses.model_class import ModelClass, probabilities_at
from rsjax.mdp import MDP

_LEAST_WEIGHT = 1e-12  # Added to each coordinate of a point, so that the cube's origin is a mixture too.


class LinearMixture(InfiniteModels):
    """P_θ(s′, r | s, a) = Σ_j θ_j P_j(s′, r | s, a), for every θ in the simplex. Build one with `linear_mixture`.

    A point of the unit cube stands for the θ that is proportional to it.

    Attributes:
        listed: The d bases.
        kernels: [T, d, S, A, U], each base's probability of each of ``listed.outcomes``.
        shared: Whether one θ serves every step. Otherwise each step has its own.
    """

    kernels: Array
    shared: bool = static()

    def __repr__(self) -> str:
        return f"LinearMixture({len(self.listed)} bases{'' if self.shared else ' at each step'}, {self.lattice!r})"

    def model(self, weights: Any) -> MDP:
        """The mixture with these weights: [d], or [H, d] if each step has its own."""
        weights, bases = finite_array("weights", weights), list(self.listed)
        if weights.shape == (len(bases),):
            return mixture_models(bases, weights=weights[None])[0]
        if self.shared or weights.shape != self._shape:
            wanted = f"({len(bases)},)" + f" or {self._shape}" * (not self.shared)
            raise InputError(f"weights has shape {weights.shape}; it must be {wanted}, with one weight for each base.")
        return product_models([[mdp] for mdp in mixture_models(bases, weights=weights)])[0]

    @property
    def dimension(self) -> int:
        return math.prod(self._shape)

    def probabilities(self, point: Array) -> jax.Array:
        weights = jnp.reshape(point, self._shape) + _LEAST_WEIGHT
        return total((weights / weights.sum(1, keepdims=True))[..., None, None, None] * self.kernels, 1)

    def log_covering(self, epsilon: float) -> float:
        """The logarithm of the size of an `epsilon`-cover in ℓ₁: the θ whose entries are multiples of 1/⌈d/2ε⌉."""
        return self._log_grid(1 / 2, epsilon)

    def log_bracketing(self, epsilon: float) -> float:
        """Rounding θ down and up to multiples of 1/m gives a bracket of width d/m. There are under C(m + d, d)."""
        return self._log_grid(1, epsilon, slack=1)

    def _log_grid(self, scale: float, epsilon: float, slack: int = 0) -> float:
        check_number("epsilon", epsilon, above=0)
        steps, bases = self._shape
        return steps * math.log(math.comb(math.ceil(scale * bases / epsilon) + bases - 1 + slack, bases - 1 + slack))

    @property
    def _shape(self) -> tuple[int, int]:
        """The shape of θ."""
        return 1 if self.shared else self._sizes[0], len(self.listed)

    @classmethod
    def _of(cls, bases: ModelClass, shared: bool) -> Self:
        kernels = np.moveaxis(np.exp(np.asarray(bases.log_probs)[..., :-1, :]), -1, 1)
        return cls(bases, codes_of(bases), np.ascontiguousarray(kernels), shared)

    def _of_listed(self, listed: ModelClass) -> Self:
        return self._of(listed, self.shared)

    def _misfit(self, mdp: MDP) -> float:
        return float(self._nearest(mdp)[1])

    def _as_mixture(self) -> Self:
        return self

    def _largest_log_det(self, samples: Scalar) -> Scalar:
        """Each centred x̃ has a squared norm of at most d/4, and they span d − 1 axes."""
        bases = len(self.listed)
        return (bases - 1) * np.log1p(samples * bases / 4 / max(bases - 1, 1))

    @once_on_host
    def _nearest(self, mdp: MDP) -> tuple[jax.Array, jax.Array]:
        """The θ whose mixture is nearest to `mdp` in least squares, and its largest total variation distance."""
        true, shape = probabilities_at(self.listed.outcomes, mdp), self._shape
        gaps = self.kernels - true[:, None]
        columns = jnp.moveaxis(gaps, 1, -1).reshape(1 if self.shared else len(gaps), -1, shape[1])
        factors = jnp.broadcast_to((factor := jnp.linalg.qr(columns, mode="r")), (shape[0], *factor.shape[1:]))
        if is_traced(factors):
            result = jax.ShapeDtypeStruct(shape, factors.dtype)
            theta = jax.pure_callback(_least_on_simplex, result, factors, vmap_method="sequential")
        else:
            theta = jnp.asarray(_least_on_simplex(factors))
        return theta, jnp.maximum(self.probabilities(theta) - true, 0).sum(-1).max()


def linear_mixture(bases: Sequence[MDP], *, shared: bool = True, resolution: float | None = None) -> LinearMixture:
    """The infinite class of every mixture Σ_j θ_j P_j of the MDPs `bases`, for `RSDisRLM`.

    Args:
        bases: The d base MDPs. They share their states, actions, horizon and start, and may differ in their rewards.
        shared: Whether one θ serves every step. Otherwise each step has its own, as in the paper.
        resolution: As in `ModelClass.of`.

    >>> from rsjax.mdp import from_arrays
    >>> linear_mixture([from_arrays([[[1.0]]], [[reward]], horizon=2) for reward in (0, 1)])
    LinearMixture(2 bases, Lattice(3 returns from 0 to 2 by 1, exact))
    """
    check_flag("shared", shared)
    return LinearMixture._of(ModelClass.of(listed("bases", bases, MDP), resolution=resolution), bool(shared))


def _least_on_simplex(factors: Array) -> np.ndarray:
    """For each matrix R, the θ of the simplex that minimises ‖Rθ‖. It is x / Σx for the x ≥ 0 of a related problem."""

    def least(factor: np.ndarray) -> np.ndarray:
        factor = factor / (np.abs(factor).max() or 1)
        found = optimize.nnls(np.vstack([factor, np.ones(factor.shape[1])]), np.r_[np.zeros(len(factor)), 1])[0]
        return found / found.sum()

    return np.stack([least(factor) for factor in np.asarray(factors, np.float64)]).astype(factors.dtype)
