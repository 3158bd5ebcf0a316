"""Upper bounds on an eluder dimension, where each gap is an inner product ⟨w, φ(input)⟩."""

import math

import numpy as np

from rsjax.hypotheses.complexity.bounds import TIE

MOST_FACTORED = 2e10  # The work of a singular value decomposition: rows × columns × the lesser of the two.
_RIDGES = np.geomspace(1e-3, 10, 25)


def factored(matrix: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Weights [rows, r] and features [r, columns] whose product is `matrix`, less its singular values below `noise`."""
    left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
    rank = int((sizes > noise).sum())
    return left[:, :rank], sizes[:rank, None] * right[:rank]


def affordable(matrix: np.ndarray) -> bool:
    """Whether `factored` takes no more than seconds."""
    return matrix.size * min(matrix.shape) <= MOST_FACTORED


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
        lengths = np.logaddexp(0, np.log(lengths)[:, None] + ratios) @ counts / np.log1p(1 / (1 + _RIDGES))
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


def segment_length(width: float, epsilon: float) -> int:
    """`collinear_bound` where every width up to `width` occurs: 1/c² doubles at each witness after the second."""
    ratio = width * (1 - TIE) / epsilon
    return math.ceil(2 * math.log2(ratio)) + 1 if ratio > 1 else 0


def weight_diameter(weights: np.ndarray) -> float:
    """An upper bound on the distance between two rows of weights [rows, r] with orthonormal columns."""
    return min(2**0.5, float(np.sort(np.linalg.norm(weights, axis=1))[-2:].sum()))
