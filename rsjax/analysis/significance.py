"""Which agents a paired test can tell apart, with a correction for the number of comparisons."""

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike

LEVEL = 0.05
TIE = 1e-12  # Relative to the values, a difference this small is rounding.


def against(losses: np.ndarray, leader: int) -> tuple[np.ndarray, np.ndarray]:
    """Each agent's corrected p-value against the leader, and whether it is significantly worse.

    `losses` is [agents, problems, seeds], with NaN for a missing run. The samples are the seeds of a lone problem, or
    with several problems, the means over the seeds that both agents have. The correction is for every pair of agents,
    and not only for those with the leader, since the data have picked the leader.
    """
    tests = [paired_test(_differences(row, losses)) for row in losses]
    p_values, pairs = np.ones((len(losses), len(losses))), np.triu_indices(len(losses), 1)
    p_values[pairs] = holm(np.array([p for p, _ in tests])[pairs])
    corrected = np.minimum(p_values[leader], p_values[:, leader])
    return corrected, (corrected < LEVEL) & (tests[leader][1] < 0)


def within_error(margin: ArrayLike, error: ArrayLike) -> np.ndarray:
    """Whether the error of a difference could account for it. An error of 0 or NaN accounts for nothing."""
    return np.greater(error, 0) & (np.abs(margin) <= np.multiply(error, 1 + TIE))


def paired_within_error(losses: np.ndarray, errors: np.ndarray, leader: int) -> np.ndarray:
    """`within_error` for each agent's mean paired difference from the leader. The arrays are as in `against`."""
    sums = np.where(np.isnan(losses[leader] + losses), np.nan, errors[leader] + errors)
    return within_error(_mean(_mean(losses[leader] - losses)), _mean(_mean(sums)))


def paired_test(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided p-value of the t-test on each row of differences, and its mean. NaN marks a missing pair.

    The p-value is 1 for fewer than two pairs or a mean of 0, and else 0 if the differences are all the same.
    """
    count, mean = (~np.isnan(differences)).sum(-1), _mean(differences)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = mean / np.sqrt(_mean((differences - mean[..., None]) ** 2) / (count - 1))
    return np.where((count < 2) | (mean == 0), 1, 2 * scipy.stats.t.sf(abs(t), count - 1)), mean


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's corrected p-values. Rejecting those below a level makes any error with at most that probability.

    >>> holm(np.array([0.01, 0.04, 0.03])).tolist()
    [0.03, 0.06, 0.06]
    """
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


def _differences(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    differences = ours - theirs
    differences[abs(differences) <= TIE * abs(ours)] = 0
    return _mean(differences) if len(ours) > 1 else differences[:, 0]


def _mean(values: np.ndarray) -> np.ndarray:
    """`np.nanmean` along the last axis, without its warning."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / (~np.isnan(values)).sum(-1)
