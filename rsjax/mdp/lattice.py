"""The lattice on which returns lie, and its choice: the rewards' common step if affordable, or else a round one."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from rsjax.core import TooLargeError, check_number

# A reward is on a lattice point if it differs by no more than float noise: by OWN_NOISE of itself or, since it may be
# what is left of a subtraction, by NOISE of the largest reward. The latter never exceeds _MOST_NOISE, so that a huge
# penalty does not make noise of the other rewards.
OWN_NOISE, NOISE, _MOST_NOISE = 1e-13, 1e-11, 1e-8
MOST_ATOMS = 2**30
_LARGEST_DENOMINATOR = 10**6
# What the automatic lattice may cost a planner: multiply-adds, and entries of the policy's table.
_EXACT_WORK, _ROUNDED_WORK, _TABLE_ENTRIES, _MOST_ROUNDED_ATOMS = 2e11, 1e10, 2e9, 200_000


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


class Rewards(Protocol):
    """What a lattice is chosen for: an MDP, or a class of hypotheses."""

    @property
    def lattice(self) -> Lattice: ...
    def _possible_rewards(self) -> Iterable[np.ndarray]: ...


class AtomLimits(NamedTuple):
    """The most returns that are affordable on an exact lattice, and the number to aim at when rewards are rounded."""

    exact: int
    rounded: int


def choose_lattice(sources: Sequence[Rewards], resolution: float | None, limits: AtomLimits | None = None) -> Lattice:
    """One lattice for the rewards of all `sources`, which have one horizon.

    Without a `resolution`, it takes the rewards' common step if that gives fewer than ``limits.exact`` returns.
    Otherwise it rounds them to the finest step of the form 1, 2 or 5 times a power of ten that gives about
    ``limits.rounded`` at most. The default limits are those of a planner on the first source, an MDP.
    """
    ends = reward_ends(sources)
    if resolution is not None:
        check_number("resolution", resolution, above=0)
        return _round_to(sources, ends, float(resolution), float(resolution))
    limits = limits or lattice_limits(sources[0].probability.shape, ends, MOST_ATOMS)  # type: ignore[attr-defined]
    width, largest = sum(np.ptp(ends, axis=1).tolist()), float(np.abs(ends).max())
    step = common_step((values for values, _ in _rewards(sources)), largest)
    if step is None or width / step >= limits.exact:
        step = round_up(width / limits.rounded) if width > 0 else round_up(1e-12 * largest)
        step = step if largest / step <= 2**53 else 2.0 ** (math.frexp(largest)[1] - 52)  # As fine as floats are.
    return _round_to(sources, ends, step, None)


def covering_lattice(ends: np.ndarray, returns: int) -> Lattice:
    """A lattice of about this many returns, with a point on each side of every reward within the [H, 2] `ends`."""
    step = round_up(max(np.ptp(ends, axis=1).sum() / returns, 1e-6 * np.abs(ends).max()) or 1.0)
    low, high = (tuple(map(int, points)) for points in (np.floor(ends[:, 0] / step), np.ceil(ends[:, 1] / step)))
    return Lattice(step, low, high, (-step * len(ends), step * len(ends)))


def _rewards(sources: Sequence[Rewards]) -> Iterator[tuple[np.ndarray, int]]:
    """The rewards that the steps can pay, in order, each with the number of consecutive steps that pay just those."""
    steps = zip(*(source._possible_rewards() for source in sources), strict=True)
    run, count = next(steps), 1
    for parts in steps:
        if all(map(operator.is_, parts, run)):
            count += 1
        else:
            yield np.concatenate(run), count
            run, count = parts, 1
    yield np.concatenate(run), count


def reward_ends(sources: Sequence[Rewards]) -> np.ndarray:
    """[H, 2]: the least and the greatest reward of each step."""
    return np.array([ends for values, count in _rewards(sources) for ends in [(values.min(), values.max())] * count])


def finest_chosen(sources: Sequence[Rewards]) -> float | None:
    """The finest resolution that a user gave any of `sources`, or None. A shared lattice keeps it."""
    return min((source.lattice.resolution for source in sources if source.lattice.resolution), default=None)


def lattice_limits(shape: tuple[int, ...], ends: np.ndarray, most: int) -> AtomLimits:
    """The returns, up to `most`, on which one recursion over [T, S, A, O] rewards within `ends` is affordable."""
    (states, _, outcomes), ranges = shape[-3:], np.ptp(ends, axis=1)
    # The recursion's window at a step is the range that remains: this is their sum, in whole lattices.
    windows = max(1.0, float((ranges[::-1].cumsum() / ranges.sum()).sum())) if ranges.any() else 1.0
    work = windows * math.prod(shape[1:]) + len(ends) * states * outcomes
    fitting = _TABLE_ENTRIES / (states * (windows + 64))
    affordable = max(100, int(min(_ROUNDED_WORK / work, fitting / 8, _MOST_ROUNDED_ATOMS)))
    return AtomLimits(min(max(affordable, int(min(_EXACT_WORK / work, fitting))), most), min(affordable, most))


def common_step(groups: Iterable[np.ndarray], largest: float) -> float | None:
    """The largest number of which every value is a multiple up to float noise, or None. No size exceeds `largest`.

    >>> common_step([np.array([0.1 + 0.2, 0.5, -1.0])], 1.0)
    0.1
    """
    if largest == 0:
        return 1.0
    parts = 1
    for values in groups:
        ratios, noise = values / largest, _noise(values, largest, NOISE) / largest
        while (off := np.abs(ratios * parts - np.round(ratios * parts)) > noise * parts).any():
            finer = math.lcm(parts, Fraction(ratios[off][0]).limit_denominator(_LARGEST_DENOMINATOR).denominator)
            if finer == parts or finer > _LARGEST_DENOMINATOR:
                return None
            parts = finer
    return _tidy(largest / parts)


def _noise(values: np.ndarray, largest: float, share: float) -> np.ndarray:
    return np.maximum(OWN_NOISE * np.abs(values), min(share * largest, _MOST_NOISE))


def round_up(value: float) -> float:
    """The least number of the form 1, 2 or 5 times a power of ten that is at least `value`."""
    exponent = math.floor(math.log10(value))
    return next(step for digit in (1, 2, 5, 10) if (step := float(f"{digit}e{exponent}")) >= value)


def _tidy(step: float) -> float:
    """`step` without float noise, where it is a short decimal."""
    short = float(f"{step:.8g}")
    return short if abs(short - step) <= max(min(1e-12 * step, _MOST_NOISE), OWN_NOISE * step) else step


def _round_to(sources: Sequence[Rewards], ends: np.ndarray, step: float, resolution: float | None) -> Lattice:
    width, largest = sum(np.ptp(ends, axis=1).tolist()), float(np.abs(ends).max())
    if width / step > MOST_ATOMS or largest / step > 2**53:
        raise TooLargeError(
            f"resolution {step:g} gives {max(width, largest) / step:.3g} possible returns, and the limit is "
            f"{MOST_ATOMS:,}. Use a coarser resolution, such as {round_up(max(width, largest) / 1e5):g}."
        )
    factor, exact, below, above = 0, True, [], []
    for values, count in _rewards(sources):
        units = np.round(values / step).astype(np.int64)
        factor = 1 if factor == 1 else int(np.gcd.reduce(units, initial=factor))
        errors = values - step * units
        exact = exact and bool((np.abs(errors) <= np.minimum(_noise(values, largest, 2 * NOISE), 1e-4 * step)).all())
        below += [min(errors.min(), 0)] * count
        above += [max(errors.max(), 0)] * count
    factor = factor or 1
    low, high = (np.round(ends / step).astype(np.int64).T // factor).tolist()
    return Lattice(
        step=_tidy(step * factor),
        low=tuple(low),
        high=tuple(high),
        error=(0.0, 0.0) if exact else (float(sum(below)), float(sum(above))),
        resolution=resolution,
    )
