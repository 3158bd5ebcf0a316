"""The longest sequence of inputs, each independent of those before it: Definitions A.3, A.4 and G.1.

The search reads a matrix of gaps [witnesses, inputs]. A witness shows that an input is ε′-independent if its gap there
is over ε′, and the norm of its gaps at the earlier inputs is at most ε′. Raising ε′ up to the least gap that the
sequence uses does no harm, so it is enough to try an ε′ just below each gap. No input or witness can serve twice.
"""

import numpy as np

from rsjax.hypotheses.complexity.bounds import TIE, Bounds

MOST_GAPS = 4 * 10**6  # The entries of a matrix that is searched.
_GREEDY_SCALES = 12
# The exact search is limited by counted work and not by the clock, so that its answer is the same on every machine.
_WORK, _WORK_OF_A_CALL = 1e9, 5e3
_BELOW = (1 - TIE) ** 2


def greedy_length(gaps: np.ndarray, epsilon: float, upper: int) -> int:
    """The length of the longest of a few greedy sequences, at scales from ε to the largest gap."""
    scales, best = _scales(gaps, epsilon), 0
    if not len(scales):
        return 0
    places = np.searchsorted(scales, np.geomspace(scales[0], scales[-1], _GREEDY_SCALES) * (1 - TIE))
    for scale in scales[np.unique(places)]:
        if best < upper:
            best = max(best, _greedy(gaps, scale))
    return best


def longest_sequence(gaps: np.ndarray, epsilon: float, upper: int, rank: int) -> Bounds:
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
