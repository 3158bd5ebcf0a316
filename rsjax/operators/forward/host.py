"""The forward push for one MDP that is not traced, in NumPy. It compiles nothing, and visits only the levels in use."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rsjax.core.numerics import at_step_on_host
from rsjax.mdp import MDP, TablePolicy, column_of, step_tables

SLICE_COST = 200  # Adding one slice costs about as much as scattering this many entries.


class Evaluation(NamedTuple):
    """What a policy gets, in reward units."""

    # [N], the law of the return on the lattice. It sums to less than 1 if the policy takes a missing action.
    probs: np.ndarray
    mean: float  # The mean of the unrounded return.
    unfinished: float  # The probability of not being in a terminal state at the horizon.


class _Step(NamedTuple):
    """One step's [S, A, O] outcomes, and its decision rule, whose column is the occupancy's plus `offset`."""

    next_state: np.ndarray
    shift: np.ndarray
    probability: np.ndarray
    table: np.ndarray
    offset: int


def push_on_host(mdp: MDP, policy: TablePolicy) -> Evaluation:
    """Push the occupancy over (state, level) through the horizon, under a table on the lattice of `mdp`."""
    lattice, probs, mean = mdp.lattice, np.zeros(mdp.lattice.size), 0.0
    tables = step_tables(policy)
    # After the last step at which the level can move, only the unrounded rewards are left to count. Levels beyond an
    # edge of the table act alike from then on, so they are merged.
    settled = lattice.levels.index(lattice.size)
    offsets = np.asarray(policy.offset).tolist()
    occupancy, bottom = np.asarray(mdp.start, np.float64)[:, None], 0
    for step, table in enumerate(tables):
        if step == settled:
            probs[bottom : bottom + occupancy.shape[1]] = occupancy.sum(0)
            occupancy, bottom = _merge_edges(occupancy, bottom, tables[step:], offsets[step:])
        occupancy, moved, visits = push_one_step(mdp, step, table, bottom + offsets[step], occupancy)
        means = (at_step_on_host(mdp.probability, step) * mdp._rewards_at(step)).sum(-1)
        bottom, mean = bottom + moved, mean + mdp.discount**step * float((visits * means).sum())
    if settled == mdp.horizon:
        probs[bottom : bottom + occupancy.shape[1]] = occupancy.sum(0)
    elif probs.any():
        probs *= occupancy.sum() / probs.sum()
    return Evaluation(probs, mean, float(occupancy[~np.asarray(mdp.terminal)].sum()))


def push_one_step(
    mdp: MDP, step: int, table: np.ndarray, offset: int, occupancy: np.ndarray
) -> tuple[np.ndarray, int, np.ndarray]:
    """The next occupancy [S, levels], how far its first level has moved, and the probability of each (state, action).

    Column c of the occupancy acts by column ``c + offset`` of the step's `table`.
    """
    outcomes = (at_step_on_host(array, step) for array in (mdp.next_state, mdp.shift, mdp.probability))
    occupied = occupancy != 0
    dense = np.count_nonzero(occupied) > SLICE_COST * np.count_nonzero(occupied.any(1))
    return (_add_slices if dense else _scatter)(_Step._make([*outcomes, table, offset]), occupancy, occupied)


def _merge_edges(
    occupancy: np.ndarray, bottom: int, tables: list[np.ndarray], offsets: list[int]
) -> tuple[np.ndarray, int]:
    """The occupancy over only those levels that the tables tell apart, and the first of them."""
    firsts = [-offset - bottom for offset in offsets]
    edges = [(first, first + table.shape[1] - 1) for table, first in zip(tables, firsts, strict=True)]
    edges = [(low, high) for low, high in edges if high > low] or [(0, 0)]
    low, high = np.clip([np.min(edges), np.max(edges)], 0, occupancy.shape[1] - 1).tolist()
    merged = occupancy[:, low : high + 1].copy()
    merged[:, 0] += occupancy[:, :low].sum(1)
    merged[:, -1] += occupancy[:, high + 1 :].sum(1)
    return merged, bottom + low


def _scatter(now: _Step, occupancy: np.ndarray, occupied: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
    """`push_one_step` by one addition for each outcome of each entry that holds mass."""
    state, level = np.nonzero(occupied)
    mass, rule = occupancy[state, level], now.table[state, column_of(level, now.offset, now.table.shape[1])]
    action = rule
    if rule.ndim == 2:
        entry, action = np.nonzero(rule)
        state, level, mass = state[entry], level[entry], mass[entry] * rule[entry, action]
    states, actions, _ = now.probability.shape
    visits = np.bincount(state * actions + action, mass, states * actions).reshape(states, actions)
    masses = mass[:, None] * now.probability[state, action]
    used = masses > 0
    levels = (level[:, None] + now.shift[state, action])[used]
    low, width = (int(levels.min()), int(np.ptp(levels)) + 1) if len(levels) else (0, 1)
    places = now.next_state[state, action][used] * np.int64(width) + (levels - low)
    return np.bincount(places, masses[used], states * width).reshape(states, width), low, visits


def _add_slices(now: _Step, occupancy: np.ndarray, occupied: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
    """`push_one_step` by one shifted slice for each outcome of each action in use."""
    possible = now.shift[(now.probability > 0) & np.any(occupied[:, :, None], 1, keepdims=True)]
    least, width = int(possible.min()), occupancy.shape[1] + int(np.ptp(possible))
    following, scratch = np.zeros((len(occupancy), width)), np.empty(occupancy.shape[1])
    visits, low, end = np.zeros(now.probability.shape[:2]), width - 1, 0
    for pair, level, mass in _split(now, occupancy, occupied):
        visits[pair] = mass.sum()
        for to, shift, probability in zip(*(array[pair].tolist() for array in now[:3]), strict=True):
            if probability:
                first = level + shift - least
                following[to, first : first + len(mass)] += np.multiply(mass, probability, out=scratch[: len(mass)])
                low, end = min(low, first), max(end, first + len(mass))
    return following[:, low : max(end, low + 1)], least + low, visits


def _split(
    now: _Step, occupancy: np.ndarray, occupied: np.ndarray
) -> Iterator[tuple[tuple[int, int], int, np.ndarray]]:
    """Each (state, action) in use, with its first level and its mass from there on."""
    for state in np.flatnonzero(occupied.any(1)).tolist():
        first, end = _extent(occupied[state])
        mass, table = occupancy[state, first:end], now.table[state]
        if len(table) == 1:
            weights = table[0] if table.ndim == 2 else np.arange(table[0] + 1) == table[0]
            for action in np.flatnonzero(weights).tolist():
                yield (state, action), first, mass if weights[action] == 1 else mass * weights[action]
            continue
        rule = table[column_of(np.arange(first, end), now.offset, len(table))]
        changes = rule[np.append(True, rule[1:] != rule[:-1])] if rule.ndim == 1 else np.flatnonzero(rule.any(0))
        for action in np.unique(changes).tolist():
            weights = rule == action if rule.ndim == 1 else rule[:, action]
            low, high = _extent(weights.astype(bool, copy=False))
            yield (state, action), first + low, mass[low:high] * weights[low:high]


def _extent(mask: np.ndarray) -> tuple[int, int]:
    """The first true index, and one past the last."""
    return int(mask.argmax()), len(mask) - int(mask[::-1].argmax())
