"""Covers of a finite set of laws [members, cells, outcomes], in the largest ℓ₁ distance over the cells."""

from collections.abc import Callable

import numpy as np
import scipy.optimize

from rsjax.hypotheses.complexity.bounds import TIE, Bounds
from rsjax.hypotheses.complexity.tables import distances, varying

# A sweep is limited by counted work and not by the clock, so that its answer is the same on every machine.
_WORK, _WORK_OF_A_CALL = 4e8, 3e3
_MOST_EXACT, _MOST_BRACKETS, _MOST_NODES = 128, 4096, 100

Group = Callable[[np.ndarray, float], tuple[np.ndarray, float]]
"""From laws and ε to a mask of those that are covered together with the first one, and the work that it took."""


def packing(laws: np.ndarray, apart: float) -> int:
    """The size of a set of members that are all more than `apart` from each other."""
    return _sweep(varying(laws), apart * (1 + TIE), _around_first, 1)[0]


def balls(laws: np.ndarray, epsilon: float) -> Bounds:
    """The fewest members that have every member within ε of one of them."""
    laws, limit = varying(laws), epsilon * (1 + TIE)
    found = Bounds(packing(laws, 2 * epsilon), sum(_sweep(laws, limit, _ball, 2)))
    if found.exact or len(laws) > _MOST_EXACT or len(laws) * laws.size > _WORK:
        return found
    return _least_cover(np.stack([distances(laws, law) <= limit for law in laws]), found)


def brackets(laws: np.ndarray, epsilon: float) -> Bounds:
    """The fewest brackets of width ε that hold every member."""
    laws, limit = varying(laws), epsilon * (1 + TIE)
    found = Bounds(packing(laws, epsilon), sum(_sweep(laws, limit, _bracket, 1)))
    if found.exact or len(laws) > _MOST_EXACT or (groups := _every_bracket(laws, limit)) is None:
        return found
    return _least_cover(groups, found)


def _sweep(laws: np.ndarray, limit: float, group: Group, reach: int) -> tuple[int, int]:
    """Cover the members from one end of the class on. Gives the groups, and the members left when the work ran out."""
    keys = distances(laws, laws[distances(laws, laws[0]).argmax()])
    order = np.argsort(keys, kind="stable")
    laws, keys = laws[order], keys[order]
    ends = np.searchsorted(keys, keys + reach * limit * (1 + TIE), side="right")  # By the triangle inequality.
    left, count, work = np.ones(len(laws), bool), 0, _WORK
    for first in range(len(laws)):
        if left[first] and work >= 0:
            near = first + np.flatnonzero(left[first : ends[first]])
            covered, spent = group(laws[near], limit)
            left[near[covered]], count, work = False, count + 1, work - spent - _WORK_OF_A_CALL
    return count, int(left.sum())


def _around_first(laws: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
    return distances(laws, laws[0]) <= limit, laws.size


def _ball(laws: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
    """The ball around the last member that is near the first. On a line no choice is better."""
    centre = np.flatnonzero(_around_first(laws, limit)[0])[-1]
    return distances(laws, laws[centre]) <= limit, 2 * laws.size


def _bracket(laws: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
    """A bracket that grows from the first member, by each member in turn that keeps it narrow enough."""
    low, high, held = laws[0], laws[0], _around_first(laws, limit)[0]
    near = np.flatnonzero(held)[1:]
    for index in near:
        wider = np.minimum(low, laws[index]), np.maximum(high, laws[index])
        held[index] = distances(*wider) <= limit
        low, high = wider if held[index] else (low, high)
    return held, 2 * laws.size + _WORK_OF_A_CALL * len(near)


def _every_bracket(laws: np.ndarray, limit: float) -> np.ndarray | None:
    """[groups, members]: every group that fits one bracket and that no later member can join. None if too many."""
    waiting, groups = [[index] for index in range(len(laws))], []
    for _ in range(min(_MOST_BRACKETS, int(_WORK / laws.size))):
        group = waiting.pop()
        later = laws[group[-1] + 1 :]
        widths = distances(np.maximum(later, laws[group].max(0)), np.minimum(later, laws[group].min(0)))
        joining = group[-1] + 1 + np.flatnonzero(widths <= limit)
        waiting += [[*group, int(index)] for index in joining]
        if not len(joining):
            groups.append(np.isin(np.arange(len(laws)), group))
        if not waiting:
            return np.stack(groups)
    return None


def _least_cover(groups: np.ndarray, known: Bounds) -> Bounds:
    """`known`, narrowed by the integer program for the fewest rows of [groups, members] that hold every member."""
    ones, covered = np.ones(len(groups)), scipy.optimize.LinearConstraint(groups.T, lb=1)
    found = scipy.optimize.milp(ones, integrality=ones, constraints=covered, options={"node_limit": _MOST_NODES})
    if found.x is None:
        return known
    return Bounds(max(known.lower, int(np.ceil(found.mip_dual_bound - 1e-6))), min(known.upper, round(found.fun)))
