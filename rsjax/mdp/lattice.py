"""The lattice on which returns lie, and how it is chosen."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from rsjax.core.checks import check_number
from rsjax.core.errors import TooLargeError

NOISE = 1e-11
"""A reward this near a lattice point, relative to the largest reward, is on it."""
MOST_ATOMS = 2**30
_LARGEST_DENOMINATOR = 10**6


@dataclasses.dataclass(frozen=True)
class Lattice:
    """The discounted reward of step h is ``step * (low[h] + shift)``, for a whole shift from 0 to ``high[h] - low[h]``.

    The sum of the shifts before step h is the *level*: the reward so far, as an index.

    Attributes:
        step: The distance between neighbouring points.
        low: The least reward of each step, in units of `step`.
        high: The greatest reward of each step, in units of `step`.
        error: The true return less the lattice's lies between these two. Both are 0 if nothing was rounded.
        resolution: What the user asked to round to, of which `step` is a multiple. None if the library chose.
    """

    step: float
    low: tuple[int, ...]
    high: tuple[int, ...]
    error: tuple[float, float] = (0.0, 0.0)
    resolution: float | None = dataclasses.field(default=None, compare=False)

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


def fit_lattice(
    rewards: Sequence[np.ndarray], *, resolution: float | None, exact_atoms: int, rounded_atoms: int
) -> Lattice:
    """The lattice for the discounted rewards that each step can pay.

    Without a `resolution`, take the rewards' common step if that gives at most `exact_atoms` returns. Otherwise
    round them to the finest step of the form 1, 2 or 5 times a power of ten that gives about `rounded_atoms` at most.
    """
    if resolution is not None:
        check_number("resolution", resolution, above=0)
        return _round_to(rewards, float(resolution), float(resolution))
    width = sum(float(np.ptp(values)) for values in rewards)
    step = common_step(np.concatenate(rewards))
    if step is None or width / step >= exact_atoms:
        step = round_up(width / rounded_atoms) if width > 0 else round_up(1e-12 * max(abs(r[0]) for r in rewards))
    return _round_to(rewards, step, None)


def common_step(values: np.ndarray) -> float | None:
    """The largest number of which every value is a whole multiple up to float noise, or None.

    >>> common_step(np.array([0.1 + 0.2, 0.5, -1.0]))
    0.1
    """
    largest = float(np.abs(values).max())
    if largest == 0:
        return 1.0
    ratios, parts = np.unique(values) / largest, 1
    while (off := np.abs(ratios * parts - np.round(ratios * parts)) > NOISE * parts).any():
        finer = math.lcm(parts, Fraction(ratios[off][0]).limit_denominator(_LARGEST_DENOMINATOR).denominator)
        if finer == parts or finer > _LARGEST_DENOMINATOR:
            return None
        parts = finer
    return _tidy(largest / parts)


def round_up(value: float) -> float:
    """The least number of the form 1, 2 or 5 times a power of ten that is at least `value`."""
    exponent = math.floor(math.log10(value))
    return next(step for digit in (1, 2, 5, 10) if (step := float(f"{digit}e{exponent}")) >= value)


def _tidy(step: float) -> float:
    """`step` without float noise, where it is a short decimal."""
    short = float(f"{step:.8g}")
    return short if abs(short - step) <= 1e-12 * step else step


def _round_to(rewards: Sequence[np.ndarray], step: float, resolution: float | None) -> Lattice:
    largest = max(float(np.abs(values).max()) for values in rewards)
    width = sum(float(np.ptp(values)) for values in rewards)
    if width / step > MOST_ATOMS or largest / step > 2**53:
        raise TooLargeError(
            f"resolution {step:g} gives {max(width, largest) / step:.3g} possible returns, and the limit is "
            f"{MOST_ATOMS:,}. Use a coarser resolution, such as {round_up(max(width, largest) / 1e5):g}."
        )
    units = [np.round(values / step).astype(np.int64) for values in rewards]
    factor = int(np.gcd.reduce(np.concatenate(units))) or 1
    errors = [values - step * whole for values, whole in zip(rewards, units, strict=True)]
    exact = max(np.abs(error).max() for error in errors) <= min(2 * NOISE * largest, 1e-4 * step)
    below, above = sum(min(error.min(), 0) for error in errors), sum(max(error.max(), 0) for error in errors)
    return Lattice(
        step=_tidy(step * factor),
        low=tuple(int(whole.min()) // factor for whole in units),
        high=tuple(int(whole.max()) // factor for whole in units),
        error=(0.0, 0.0) if exact else (float(below), float(above)),
        resolution=resolution,
    )
