"""The eluder dimension of W_Θ, the functions (s, a, F) ↦ E_θ[F(s′, r) | s, a] of a model class (Theorem 6.5).

F is any function with values in [0, 1], so there are infinitely many inputs. The upper bounds use that a prediction is
linear in the model's law. The lower bound searches multiples of indicator functions.
"""

import math

import numpy as np

from rsjax.hypotheses.base import distinct
from rsjax.hypotheses.complexity import linear, sequences
from rsjax.hypotheses.complexity.bounds import NOISE, TIE, Bounds, largest
from rsjax.hypotheses.complexity.tables import distances, kernels, some, varying
from rsjax.hypotheses.model_class import ModelClass

_MOST_COMPARED = 3e8  # The entries read in finding the distance of every pair of models.
_MOST_MODELS, _MOST_INPUTS, _MOST_CELLS, _MOST_STEPS = 128, 400, 2000, 4


def of_models(models: ModelClass, epsilon: float) -> Bounds:
    """The dimension of a finite class."""
    steps = [distinct(varying(laws, NOISE))[0] for laws in distinct(kernels(models))[0]]
    uppers = [_upper(laws, epsilon) for laws in steps]
    hardest = np.argsort(uppers)[::-1][:_MOST_STEPS]
    return largest(Bounds(_lower(steps[step], epsilon), uppers[step]) for step in hardest)


def _upper(laws: np.ndarray, epsilon: float) -> int:
    """A bound for laws [models, cells, outcomes]. The inputs of one cell are a sequence too, so their bounds add."""
    if not laws.size:
        return 0
    whole, summed = _at_once(laws, epsilon), 0
    for cell in distinct(np.swapaxes(laws - laws[0], 0, 1))[0]:  # Cells with the same differences give the same inputs.
        summed += _at_once(distinct(cell)[0][:, None], epsilon)
        if summed >= whole:
            return whole
    return summed


def _at_once(laws: np.ndarray, epsilon: float) -> int:
    """The least of three bounds: the pairs that are over ε apart, the elliptical bound, and that for a line."""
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


def _reach(laws: np.ndarray) -> np.ndarray:
    """The argument of `linear.elliptical_bound`, for these laws and for all their mixtures."""
    weights, features = linear.factored((laws - laws.mean(0)).reshape(len(laws), -1), NOISE)
    # A feature sums to 0 over the outcomes of a cell, so its product with an F in [0, 1] is at most half its ℓ₁ norm.
    return linear.diameter(weights) * distances(features.reshape(-1, *laws.shape[1:]), np.zeros(())) / 2


def _lower(laws: np.ndarray, epsilon: float) -> int:
    """The length of a greedy sequence, where F marks one outcome, or those that one model favours over another."""
    if not laws.size:
        return 0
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
