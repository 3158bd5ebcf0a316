"""The eluder dimension of a table of functions, and of a class of models (Definitions A.3, A.4 and G.1).

It is the length of the longest sequence of inputs, each independent of those before it. The search reads a matrix of
gaps [witnesses, inputs]. A witness shows that an input is ε′-independent if its gap there is over ε′, and the norm of
its gaps at the earlier inputs is at most ε′. Raising ε′ up to the least gap that the sequence uses does no harm, so it
is enough to try an ε′ just below each gap. No input or witness can serve twice.

A model is the function (s, a, F) ↦ E_θ[F(s′, r) | s, a] of Theorem 6.5. F is any function with values in [0, 1], so
there are infinitely many inputs. The upper bounds use that a prediction is linear in the model's probabilities, and the
lower bound searches multiples of indicator functions.
"""

import math
from collections.abc import Callable

import numpy as np

from rsjax.hypotheses.covers import NOISE, TIE, Bounds, chords, diameter, distances, distinct, largest, some, varying

MOST_MODELS = 128  # The most models among which a lower bound searches.

# A search is limited by counted work and not by the clock, so that its answer is the same on every machine.
_WORK, _WORK_OF_A_CALL = 1e9, 5e3
_MOST_GAPS = 4 * 10**6  # The entries of a matrix that is searched.
_MOST_INPUTS, _MOST_VISITS = 2000, 1000  # Those of a search over part of a table, or of the Bellman errors.
_MOST_TARGETS, _MOST_CELLS, _MOST_STEPS = 400, 2000, 4  # Those of a search over part of a class of models.
_MOST_COMPARED = 3e8  # The entries read in finding the distance of every pair of models.
_MOST_FACTORED = 2e10  # The work of a singular value decomposition: rows × columns × the lesser of the two.
_GREEDY_SCALES = 12
_RIDGES = tuple(np.geomspace(1e-3, 10, 25))
_BELOW = (1 - TIE) ** 2

Bound = Callable[[np.ndarray, float], int]  # From one step's models [models, cells, outcomes] and ε.


def of_table(values: np.ndarray, epsilon: float) -> Bounds:
    """The dimension of the functions [functions, inputs]."""
    values, noise = values[:, np.ptp(values, axis=0) * (1 - TIE) > epsilon], TIE * epsilon / 10
    if not values.size:
        return Bounds(0, 0)
    values = values - values[0]
    for axis in (1, 0):  # Leave out the inputs, and then the functions, that repeat another.
        values = values.take(np.sort(np.unique(np.round(values / noise), axis=axis, return_index=True)[1]), axis)
    count, inputs = values.shape
    upper = min(inputs, math.comb(count, 2))
    if (features := _features(values, noise)) is not None:
        upper = min(upper, elliptical_bound(np.abs(features).max(1), epsilon))
    if math.comb(count, 2) * inputs <= _MOST_GAPS:
        return _longest_sequence(_gaps(values), epsilon, upper, rank=count - 1)
    values = values[:, some(inputs, max(_MOST_INPUTS, _MOST_GAPS / math.comb(count, 2)))]
    values = values[some(count, (2 * _MOST_GAPS / values.shape[1]) ** 0.5)]
    return Bounds(max(1, greedy_length(_gaps(values), epsilon, upper)), upper)


def of_means(errors: np.ndarray, visits: np.ndarray, epsilon: float) -> Bounds:
    """The dimension of Definition G.1, for functions [errors, cells] and distributions [measures, cells]."""
    errors = errors[errors.max(1) * (1 - TIE) > epsilon]
    if not errors.size:
        return Bounds(0, 0)
    # A mean is the inner product of an error with a distribution.
    reach = np.linalg.norm(errors, axis=1).max() * visits.max(0)
    upper = min(len(errors), len(visits), elliptical_bound(reach, epsilon))
    if len(errors) * len(visits) <= _MOST_GAPS:
        return _longest_sequence(errors @ visits.T, epsilon, upper, rank=errors.shape[1])
    visits = visits[some(len(visits), _MOST_VISITS)]
    errors = errors[some(len(errors), _MOST_GAPS / len(visits))]
    return Bounds(greedy_length(errors @ visits.T, epsilon, upper), upper)


