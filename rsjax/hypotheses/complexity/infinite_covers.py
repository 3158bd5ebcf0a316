"""Covering and bracketing numbers of an infinite class: a grid of parameters above, and a volume below."""

import math
from decimal import Decimal

import numpy as np

from rsjax.core import TooLargeError
from rsjax.hypotheses.complexity import covers
from rsjax.hypotheses.complexity.bounds import TIE, Bounds
from rsjax.hypotheses.complexity.chords import chords
from rsjax.hypotheses.complexity.members import laws_at, spread_points
from rsjax.hypotheses.complexity.tables import diameter, distances, kernels, varying
from rsjax.hypotheses.infinite import InfiniteModels, LinearMixture

_MOST_MEMBERS, _MOST_DIGITS = 256, 4000  # Python refuses to print a longer number.


def of_infinite(models: InfiniteModels, epsilon: float, *, brackets: bool) -> Bounds:
    """The number of ε-brackets, or else of ε-balls. Two members of one are at most `across` apart in ℓ₁."""
    across = epsilon if brackets else 2 * epsilon
    if not isinstance(models, LinearMixture):
        # The class is connected, so its predictions at one input fill an interval. And a ball holds a cell of the grid.
        laws = np.concatenate(laws_at(models, spread_points(models, _MOST_MEMBERS)), 1)
        lower = max(covers.packing(laws, across), _pieces(diameter(laws), across))
        return _bounds(math.log(lower), models.log_bracketing(across * (1 + TIE)))
    steps = kernels(models.listed)
    parts = [np.concatenate(steps, 1)] if models.shared else list(steps)
    found = np.array([_of_mixture(models, varying(bases), across, brackets) for bases in parts])
    # The steps with their own weights form a product, whose volume is the product of theirs.
    return _bounds(*found.sum(0) * models._shape[0] / len(parts))


def _of_mixture(models: LinearMixture, bases: np.ndarray, across: float, brackets: bool) -> tuple[float, float]:
    """The logarithms of the two bounds for one vector of weights, from the laws [bases, cells, outcomes]."""
    widths = np.array(chords(bases))
    if len(bases) <= 2 or not bases.size:
        return (math.log(_pieces(2 * widths.sum(), across)),) * 2
    # The predictions at r inputs fill a volume of at least Πwᵢ/r!, and those of one ball or bracket fit in a cube.
    lower = np.log(2 * widths / across / np.arange(1, len(widths) + 1)).cumsum().max(initial=0)
    # The class's own counts are for bases with nothing in common. Nearer ones need a coarser grid.
    if brackets:
        upper = models.log_bracketing(across / distances(bases, bases.min(0)).max())
    else:
        upper = models.log_covering(across / (2 * distances(bases, bases.mean(0)).max()).clip(max=2))
    return lower, upper / models._shape[0]


def _pieces(length: float, across: float) -> int:
    return max(math.ceil(length / across * (1 - TIE)), 1)


def _bounds(log_lower: float, log_upper: float) -> Bounds:
    """The whole numbers between two logarithms that have rounding errors."""
    if (digits := log_upper / math.log(10)) > _MOST_DIGITS:
        raise TooLargeError(
            f"the upper bound has {digits:,.0f} digits, and the limit is {_MOST_DIGITS:,}. The class's log_bracketing "
            "gives a logarithm."
        )
    lower, upper = (Decimal(end + sign * 1e-14 * (1 + end)).exp() for end, sign in ((log_lower, -1), (log_upper, 1)))
    return Bounds(math.ceil(lower), max(math.ceil(lower), math.floor(upper)))
