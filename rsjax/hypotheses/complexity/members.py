"""Some members of an infinite class. Whatever they need, the whole class needs too."""

import jax
import numpy as np

from rsjax.core import Array
from rsjax.core.numerics import member, once_on_host
from rsjax.hypotheses.complexity.tables import check_table, some
from rsjax.hypotheses.infinite import InfiniteModels, LinearMixture
from rsjax.hypotheses.infinite.parametric import _probes
from rsjax.hypotheses.model_class import ModelClass, check_model_count
from rsjax.mdp import MDP


def spread_points(models: InfiniteModels, most: int) -> np.ndarray:
    """[points, dimension]: corners of the class's cube and points inside it. A mixture's bases come first."""
    if isinstance(models, LinearMixture):
        steps, bases = models._shape
        inside = np.random.default_rng(0).dirichlet(np.full(bases, 0.5), (max(most - bases, 0), steps))
        return np.concatenate([np.tile(np.eye(bases), steps), inside.reshape(-1, steps * bases)])
    points = _probes(np.zeros(models.dimension), np.ones(models.dimension))
    points = points[np.argsort(-np.abs(points - 0.5).sum(1), kind="stable")]
    return points[some(len(points), most)]


def closing_points(dimension: int, epsilon: float, most: int) -> np.ndarray:
    """The centre of the cube, and points that close in on it along each axis until they are about ε from it."""
    steps = np.geomspace(0.5, min(epsilon, 0.25), max((most - 1) // dimension, 1))
    return 0.5 + np.concatenate([np.zeros((1, dimension)), np.kron(np.eye(dimension), steps[:, None])])


def laws_at(models: InfiniteModels, points: np.ndarray) -> np.ndarray:
    """[T, points, S·A, U]: the `kernels` of the members at these points."""
    check_table(f"the laws of {len(points):,} members of the class", len(points) * models.listed.outcomes.size)
    probs = np.swapaxes(_probabilities(models, points), 0, 1)
    return probs.reshape(*probs.shape[:2], -1, probs.shape[-1])


def class_at(models: InfiniteModels, points: np.ndarray) -> ModelClass:
    """The members at these points, on the class's lattice."""
    check_model_count(len(points), member(models.listed.mdps, 0), per_step=not getattr(models, "shared", True))
    return ModelClass._of_stack(_mdps(models, points), models.lattice)


@once_on_host
@jax.jit
def _probabilities(models: InfiniteModels, points: Array) -> jax.Array:
    return jax.lax.map(models.probabilities, points)


@once_on_host
@jax.jit
def _mdps(models: InfiniteModels, points: Array) -> MDP:
    return jax.lax.map(models._mdp, points)