def of_models(kernels: np.ndarray, epsilon: float, lower: Bound, upper: Bound) -> Bounds:
    """The dimension at the hardest step of [T, models, cells, outcomes], from the bounds of their kind of class."""
    steps = [models for each in distinct(kernels)[0] if (models := varying(each, NOISE)).size]
    uppers = [_whole_or_by_cell(upper, models, epsilon) for models in steps]
    hardest = np.argsort(uppers)[::-1][:_MOST_STEPS]
    return largest([Bounds(lower(steps[step], epsilon), uppers[step]) for step in hardest])


def _whole_or_by_cell(upper: Bound, models: np.ndarray, epsilon: float) -> int:
    """The bound of all the cells at once, or the sum of each one's: the inputs of one cell are a sequence too."""
    whole, summed = upper(models, epsilon), 0
    for cell in distinct(np.swapaxes(models - models[0], 0, 1))[0]:  # Equal differences give equal inputs.
        summed += upper(cell[:, None], epsilon)
        if summed >= whole:
            return whole
    return summed


def lower_of_list(models: np.ndarray, epsilon: float) -> int:
    """The length of a greedy sequence, where F marks one outcome, or those that one model favours over another."""
    models = distinct(models)[0]
    models = models[some(len(models), MOST_MODELS)]
    first, second = np.triu_indices(len(models), 1)
    most = max(_MOST_TARGETS, _MOST_GAPS / len(first) / 4)
    cells = np.argsort(-np.ptp(models, axis=0).sum(-1), kind="stable")[:_MOST_CELLS]
    pairs, columns = some(len(first), most / len(cells) + 8), []
    for cell in distinct(np.swapaxes(models - models[0], 0, 1)[cells])[0]:
        marks = np.concatenate([cell[first[pairs]] - cell[second[pairs]] > NOISE, np.eye(cell.shape[1], dtype=bool)])
        columns.append(np.unique(marks ^ marks[:, :1], axis=0) @ cell.T)  # F and 1 − F have the same gaps.
    predictions = np.concatenate(columns)
    predictions = predictions[np.ptp(predictions, axis=1) > epsilon]
    return scaled_length(_gaps(predictions[some(len(predictions), most)].T), epsilon)


def upper_of_list(models: np.ndarray, epsilon: float) -> int:
    """The least of three bounds: the pairs that are over ε apart, the elliptical bound, and that for a line."""
    models = distinct(models)[0]
    widths, upper = None, math.comb(len(models), 2)
    if len(models) * models.size <= _MOST_COMPARED and upper <= _MOST_GAPS:
        widths = np.concatenate([distances(models[:index], model) / 2 for index, model in enumerate(models)])
        upper = int((widths * (1 - TIE) > epsilon).sum())
    if upper <= 1 or (features := _features(models)) is None:
        return upper
    if len(features) == 1 and widths is not None:
        return collinear_bound(widths, epsilon)
    return min(upper, elliptical_bound(_reach(features), epsilon))


def lower_of_mixtures(bases: np.ndarray, epsilon: float) -> int:
    """The witnesses on one chord agree at the inputs of the earlier ones, so the chords' sequences can be joined."""
    along = sum(_segment_length(width, epsilon) for width in chords(bases))
    return max(along, _segment_length(diameter(bases) / 2, epsilon))


def upper_of_mixtures(bases: np.ndarray, epsilon: float) -> int:
    """The elliptical bound, or the exact length if the bases lie on a line."""
    if (features := _features(bases)) is None:
        # A difference of weights has a norm of at most √2, and each base's prediction is within ½ of ½.
        return elliptical_bound(np.full(len(bases), 0.5**0.5), epsilon)
    if len(features) == 1:
        return _segment_length(diameter(bases) / 2, epsilon)
    return elliptical_bound(_reach(features), epsilon)


def lower_of_family(models: np.ndarray, epsilon: float) -> int:
    """A bound for a connected class with these members. Its predictions at one input fill an interval."""
    return max(lower_of_list(models, epsilon), _segment_length(diameter(models) / 2, epsilon))


