"""The eluder dimension: Definitions A.3 and A.4."""

import math
from typing import Any

import numpy as np

from rsjax.core import InputError
from rsjax.hypotheses.base import HypothesisClass
from rsjax.hypotheses.complexity import linear, sequences
from rsjax.hypotheses.complexity.bounds import TIE, Bounds, largest
from rsjax.hypotheses.complexity.model_eluder import of_family, of_mixture, of_models
from rsjax.hypotheses.complexity.tables import check_table, checked_scale, class_of, some, table_of
from rsjax.hypotheses.infinite import InfiniteModels, LinearMixture
from rsjax.hypotheses.model_class import ModelClass
from rsjax.hypotheses.value_class import ValueClass

_MOST_INPUTS = 2000  # Those of a search over part of the gaps.


def eluder_dimension(values: Any, epsilon: float) -> Bounds:
    """The eluder dimension dim_E at scale `epsilon` (Definition A.4).

    An input is ε′-independent of earlier ones if two functions differ by more than ε′ there, although the Euclidean
    distance between their values at the earlier inputs is at most ε′. The dimension is the length of the longest
    sequence in which every input is so, for one ε′ ≥ ε. Distances that agree to nine digits count as equal.

    Args:
        values: An array [functions, inputs], a class of models or of values, or a problem that carries one. A model θ
            is the function (s, a, F) ↦ E_θ[F(s′, r) | s, a], for every F with values in [0, 1] (Theorem 6.5). A return
            law is its CDF, as a function of (s, y, a, x) (Theorem 7.5). A class has the dimension of its hardest step.
            The upper bound of a parametric family rests on the members that were tried.
        epsilon: ε. The theorems take 1/√K for K episodes.

    >>> eluder_dimension(np.eye(4), 0.5)
    Bounds(lower=3, upper=3)
    """
    epsilon, given = checked_scale(epsilon, values), class_of(values)
    if isinstance(given, ModelClass):
        return of_models(given, epsilon)
    if isinstance(given, InfiniteModels):
        return of_mixture(given, epsilon) if isinstance(given, LinearMixture) else of_family(given, epsilon)
    if isinstance(given, ValueClass):
        check_table("the CDFs of one step", max(laws.size for laws in given.laws))
        cdfs = (np.cumsum(laws, -1, np.float64).reshape(len(laws), -1) for laws in given.laws)
        return largest(_of_table(table, epsilon) for table in cdfs)
    if isinstance(given, HypothesisClass):
        raise InputError(f"values is a {type(given).__name__}; give a class of models or of values, or an array.")
    return _of_table(table_of("values", given, "[functions, inputs]", most_axes=2), epsilon)


def _of_table(values: np.ndarray, epsilon: float) -> Bounds:
    values, noise = values[:, np.ptp(values, axis=0) * (1 - TIE) > epsilon], TIE * epsilon / 10
    if not values.size:
        return Bounds(0, 0)
    values = _without_repeats(_without_repeats((values - values[0]).T, noise).T, noise)
    count, inputs = values.shape
    upper, rank = min(inputs, math.comb(count, 2)), count - 1
    if linear.affordable(values):
        weights, features = linear.factored(values - values.mean(0), noise)
        reach = linear.weight_diameter(weights) * np.abs(features).max(1)
        upper = min(upper, linear.elliptical_bound(reach, epsilon))
    if math.comb(count, 2) * inputs <= sequences.MOST_GAPS:
        return sequences.longest_sequence(_gaps(values), epsilon, upper, rank)
    values = values[:, some(inputs, max(_MOST_INPUTS, sequences.MOST_GAPS / math.comb(count, 2)))]
    values = values[some(count, (2 * sequences.MOST_GAPS / values.shape[1]) ** 0.5)]
    return Bounds(max(1, sequences.greedy_length(_gaps(values), epsilon, upper)), upper)


def _gaps(values: np.ndarray) -> np.ndarray:
    """[pairs of functions, inputs]."""
    first, second = np.triu_indices(len(values), 1)
    return np.abs(values[first] - values[second])


def _without_repeats(rows: np.ndarray, noise: float) -> np.ndarray:
    """The distinct rows, up to `noise`."""
    return rows[np.sort(np.unique(np.round(rows / noise), axis=0, return_index=True)[1])]
