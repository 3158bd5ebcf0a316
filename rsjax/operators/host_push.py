"""The forward pushes in NumPy, for one MDP that is not traced. They compile nothing.

`push_on_host` is exact on the lattice, and visits only the levels in use. `push_points` needs no lattice. Its occupancy
of (state, reward so far) is a list of weighted points, which is exact while it is short. Beyond that, the points of a
state that lie close together are replaced by two with the same mass, mean and variance. So rounding never moves the
mean or the spread, whatever the horizon, and a rare outcome keeps its own point however far out it is. A large MDP with
a horizon has no lattice to fall back on, so its list may grow for as long as the states share few rewards so far.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import scipy

from rsjax.core import InputError, memory_budget
from rsjax.core.numerics import at_step_on_host
from rsjax.mdp import MDP, TablePolicy, column_of
from rsjax.mdp.policies.base import Policy, refuse_flaws
from rsjax.mdp.reach import exact_step

SLICE_COST = 200  # Adding one slice costs about as much as scattering this many entries.
_WORK = 2e7  # The outcomes of points that a whole push aims at.
_MOST_POINTS, _MOST_ENDED = 50_000, 20_000
_FEW_LEVELS, _MOST_ENTRIES = 128, 4e7  # The distinct rewards so far, or those times the states, that are kept apart.
_WIDEST_BIN = 0.4  # In asinh of the distance from a state's mean, in mean absolute deviations.
_MOST_STEPS, _STEP_WORK = 30_000, 4000
_NEGLIGIBLE, _NO_MASS, _NO_ROUGH_MASS = 1e-20, 1e-13, 1e-5
_FADED = 0.01  # Where a reward counts less than this, a large push adds only the mean of what is left.


class Evaluation(NamedTuple):
    """What a policy gets, in reward units."""

    # [N], the return's distribution on the lattice. It sums to less than 1 if the policy takes a missing action.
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
    tables = policy._tables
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
    indices = now.next_state[state, action][used] * np.int64(width) + (levels - low)
    return np.bincount(indices, masses[used], states * width).reshape(states, width), low, visits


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


class TrueDistribution(NamedTuple):
    """What a policy gets on the true rewards, in reward units."""

    atoms: np.ndarray
    probs: np.ndarray
    exact: bool  # Whether no distinct returns were merged or dropped.
    unfinished: float  # The probability of not being in a terminal state at the horizon.
    on_lattice: bool = False  # Whether it is only that of the rewards as a lattice has them.
    guessed: float = 0.0  # The probability of the episodes that were cut short, and whose rest is an estimate.
    merged: bool = False  # Whether returns that lie close together were replaced by fewer.


class Points(NamedTuple):
    """Weighted points of (state, reward so far)."""

    state: np.ndarray
    so_far: np.ndarray
    mass: np.ndarray
    excess: np.ndarray | None = None  # For a policy on a lattice: the reward so far that it sees, less the true one.

    @property
    def seen(self) -> np.ndarray:
        """The reward so far that the policy sees."""
        return self.so_far if self.excess is None else self.so_far + self.excess

    def take(self, index: np.ndarray) -> "Points":
        """Some of the points."""
        return Points(*(None if array is None else array[index] for array in self))  # type: ignore[arg-type]


class ToGo(Protocol):
    """Estimates [1, S] of the mean and the variance of the return from each state."""

    @property
    def value(self) -> np.ndarray: ...
    @property
    def variance(self) -> np.ndarray: ...


def push_points(
    mdp: MDP, policy: Policy, effort: float = 1.0, to_go: ToGo | None = None, deadline: float = math.inf
) -> TrueDistribution:
    """The distribution of a policy's true return.

    With less `effort` it is found sooner, on fewer points. With an infinite horizon, `to_go` serves the
    episodes that outlast the push. Without that, it raises `TimeoutError` at the `deadline`.
    """
    push = Push(mdp, policy, effort)
    for step in push:
        worth, weary, late = mdp.discount**step, push.work > effort * _WORK, time.monotonic() > deadline
        if worth < (_FADED if weary else _NO_MASS * mdp.infinite_horizon) and policy._is_settled(step):
            return push.distribution(worth * _mean_to_go(mdp, push, step), False)._replace(merged=True)
        rest = push.at_horizon if to_go is None else worth * to_go.value[0]
        last = _NO_MASS if effort == 1 or to_go is None or not weary else _NO_ROUGH_MASS
        if (left := push.points.mass.sum()) <= last and mdp.infinite_horizon and (weary or step > mdp.num_states):
            return push.distribution(rest, False)
        if late and to_go is None:
            raise TimeoutError
        if late or (mdp.infinite_horizon and step == _MOST_STEPS):
            if to_go is None and left * worth > 1e-9:
                raise InputError(
                    f"after {step:,} steps the episode goes on with probability {left:.3g}; give a horizon or a "
                    "stronger discount."
                )
            if mdp.discount < 1:
                return push.distribution(rest, False)._replace(guessed=left * worth)
            _, atoms, probs, _ = push._thinned(_joined(push.ended), 2e5)
            return with_the_rest(TrueDistribution(atoms, probs, False, 0.0, merged=push.merged), push.points, to_go)
    return push.distribution(push.at_horizon, True)


def push_exactly(mdp: MDP, policy: Policy, effort: float, deadline: float) -> TrueDistribution | None:
    """`push_points` with a horizon. It gives None as soon as the answer cannot be exact, or at the `deadline`."""
    push = Push(mdp, policy, effort)
    if any(not push.exact or time.monotonic() > deadline for _ in push):
        return None
    return returns if (returns := push.distribution(push.at_horizon, True)).exact else None


def with_the_rest(ended: TrueDistribution, going: Points, to_go: ToGo | None) -> TrueDistribution:
    """The episodes that have `ended`, with those that are `going` on, in an MDP with no discount.

    What is still to come gets the gamma distribution with its mean and variance. That is the limit both for a wait
    for a rare event and for a sum of many small steps.
    """
    (atoms, probs), (state, so_far, mass, _), left = ended[:2], going, float(going.mass.sum())
    if left:
        rest, cells, sizes = 0 * so_far if to_go is None else to_go.value[0, state], np.ones(1), np.ones(1)
        past, mean = mass @ so_far / left, mass @ rest / left
        if to_go is not None and left > 1e-9 and mean:
            variance = mass @ ((so_far + rest - past - mean) ** 2 + to_go.variance[0, state]) / left
            shape = np.fmax(mean**2 / max(variance, 1e-12 * mean**2), 1e-6)
            shares = np.concatenate([[0], scipy.special.expit(np.linspace(-14, 14, 2000)), [1]])
            cells = np.diff(shares)
            sizes = np.diff(scipy.special.gammainc(shape + 1, scipy.special.gammaincinv(shape, shares))) / cells
        atoms, probs = np.append(atoms, past + mean * sizes), np.append(probs, left * cells)
    order = np.argsort(atoms, kind="stable")
    return ended._replace(atoms=atoms[order] + 0.0, probs=probs[order] / probs.sum(), guessed=left)


class Push:
    """Iterating over it gives each step in turn, with `points` at the start of that step."""

    def __init__(self, mdp: MDP, policy: Policy, effort: float = 1.0) -> None:
        self.mdp, self.policy, self.exact, self.work = mdp, policy, True, 0
        self.lattice, self.rows = policy._lattice, mdp._rows
        self.outcomes = min(self.rows.widest, 4 * len(self.rows.to) / len(self.rows.state))  # Of a typical row.
        steps = min(mdp.horizon, np.log(_FADED) / np.log(mdp.discount) + 1 if mdp.discount < 1 else np.inf)
        self.capacity = min(effort * _WORK / (self.outcomes * (steps if steps < np.inf else 500)), _MOST_POINTS)
        self.widest, state = _WIDEST_BIN / max(effort, 0.1) ** 0.5, np.flatnonzero(start := np.asarray(mdp.start))
        self.points = Points(state, 0.0 * state, start[state], None if self.lattice is None else 0.0 * state)
        self.ended, self.ended_count = [Points(state[:0], np.zeros(0), np.zeros(0))], 0
        self.at_horizon, self.merged, self.level_work = mdp.discount**mdp.horizon * mdp._at_horizon, False, 0
        self.by_levels = effort == 1 and self.lattice is None and not mdp.infinite_horizon and mdp._is_large

    def __iter__(self) -> Iterator[int]:
        for step in itertools.count() if self.mdp.infinite_horizon else range(self.mdp.horizon):
            self._set_aside_ended()
            if not len(self.points.mass):
                return
            yield step
            points, row = self._taken(step)
            moved = self._moved_by_levels(step, points, row) if self.by_levels else None
            if moved is None and self.by_levels:  # From here on, near points are merged.
                self.by_levels = False
                self.points = self._thinned(self.points, self.capacity)
                points, row = self._taken(step)
            self.points = moved or self._moved(step, points, row)

    def distribution(self, rest: np.ndarray, complete: bool) -> TrueDistribution:
        """The answer if each state still gets its entry of `rest`. `complete` says whether nothing else is left."""
        state, so_far, mass, _ = self.points
        unfinished = float(mass[~self.mdp.terminal[state]].sum())
        _, atoms, probs, _ = self._thinned(_joined([*self.ended, Points(0 * state, so_far + rest[state], mass)]), 2e5)
        order = np.argsort(atoms)
        exact = self.exact and complete
        return TrueDistribution(atoms[order], probs[order] / probs.sum(), exact, unfinished, merged=self.merged)

    def _set_aside_ended(self) -> None:
        if (ends := np.asarray(self.mdp.terminal)[self.points.state]).any():
            state, so_far, mass, _ = self.points.take(ends)
            self.ended.append(Points(0 * state, so_far + self.at_horizon[state], mass))
            self.points = self.points.take(~ends)
            if (count := self.ended_count + len(mass)) > 8 * _MOST_ENDED:
                self.ended, count = [self._thinned(_joined(self.ended), _MOST_ENDED)], _MOST_ENDED
            self.ended_count = count

    def _taken(self, step: int) -> tuple[Points, np.ndarray]:
        """The points, once for each action that they take, and the row of that action."""
        mdp, points, rows = self.mdp, self.points, self.rows
        action = self.policy._choose(step, points.state, points.seen)
        refuse_flaws(mdp, step, points.state, action)
        if action.ndim == 2:
            entry, taken = np.nonzero(action > 0)
            points, action = points.take(entry)._replace(mass=points.mass[entry] * action[entry, taken]), taken
        row = rows.find(points.state + min(step, rows.steps - 1) * mdp.num_states, action)
        # Rounding may have given a missing action a tiny chance.
        return (points, row) if row.min() >= 0 else (points.take(row >= 0), row[row >= 0])

    @functools.cached_property
    def _arrivals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, "scipy.sparse.csr_array", float | None]:
        """The distinct rewards; each distinct pair of one and a next state; the rows' chances of those; the unit."""
        rows, (rewards, kind) = self.rows, np.unique(self.rows.reward, return_inverse=True)
        pairs, pair = np.unique(kind * rows.num_states + rows.to, return_inverse=True)
        chances = scipy.sparse.csr_array((rows.probability, pair, rows.first), (len(rows.state), len(pairs)))
        return rewards, *np.divmod(pairs, rows.num_states), chances, exact_step(self.mdp)

    def _moved_by_levels(self, step: int, points: Points, row: np.ndarray) -> Points | None:
        """`_moved` with nothing merged, for points in the order of their rewards so far. None if those are too many."""
        (rewards, kind, to, chances, unit), states = self._arrivals, self.mdp.num_states
        first = np.flatnonzero(np.append(True, np.diff(points.so_far) != 0))
        size = min(int(self.rows.widths[row].sum()), len(first) * len(to))
        self.level_work += size
        # Once the work is noticeable, the levels must be few even if they go on growing at this rate.
        levels = (len(first) - 1) * (self.mdp.horizon / max(step, 1) if self.level_work > _WORK else 1)
        too_many = levels > max(_FEW_LEVELS, _MOST_ENTRIES / states) or len(first) * len(rewards) > _MOST_ENTRIES
        if too_many or 64 * size > memory_budget():
            return None
        held = scipy.sparse.csr_array((points.mass, row, np.append(first, len(row))), (len(first), chances.shape[0]))
        arrived = (held @ chances).tocoo()
        paid = arrived.row * np.int64(len(rewards)) + kind[arrived.col]
        used = np.flatnonzero(number := np.bincount(paid))
        sums = points.so_far[first[used // len(rewards)]] + self.mdp.discount**step * rewards[used % len(rewards)]
        sums, index = np.unique(unit * np.round(sums / unit) if unit else sums, return_inverse=True)
        new = np.append(True, np.diff(sums) > 1e-14 * np.abs(sums[1:]))
        number[used] = (np.cumsum(new) - 1)[index]
        table = scipy.sparse.csr_array((arrived.data, (number[paid], to[arrived.col])), (new.sum(), states))
        self.exact = self.exact and bool(points.mass.min() * chances.data.min() > 0)
        return Points(table.indices.astype(np.intp), np.repeat(sums[new], np.diff(table.indptr)), table.data)

    def _moved(self, step: int, points: Points, row: np.ndarray) -> Points:
        """The points after the outcomes of their rows, thinned."""
        mdp, rows = self.mdp, self.rows
        widths, index = rows.outcomes(row)
        paid, (so_far, mass) = mdp.discount**step * rows.reward[index], (np.repeat(x, widths) for x in points[1:3])
        excess = None
        if self.lattice is not None and points.excess is not None:
            excess = np.repeat(points.excess, widths) + self.lattice.step * np.round(paid / self.lattice.step) - paid
        moved = Points(rows.to[index].astype(np.intp), so_far + paid, mass := mass * rows.probability[index], excess)
        self.work += len(mass) + _STEP_WORK
        self.exact = self.exact and bool(mass.all())
        return self._thinned(moved if mass.all() else moved.take(mass > 0), self.capacity)

    def _thinned(self, points: Points, capacity: float) -> Points:
        """The points with equal ones joined and, if more than `capacity` are left, near ones merged."""
        if self.by_levels:
            return _without_repeats(points)
        if self.exact and len(points.mass) <= capacity * self.outcomes:
            points = _without_repeats(points)
        if len(points.mass) <= capacity:
            return points
        points, exact = _merged(points, capacity, self.widest)
        self.exact, self.merged = self.exact and exact, self.merged or not exact
        return points


def _joined(parts: list[Points]) -> Points:
    return Points(*(np.concatenate([part[field] for part in parts]) for field in range(3)))


def _without_repeats(points: Points) -> Points:
    points = points.take(np.lexsort((points.so_far, points.state)))
    new = (np.diff(points.state) != 0) | (np.diff(points.so_far) > 1e-14 * np.abs(points.so_far[1:]))
    if points.excess is not None:
        new |= np.abs(np.diff(points.excess)) > 1e-12 * np.abs(points.so_far[1:])
    firsts = np.flatnonzero(np.append(True, new))
    return points.take(firsts)._replace(mass=np.add.reduceat(points.mass, firsts))


def _merged(points: Points, capacity: float, widest: float) -> tuple[Points, bool]:
    """About `capacity` points with the same first two moments in every bin, and whether nothing was changed."""
    state, so_far, mass, excess = points
    totals = np.bincount(state, mass)
    held, totals = np.count_nonzero(totals), np.maximum(totals, 1e-300)
    means = np.bincount(state, mass * so_far) / totals
    distance = so_far - means[state]
    scales = np.maximum(np.bincount(state, mass * np.abs(distance)) / totals, 1e-13 * np.abs(means) + 1e-300)
    with np.errstate(over="ignore"):
        distance = np.clip(distance / scales[state], -1e100, 1e100)
    # A bin is narrow near the mean and widens geometrically. Six units of asinh hold a Gaussian.
    bins = np.arcsinh(distance) / min(widest, 12 * held / capacity)
    bins = (bins - np.floor(bins.min())).astype(np.intp)
    bins += state * (count := int(bins.max()) + 1)
    indices = None
    if count * len(totals) > 16 * len(bins):
        indices, bins = np.unique(bins, return_inverse=True)
    weight = np.bincount(bins, mass)
    used = np.flatnonzero(weight)
    weight, owner = weight[used], (used if indices is None else indices) // count
    middle, square = (np.bincount(bins, mass * power)[used] / weight for power in (distance, distance**2))
    spread = np.sqrt(np.maximum(square - middle**2 * (1 + 1e-14), 0))
    kept = weight * (1 + np.abs(middle)) > _NEGLIGIBLE
    split = np.flatnonzero(kept & (spread > 0))
    order = np.append(np.flatnonzero(kept), split)
    offsets = np.append(-spread[kept], spread[split])
    weight = np.where(spread > 0, weight / 2, weight)
    if excess is not None:
        excess = (np.bincount(bins, mass * excess) / np.maximum(np.bincount(bins, mass), 1e-300))[used][order]
    owner = owner[order]
    merged = Points(owner, means[owner] + scales[owner] * (middle[order] + offsets), weight[order], excess)
    return merged, not len(split) and bool(kept.all()) and excess is None


def _mean_to_go(mdp: MDP, push: Push, first: int) -> np.ndarray:
    """The mean reward from step `first` on, in its money, if each state acts as it does at its mean reward so far."""
    (state, _, mass, _), policy, states = push.points, push.policy, np.arange(mdp.num_states)
    totals = np.maximum(np.bincount(state, mass, mdp.num_states), 1e-300)
    seen = np.bincount(state, mass * push.points.seen, mdp.num_states) / totals
    # A budget grows with the step unless the rewards keep coming, so an infinite-horizon policy keeps its present one.
    frozen = mdp.infinite_horizon and policy._markov_rules() is None
    end = min(mdp.horizon, first + int(np.log(1e-13) / np.log(mdp.discount)) + 1)
    values = push.at_horizon / max(mdp.discount**end, 1e-300) * (end == mdp.horizon)
    for step in reversed(range(first, end)):
        table, rule = push.rows.at(step), policy._choose(first if frozen else step, states, seen)
        means = table.mean_reward + mdp.discount * (table.matrix @ values)
        values = np.bincount(table.state, table.chances(rule) * means)
    return values