def upper_of_family(models: np.ndarray, epsilon: float) -> int:
    """A bound for all the models in the affine span of these. If they are too few to show it, for all models."""
    reach = np.full(np.count_nonzero(models.any(0)), 0.5)
    if (features := _features(models)) is not None and 2 * len(features) <= len(models):
        reach = _reach(features) / np.linalg.norm(features, axis=(1, 2))
    if len(reach) == 1:
        return _segment_length(1, epsilon)
    return elliptical_bound(math.sqrt(2 * models.shape[1]) * reach, epsilon)  # Two models are within √2 at a cell.


def _features(functions: np.ndarray, noise: float = NOISE) -> np.ndarray | None:
    """Features [r, ...] such that two `functions` differ by ⟨w, features⟩ with ‖w‖₂ ≤ 1. None if that takes long."""
    flat = (functions - functions.mean(0)).reshape(len(functions), -1)
    if flat.size * min(flat.shape) > _MOST_FACTORED:
        return None
    weights, sizes, directions = np.linalg.svd(flat, full_matrices=False)
    kept = sizes > noise
    # The columns of the weights are orthonormal, so two of their rows are at most √2 apart.
    apart = min(2**0.5, np.sort(np.linalg.norm(weights[:, kept], axis=1))[-2:].sum())
    return (apart * sizes[kept, None] * directions[kept]).reshape(-1, *functions.shape[1:])


def _reach(features: np.ndarray) -> np.ndarray:
    """A model's feature sums to 0 over a cell, so its product with an F in [0, 1] is at most half its ℓ₁ norm."""
    return distances(features, 0) / 2


def elliptical_bound(reach: np.ndarray, epsilon: float) -> int:
    """A bound for gaps ⟨w, φ⟩ with ‖w‖₂ ≤ 1 and |φ_j| ≤ ``reach[j]``.

    Let V = tε²·I + Σφφᵀ over the earlier inputs, for any t > 0. A witness has wᵀVw ≤ (1 + t)ε′² and ⟨w, φ⟩ > ε′, so
    each input multiplies det V by more than 1 + 1/(1 + t). By Hadamard's inequality n inputs multiply it by at most
    Π(1 + n·reach_j²/(tε²)). The first grows faster in n, and the bound is where it overtakes the second.
    """
    if np.linalg.norm(reach) <= epsilon:
        return 0
    sizes, counts = np.unique(reach[reach > 0], return_counts=True)
    ratios = 2 * (np.log(sizes) - np.log(epsilon)) - np.log(_RIDGES)[:, None]
    lengths = np.full(len(_RIDGES), 1e18)
    for _ in range(30):  # From above, every iterate of this increasing map is a bound.
        lengths = np.logaddexp(0, np.log(lengths)[:, None] + ratios) @ counts / np.log1p(1 / np.add(1, _RIDGES))
        lengths = np.maximum(lengths, 1)
    return int(lengths.min() * (1 + TIE))


def collinear_bound(widths: np.ndarray, epsilon: float) -> int:
    """A bound where the witnesses' gaps are multiples of one another, and `widths` holds the widest gap of each.

    A witness of width c needs an input of size over ε′/c, and earlier inputs of norm at most ε′/c. So 1/c² is more than
    its sum over the earlier witnesses, and taking the widest witness that is left is optimal.
    """
    widths = np.sort(widths[widths * (1 - TIE) > epsilon])[::-1]
    needs, used, length = (widths[:1] / widths) ** 2 * (1 - TIE) ** 2, 0.0, 0
    while (index := np.searchsorted(needs, used, side="right")) < len(needs):
        used, length = used + needs[index] / (1 - TIE) ** 2, length + 1
    return length


def _segment_length(width: float, epsilon: float) -> int:
    """`collinear_bound` where every width up to `width` occurs: 1/c² doubles at each witness after the second."""
    ratio = width * (1 - TIE) / epsilon
    return math.ceil(2 * math.log2(ratio)) + 1 if ratio > 1 else 0


def _gaps(values: np.ndarray) -> np.ndarray:
    """[pairs of functions, inputs]."""
    first, second = np.triu_indices(len(values), 1)
    return np.abs(values[first] - values[second])


