"""Penalties of the final position, and the positions that a recursion has to compute.

The position is the level less a threshold's level, so a step adds its shift to it. Where every return that can still
follow lies on one straight piece of the penalty, the value is straight too, and the action at the window's edge is
still the best. Nothing outside the window is computed or stored.
"""

import dataclasses
from itertools import pairwise
from typing import Self

import numpy as np

from rsjax.core import Array, Node, Scalar, static
from rsjax.core.numerics import at_step_on_host
from rsjax.mdp import MDP, Lattice
from rsjax.mdp.reach import so_far_bounds
from rsjax.operators.backward.induction import StageWindows

_MOST_STAGES = 12
_STAGE_COST = 1e8  # Compiling one more stage takes about as long as this many multiply-adds.
_NOISE = 1e-13


class Penalty(Node):
    """A function of the final position whose expectation is to be minimised."""

    values: Array  # Its values at the positions from `origin` on.
    left: Scalar = 0.0  # Its slope before them.
    right: Scalar = 0.0  # Its slope after them.
    scale: Scalar = 0.0  # The size of the values that cancel in an expectation, for ties. 0 if none is negative.
    origin: int = static(default=0)  # The position of the first value.
    # Whether the threshold is 0, so that positions are levels. Otherwise every threshold is solved.
    anchored: bool = static(default=True)

    def trimmed(self) -> Self:
        """The same anchored penalty, with its straight ends given by slopes. It needs concrete values."""
        values = np.asarray(self.values)
        bends = np.flatnonzero(np.abs(np.diff(values, 2)) > _NOISE * np.abs(values[1:-1])) + 1
        first, last = (int(bends[0]), int(bends[-1])) if len(bends) else (0, 0)
        left, right = _slope(values[: first + 1]), _slope(values[last:])
        if left is None or right is None:
            return self
        left = left if len(bends) else right
        return self.replace(values=values[first : last + 1], left=left, right=right, origin=self.origin + first)


def _slope(values: np.ndarray) -> float | None:
    """The slope of values that lie on a line, else None."""
    line, slope = np.linspace(values[0], values[-1], max(len(values), 2), retstep=True)
    return float(slope) if np.abs(values - line).max() <= _NOISE * np.abs(values).max() else None


@dataclasses.dataclass(frozen=True, eq=False)
class StateWindows:
    """The positions from `first` to `last` are computed. Both are [H + 1, S], or [H + 1, 1] for every state."""

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of_lattice(cls, lattice: Lattice, penalty: Penalty) -> Self:
        """Windows that serve every MDP on `lattice`, and depend only on the penalty's shape."""
        remaining = lattice.size - np.array(lattice.levels)[:, None]
        return cls._around(lattice, penalty, 0 * remaining, remaining)

    @classmethod
    def of_model(cls, mdp: MDP, penalty: Penalty) -> Self:
        """The narrower windows that the outcomes of a concrete MDP allow.

        By Jensen's inequality, a falling convex penalty is least under the policy with the best mean wherever that
        policy stays on one straight piece. A penalty whose least value is its flat right end is least wherever some
        policy is sure to get there. Deterministic problems are left with windows of one position.
        """
        slopes = np.concatenate([[penalty.left], np.diff(penalty.values), [penalty.right]])
        convex = penalty.right <= 0 and (np.diff(slopes) >= -_NOISE * np.abs(slopes[1:])).all()
        flat = penalty.right == 0 and (slopes <= 0).all()
        windows = cls._around(mdp.lattice, penalty, *_extremes(mdp, for_mean=bool(convex), guaranteed=bool(flat)))
        return windows.within_reach(mdp) if penalty.anchored else windows

    def within_reach(self, mdp: MDP) -> Self:
        """Windows of levels, without those at which no episode can be before the horizon."""
        least, most = (bound.copy() for bound in so_far_bounds(mdp))
        least[-1], most[-1] = 0, mdp.lattice.size
        return type(self)(np.clip(self.first, least, most), np.clip(self.last, least, most))

    @classmethod
    def _around(cls, lattice: Lattice, penalty: Penalty, least: np.ndarray, most: np.ndarray) -> Self:
        first, last = penalty.origin - most, penalty.origin + len(penalty.values) - 1 - least
        first, last = np.minimum(first, last), np.maximum(first, last)
        if not penalty.anchored:
            return cls(first, last)
        top = np.array(lattice.levels)[:, None] - 1
        return cls(np.clip(first, 0, top), np.clip(last, 0, top))

    def cover(self, steps: range) -> tuple[int, int]:
        """The first position and the width of one window that serves every state at these steps."""
        first = int(self.first[steps.start : steps.stop].min())
        return first, int(self.last[steps.start : steps.stop].max()) - first + 1

    def stages(self, work: float) -> list[range]:
        """Stages of the horizon, cut where that saves most, if one position of one step costs `work`."""
        first, last = self.first[:-1].min(1), self.last[:-1].max(1)

        def best_cut(start: int, stop: int) -> tuple[float, int]:
            low, high = first[start:stop], last[start:stop]
            before, after = _areas(low, high), _areas(low[::-1], high[::-1])[::-1]
            saved = np.append(before[-1] - before[:-1] - after[1:], 0)
            return float(saved.max()), start + 1 + int(saved.argmax())

        bounds = [0, len(first)]
        while len(bounds) <= _MOST_STAGES:
            saved, cut = max(best_cut(*ends) for ends in pairwise(bounds))
            if saved * work < _STAGE_COST:
                break
            bounds = sorted([*bounds, cut])
        return [range(*ends) for ends in pairwise(bounds)]

    def by_stage(self, work: float, origin: int) -> StageWindows:
        """One window for all the states and steps of each of the `stages`. The penalty's values begin at `origin`."""
        covers = {stage: self.cover(stage) for stage in self.stages(work)}
        first = [first for stage, (first, _) in covers.items() for _ in stage]
        widths = {stage: width for stage, (_, width) in covers.items()}
        return StageWindows((*first, origin), widths, *self.cover(range(1)))


def _areas(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The size of the table that serves the first 1, 2, ... steps."""
    return (np.maximum.accumulate(last) - np.minimum.accumulate(first) + 1.0) * np.arange(1, len(first) + 1)


def _extremes(mdp: MDP, *, for_mean: bool, guaranteed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that the shifts from each (step, state) on can sum to.

    They are over all policies, or with `for_mean` under one with the best mean. With `guaranteed`, the least is under
    the policy that makes it largest.
    """
    least, most = np.zeros((2, mdp.horizon + 1, mdp.num_states), np.int64)
    mean, states, far = np.zeros(mdp.num_states), np.arange(mdp.num_states), mdp.lattice.size
    for step in reversed(range(mdp.horizon)):
        tables = mdp.next_state, mdp.shift, mdp.probability, mdp.allowed
        to, shift, probs, allowed = (at_step_on_host(table, step) for table in tables)
        low = np.where(probs > 0, shift + least[step + 1, to], far).min(-1)
        high = np.where(probs > 0, shift + most[step + 1, to], 0).max(-1)
        if for_mean:
            means = np.where(allowed, (probs * (shift + mean[to])).sum(-1), -np.inf)
            mean, chosen = means.max(-1), (states, means.argmax(-1))
        least[step] = np.where(allowed, low, 0).max(-1) if guaranteed else low[chosen] if for_mean else low.min(-1)
        most[step] = high[chosen] if for_mean else high.max(-1)
    return least, most
