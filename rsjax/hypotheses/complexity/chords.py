"""Segments within the mixtures of some laws, which give lower bounds on their eluder dimension and on their covers."""

import numpy as np

from rsjax.hypotheses.complexity.bounds import TIE
from rsjax.hypotheses.complexity.tables import some

_WORK = 2e9


def chords(bases: np.ndarray) -> list[float]:
    """Widths w₁, w₂, … for the mixtures of laws [bases, cells, outcomes].

    There are inputs (cell, F) and segments of mixtures such that, along segment i, the prediction at input i changes by
    wᵢ and those at the earlier inputs do not change. Each segment is the longest of those that were tried.
    """
    count, widths = len(bases), []
    first, second = np.triu_indices(count, 1)
    pairs = some(len(first), _WORK / max(count * bases.size, 1))
    moves = np.eye(count)[first[pairs]] - np.eye(count)[second[pairs]]
    fixed = np.ones((1, count))  # The weights' sum, and then each chosen input's predictions.
    while bases.size and len(fixed) < count:
        basis = np.linalg.qr(fixed.T).Q
        moves = moves - moves @ basis @ basis.T
        moves = moves[np.abs(moves).sum(1) > 1e-6]
        moves *= 2 / np.abs(moves).sum(1, keepdims=True)  # The longest difference of two weights in that direction.
        distances = np.array([np.abs(np.tensordot(move, bases, 1)).sum(-1) / 2 for move in moves])
        if not distances.size or distances.max() <= TIE:
            break
        move, cell = np.unravel_index(distances.argmax(), distances.shape)
        widths.append(float(distances[move, cell]))
        fixed = np.vstack([fixed, bases[:, cell] @ (moves[move] @ bases[:, cell] > 0)])
    return widths
