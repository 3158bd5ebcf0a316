"""The lattice on which returns lie."""

import dataclasses
import functools
import itertools

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Lattice:
    """The evenly spaced points on which every reward, and so every reward so far and every return, lies.

    The discounted reward of step h is ``step * (low[h] + shift)``, for a whole *shift* from 0 to ``high[h] - low[h]``.
    The sum of the shifts before step h is the *level*. It is the index of the reward so far, which the paper calls y_h
    (Section 5). The glossary of docs/architecture.md works through an example.

    Attributes:
        step: The distance between neighbouring points.
        low: The least reward of each step, in units of `step`.
        high: The greatest reward of each step, in units of `step`.
        error: The true return less the lattice's lies between these two. Both are 0 if nothing was rounded.
        resolution: What the user asked to round to, of which `step` is a multiple. None if the library chose.

    >>> lattice = Lattice(0.5, low=(-1, 0), high=(1, 2))
    >>> lattice.so_far(1), lattice.atoms
    (array([-0.5,  0. ,  0.5]), array([-0.5,  0. ,  0.5,  1. ,  1.5]))
    """

    step: float
    low: tuple[int, ...]
    high: tuple[int, ...]
    error: tuple[float, float] = (0.0, 0.0)
    resolution: float | None = dataclasses.field(default=None, compare=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lattice) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[object, ...]:
        """Who chose the step matters only if it rounds: a user's choice changes what an episode pays."""
        return self.step, self.low, self.high, self.error, self.automatic or self.exact

    def __repr__(self) -> str:
        rounding = "exact" if self.exact else f"rounding error in [{self.error[0]:.3g}, {self.error[1]:.3g}]"
        return f"Lattice({self.size:,} returns from {self.lowest:g} to {self.highest:g} by {self.step:g}, {rounding})"

    @property
    def automatic(self) -> bool:
        """Whether the library chose the step."""
        return self.resolution is None

    @property
    def exact(self) -> bool:
        """Whether every reward is on the lattice."""
        return self.error == (0.0, 0.0)

    @property
    def largest_error(self) -> float:
        """The most by which rounding moves a return."""
        return max(map(abs, self.error))

    @property
    def span(self) -> int:
        """M: the most lattice points that one step's reward spans."""
        return max(high - low for low, high in zip(self.low, self.high, strict=True)) + 1

    @functools.cached_property
    def levels(self) -> tuple[int, ...]:
        """The number of levels before each step, and after the last: H + 1 counts, the first of them 1."""
        return tuple(itertools.accumulate((b - a for a, b in zip(self.low, self.high, strict=True)), initial=1))

    @functools.cached_property
    def base(self) -> tuple[int, ...]:
        """The reward so far at level 0, in units of `step`, before each step and after the last."""
        return tuple(itertools.accumulate(self.low, initial=0))

    @property
    def size(self) -> int:
        """N: the number of returns."""
        return self.levels[-1]

    @property
    def lowest(self) -> float:
        """The least return."""
        return self.step * self.base[-1]

    @property
    def highest(self) -> float:
        """The greatest return."""
        return self.step * sum(self.high)

    @property
    def width(self) -> float:
        """W: the width of the range of returns."""
        return self.step * (self.size - 1)

    def so_far(self, step: int) -> np.ndarray:
        """The reward so far at each level before `step`. At the horizon these are the returns."""
        return self.step * (self.base[step] + np.arange(self.levels[step], dtype=np.float64))

    @property
    def atoms(self) -> np.ndarray:
        """The N returns, in ascending order."""
        return self.so_far(len(self.low))
