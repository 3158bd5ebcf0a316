"""The eluder dimension of W_Θ, the functions (s, a, F) ↦ E_θ[F(s′, r) | s, a] of a model class (Theorem 6.5).

F is any function with values in [0, 1], so there are infinitely many inputs. The upper bounds use that a prediction is
linear in the model's law. The lower bound searches multiples of indicator functions.
"""

import math
from collections.abc import Callable

import numpy as np

from rsjax.hypotheses.base import distinct
from rsjax.hypotheses.complexity import linear, sequences
from rsjax.hypotheses.complexity.bounds import NOISE, TIE, Bounds, largest
from rsjax.hypotheses.complexity.chords import chords
from rsjax.hypotheses.complexity.members import closing_points, laws_at, spread_points
from rsjax.hypotheses.complexity.tables import diameter, distances, kernels, some, varying
from rsjax.hypotheses.infinite import InfiniteModels, LinearMixture
from rsjax.hypotheses.model_class import ModelClass

_MOST_COMPARED = 3e8  # The entries read in finding the distance of every pair of models.
_MOST_MODELS, _MOST_INPUTS, _MOST_CELLS, _MOST_STEPS = 128, 400, 2000, 4

Bound = Callable[[np.ndarray, float], int]  # From one step's laws [models, cells, outcomes] and ε.


def of_models(models: ModelClass, epsilon: float) -> Bounds:
    """The dimension of a finite class."""
    return _hardest_step(kernels(models), epsilon, _lower, _of_listed)


def of_mixture(models: LinearMixture, epsilon: float) -> Bounds:
    """The dimension of every mixture of some bases. It is exact if they lie on a line."""
    return _hardest_step(kernels(models.listed), epsilon, _along_chords, _of_hull)


def of_family(models: InfiniteModels, epsilon: float) -> Bounds:
    """The dimension of a parametric family, from some of its members."""
    spread, closing = spread_points(models, _MOST_MODELS), closing_points(models.dimension, epsilon, _MOST_MODELS // 2)
    return _hardest_step(laws_at(models, np.concatenate([closing, spread])), epsilon, _of_connected, _of_span)


def _hardest_step(tables: np.ndarray, epsilon: float, lower: Bound, upper: Bound) -> Bounds:
    steps = [laws for each in distinct(tables)[0] if (laws := varying(each, NOISE)).size]
    uppers = [_upper(laws, epsilon, upper) for laws in steps]
    hardest = np.argsort(uppers)[::-1][:_MOST_STEPS]
    return largest([Bounds(0, 0), *(Bounds(lower(steps[step], epsilon), uppers[step]) for step in hardest)])


def _upper(laws: np.ndarray, epsilon: float, bound: Bound) -> int:
    """The `bound` of all the cells at once, or the sum of each one's: the inputs of one cell are a sequence too."""
    whole, summed = bound(laws, epsilon), 0
    for cell in distinct(np.swapaxes(laws - laws[0], 0, 1))[0]:  # Cells with the same differences give the same inputs.
        summed += bound(cell[:, None], epsilon)
        if summed >= whole:
            return whole
    return summed


def _of_listed(laws: np.ndarray, epsilon: float) -> int:
    """The least of three bounds: the pairs that are over ε apart, the elliptical bound, and that for a line."""
    laws = distinct(laws)[0]
    widths, upper = None, math.comb(len(laws), 2)
    if len(laws) * laws.size <= _MOST_COMPARED and upper <= sequences.MOST_GAPS:
        widths = np.concatenate([distances(laws[:index], law) / 2 for index, law in enumerate(laws)])
        upper = int((widths * (1 - TIE) > epsilon).sum())
    if upper <= 1 or not linear.affordable(laws.reshape(len(laws), -1)):
        return upper
    reach = _reach(laws)
    if len(reach) == 1 and widths is not None:
        return linear.collinear_bound(widths, epsilon)
    return min(upper, linear.elliptical_bound(reach, epsilon))


def _of_hull(bases: np.ndarray, epsilon: float) -> int:
    """An upper bound for all the mixtures of `bases`."""
    if not linear.affordable(bases.reshape(len(bases), -1)):
        # A difference of weights has a norm of at most √2, and each base's prediction is within ½ of ½.
        return linear.elliptical_bound(np.full(len(bases), 0.5**0.5), epsilon)
    reach = _reach(bases)
    if len(reach) == 1:
        return linear.segment_length(diameter(bases) / 2, epsilon)
    return linear.elliptical_bound(reach, epsilon)


def _of_span(laws: np.ndarray, epsilon: float) -> int:
    """An upper bound for all the laws in the affine span of these. If they are too few to show it, for all laws."""
    flat = (laws - laws.mean(0)).reshape(len(laws), -1)
    reach = np.full(np.count_nonzero(laws.any(0)), 0.5)
    if linear.affordable(flat) and 2 * len(features := linear.factored(flat, NOISE)[1]) <= len(laws):
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        reach = distances(features.reshape(-1, *laws.shape[1:]), np.zeros(())) / 2
    if len(reach) == 1:
        return linear.segment_length(1, epsilon)
    return linear.elliptical_bound(math.sqrt(2 * laws.shape[1]) * reach, epsilon)  # Two laws are within √2 at a cell.


def _reach(laws: np.ndarray) -> np.ndarray:
    """The argument of `linear.elliptical_bound`, for these laws and for all their mixtures."""
    weights, features = linear.factored((laws - laws.mean(0)).reshape(len(laws), -1), NOISE)
    # A feature sums to 0 over the outcomes of a cell, so its product with an F in [0, 1] is at most half its ℓ₁ norm.
    return linear.weight_diameter(weights) * distances(features.reshape(-1, *laws.shape[1:]), np.zeros(())) / 2


def _along_chords(bases: np.ndarray, epsilon: float) -> int:
    """The witnesses on one chord agree at the inputs of the earlier ones, so the chords' sequences can be joined."""
    along = sum(linear.segment_length(width, epsilon) for width in chords(bases))
    return max(along, linear.segment_length(diameter(bases) / 2, epsilon))


def _of_connected(laws: np.ndarray, epsilon: float) -> int:
    """A lower bound for a connected class with these members. Its predictions at one input fill an interval."""
    return max(_lower(laws, epsilon), linear.segment_length(diameter(laws) / 2, epsilon))


def _lower(laws: np.ndarray, epsilon: float) -> int:
    """The length of a greedy sequence, where F marks one outcome, or those that one model favours over another."""
    laws = distinct(laws)[0]
    laws = laws[some(len(laws), _MOST_MODELS)]
    first, second = np.triu_indices(len(laws), 1)
    most = max(_MOST_INPUTS, sequences.MOST_GAPS / len(first) / 4)
    cells = np.argsort(-np.ptp(laws, axis=0).sum(-1), kind="stable")[:_MOST_CELLS]
    columns = []
    for cell in distinct(np.swapaxes(laws - laws[0], 0, 1)[cells])[0]:
        pairs = some(len(first), most / len(cells) + 8)
        marks = np.concatenate([cell[first[pairs]] - cell[second[pairs]] > NOISE, np.eye(cell.shape[1], dtype=bool)])
        columns.append(np.unique(marks ^ marks[:, :1], axis=0) @ cell.T)  # F and 1 − F have the same gaps.
    predictions = np.concatenate(columns)
    predictions = predictions[np.ptp(predictions, axis=1) > epsilon]
    predictions = predictions[some(len(predictions), most)].T
    return sequences.scaled_length(np.abs(predictions[first] - predictions[second]), epsilon)