def greedy_length(gaps: np.ndarray, epsilon: float, upper: int) -> int:
    """The length of the longest of a few greedy sequences, at scales from ε to the largest gap."""
    scales, best = _scales(gaps, epsilon), 0
    if not len(scales):
        return 0
    spread = np.searchsorted(scales, np.geomspace(scales[0], scales[-1], _GREEDY_SCALES) * (1 - TIE))
    for scale in scales[np.unique(spread)]:
        if best < upper:
            best = max(best, _greedy(gaps, scale))
    return best


def _longest_sequence(gaps: np.ndarray, epsilon: float, upper: int, rank: int) -> Bounds:
    """Bounds on the longest sequence, which meet if the search ends within its budget.

    `upper` is a bound that is already known, and `rank` is at least that of the gaps with their signs.
    """
    best, work = greedy_length(gaps, epsilon, upper), _WORK
    least = gaps[gaps > 0].min(initial=np.inf)
    for scale in _scales(gaps, epsilon):
        wide = gaps >= scale
        upper = min(upper, int(wide.any(0).sum()), int(wide.any(1).sum()))  # This holds at larger scales too.
        if best >= upper:
            break
        work -= gaps.size + _WORK_OF_A_CALL
        # At the least scale the earlier gaps of a witness are 0, so the sequence's gaps form a triangular matrix.
        cap = min(upper, rank) if scale <= least else upper
        best, work = _search(gaps[wide.any(1)][:, wide.any(0)], scale, best, cap, work)
        if work < 0:
            return Bounds(best, upper)
    return Bounds(best, best)


def _scales(gaps: np.ndarray, epsilon: float) -> np.ndarray:
    return np.unique(gaps[gaps * (1 - TIE) > epsilon])


def _greedy(gaps: np.ndarray, scale: float) -> int:
    """Always take the independent input that uses up the least of the remaining witnesses' room."""
    gaps = gaps[(gaps >= scale).any(1)]
    wide, costs = gaps >= scale, np.minimum(gaps / scale, 1) ** 2
    witnesses, damage, used = wide.sum(0), costs.sum(0), np.zeros(len(gaps))
    length = 0
    while witnesses.any():
        added = costs[:, np.where(witnesses > 0, damage, np.inf).argmin()]
        spent = (used < _BELOW) & (used + added >= _BELOW)
        witnesses, damage, used = witnesses - wide[spent].sum(0), damage - costs[spent].sum(0), used + added
        length += 1
    return length


def _search(gaps: np.ndarray, scale: float, best: int, cap: int, work: float) -> tuple[int, float]:
    """Branch and bound over sets of inputs, since what may follow a sequence does not depend on its order."""
    wide, costs = gaps >= scale, np.minimum(gaps / scale, 1) ** 2
    waiting: list[tuple[int, int, np.ndarray, int | None]] = [(0, 0, np.zeros(len(gaps)), None)]
    seen: set[int] = set()
    while waiting and best < cap and work >= 0:
        chosen, length, used, last = waiting.pop()
        used = used if last is None else used + costs[:, last]
        left = wide[used < _BELOW]
        inputs, best = np.flatnonzero(left.any(0)).tolist(), max(best, length)
        work -= wide.size + _WORK_OF_A_CALL + 100 * len(inputs)
        if length + min(len(inputs), left.any(1).sum()) > best:
            for index in inputs:
                if (more := chosen | 1 << index) not in seen:
                    seen.add(more)
                    waiting.append((more, length + 1, used, index))
    return best, work


def scaled_length(gaps: np.ndarray, epsilon: float) -> int:
    """The length of a greedy sequence, where an input may be scaled by any factor up to 1.

    Each input is scaled until the widest gap of the remaining witnesses is just over ε.
    """
    gaps = gaps[(gaps * (1 - 4 * TIE) > epsilon).any(1)]
    used, length, work = np.zeros(len(gaps)), 0, _WORK
    while len(gaps) and work >= 0:
        widest = gaps.max(0)
        usable = widest * (1 - 4 * TIE) > epsilon
        index = np.where(usable, np.einsum("wi,wi->i", gaps, gaps) / np.where(usable, widest, 1) ** 2, np.inf).argmin()
        used = used + (gaps[:, index] / widest[index]) ** 2
        gaps, used, length = gaps[used < _BELOW], used[used < _BELOW], length + 1
        work -= gaps.size + _WORK_OF_A_CALL
    return length
