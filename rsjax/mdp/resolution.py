"""Choosing a lattice: the rewards' common step where that is affordable, and else a step to round them to."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rsjax.core import TooLargeError, check_number
from rsjax.mdp.lattice import Lattice

# A reward is on a lattice point if it differs by no more than float noise: by OWN_NOISE of itself or, since it may be
# what is left of a subtraction, by NOISE of the largest reward. The latter never exceeds _MOST_NOISE, so that a huge
# penalty does not make noise of the other rewards.
OWN_NOISE, NOISE, _MOST_NOISE = 1e-13, 1e-11, 1e-8
MOST_ATOMS = 2**30
_LARGEST_DENOMINATOR = 10**6
# What the automatic lattice may cost a planner: multiply-adds, and entries of the policy's table.
_EXACT_WORK, _ROUNDED_WORK, _TABLE_ENTRIES, _MOST_ROUNDED_ATOMS = 2e11, 1e10, 2e9, 200_000


class AtomLimits(NamedTuple):
    """The most returns that are affordable on an exact lattice, and the number to aim at when rewards are rounded."""

    exact: int
    rounded: int


def choose_lattice(sources: Sequence[Any], resolution: float | None, limits: AtomLimits | None = None) -> Lattice:
    """One lattice for the rewards of all `sources`, which are MDPs or hypothesis classes of one horizon.

    Without a `resolution`, it takes the rewards' common step if that gives fewer than ``limits.exact`` returns.
    Otherwise it rounds them to the finest step of the form 1, 2 or 5 times a power of ten that gives about
    ``limits.rounded`` at most. The default limits are those of a planner on the first source.
    """
    ends = reward_ends(sources)
    if resolution is not None:
        check_number("resolution", resolution, above=0)
        return _round_to(sources, ends, float(resolution), float(resolution))
    limits = limits or lattice_limits(sources[0], ends, MOST_ATOMS)
    width, largest = sum(np.ptp(ends, axis=1).tolist()), float(np.abs(ends).max())
    step = _common_step((values for values, _ in _rewards(sources)), largest)
    if step is None or width / step >= limits.exact:
        step = round_up(width / limits.rounded) if width > 0 else round_up(1e-12 * largest)
        step = step if largest / step <= 2**53 else 2.0 ** (math.frexp(largest)[1] - 52)  # As fine as floats are.
    return _round_to(sources, ends, step, None)


def covering_lattice(ends: np.ndarray, returns: int) -> Lattice:
    """A lattice of about this many returns, with a point on each side of every reward within the [H, 2] `ends`."""
    step = round_up(max(np.ptp(ends, axis=1).sum() / returns, 1e-6 * np.abs(ends).max()) or 1.0)
    low, high = (tuple(map(int, points)) for points in (np.floor(ends[:, 0] / step), np.ceil(ends[:, 1] / step)))
    return Lattice(step, low, high, (-step * len(ends), step * len(ends)))


def _rewards(sources: Sequence[Any]) -> Iterator[tuple[np.ndarray, int]]:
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


def reward_ends(sources: Sequence[Any]) -> np.ndarray:
    """[H, 2]: the least and the greatest reward of each step."""
    return np.array([ends for values, count in _rewards(sources) for ends in [(values.min(), values.max())] * count])


def finest_chosen(sources: Sequence[Any]) -> float | None:
    """The finest resolution that a user gave any of `sources`, or None. A shared lattice keeps it."""
    return min((source.lattice.resolution for source in sources if source.lattice.resolution), default=None)


def lattice_limits(mdp: Any, ends: np.ndarray, most: int) -> AtomLimits:
    """The returns, up to `most`, on which one recursion over an MDP with rewards within `ends` is affordable."""
    ranges = np.ptp(ends, axis=1)
    # The recursion's window at a step is the range that remains: this is their sum, in whole lattices.
    windows = max(1.0, float((ranges[::-1].cumsum() / ranges.sum()).sum())) if ranges.any() else 1.0
    work = windows * mdp.probability[0].size + mdp.horizon * mdp.num_states * mdp.num_outcomes
    fitting = _TABLE_ENTRIES / (mdp.num_states * (windows + 64))
    affordable = max(100, int(min(_ROUNDED_WORK / work, fitting / 8, _MOST_ROUNDED_ATOMS)))
    return AtomLimits(min(max(affordable, int(min(_EXACT_WORK / work, fitting))), most), min(affordable, most))


def common_step(values: np.ndarray) -> float | None:
    """The largest number of which every value is a whole multiple up to float noise, or None.

    >>> common_step(np.array([0.1 + 0.2, 0.5, -1.0]))
    0.1
    """
    return _common_step([values], float(np.abs(values).max()))


def _common_step(groups: Iterable[np.ndarray], largest: float) -> float | None:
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


def _round_to(sources: Sequence[Any], ends: np.ndarray, step: float, resolution: float | None) -> Lattice:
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
